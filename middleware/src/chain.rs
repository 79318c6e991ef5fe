//! The stages for one host, and a request's way through them.

pub(crate) mod session;

use std::sync::Arc;

use weir_l7::http::{Framing, Request};
use weir_l7::{Authority, Host};
use weir_limits::middleware::{CHAIN_TIMEOUT, PAYLOAD_BYTES};
use weir_limits::{Deadline, Exceeded, Limits};

use crate::error::{ChainError, ChainErrorKind, PayloadKind, StageError};
use crate::finding::{Gap, StageFinding};
use crate::remote::envelope::Subject;
use crate::remote::service::Operation;
use crate::runner::{MiddlewareRunner, SharedPayload};
use crate::stage::Stage;

/// The stages that select one host, in order. It keeps them, and not the registry.
#[derive(Clone)]
pub struct Chain {
    pub(crate) stages: Vec<Arc<Stage>>,
    pub(crate) sandbox: Arc<str>,
}

/// One request, part of the way through its chain.
pub struct RequestEvaluation<'a> {
    runner: &'a MiddlewareRunner,
    stages: std::slice::Iter<'a, Arc<Stage>>,
    host: &'a Host,
    subject: Subject,
    deadline: Deadline<'a>,
}

/// What a stage has done to a request.
pub enum RequestChange {
    /// Only its header fields have changed.
    Fields,
    /// This is to be its body. Its header fields may have changed too.
    Body(Vec<u8>),
}

impl Chain {
    /// Why traffic that is not HTTP may not go on, if any stage fails closed.
    pub fn tunnel_error(&self) -> Option<ChainError> {
        self.stages.iter().find(|stage| !stage.entry.fail_open).map(|stage| stage.stop(ChainErrorKind::Tunnel))
    }

    /// What to record of such traffic where it does.
    pub fn tunnel_findings(&self) -> Vec<StageFinding> {
        self.stages.iter().map(|stage| stage.note(Gap::Connection, None)).collect()
    }

    /// From the head alone: the most that the body, or any replacement, may be. `None` if no stage is to see it.
    pub fn body_limit(
        &self,
        framing: Framing,
        limits: &Limits,
        notes: &mut Vec<StageFinding>,
    ) -> Result<Option<u64>, ChainError> {
        // Built-ins read nothing but the body.
        if framing.is_empty() && self.for_requests().all(|stage| stage.is_builtin()) {
            return Ok(None);
        }
        let Some(most) = self.for_requests().map(|stage| stage.capacity(limits)).max() else { return Ok(None) };
        let Framing::Length(length) = framing else { return Ok(Some(most)) };
        let Err(exceeded) = limits.check_within(PAYLOAD_BYTES, length, most) else { return Ok(Some(most)) };
        let halt = StageError::TooLarge(PayloadKind::Body, exceeded).into();
        let forgiven: Result<Vec<_>, _> = self.for_requests().map(|one| one.on_error(halt, Gap::Body, None)).collect();
        notes.append(&mut forgiven?);
        Ok(None)
    }

    /// The end of a body of unknown length that turned out too large. It is half read, so `fail_open` can't pass it.
    pub fn overflow_error(&self, exceeded: Exceeded) -> ChainError {
        let halt = ChainErrorKind::Failed(StageError::TooLarge(PayloadKind::Body, exceeded));
        self.for_requests().min_by_key(|stage| stage.entry.fail_open).map_or(halt.into(), |stage| stage.stop(halt))
    }

    /// Starts the chain's clock. The caller holds a unit of work, and room for what [`Chain::plan`] said.
    pub fn evaluate_request<'a>(
        &'a self,
        runner: &'a MiddlewareRunner,
        to: &'a Authority,
        tls: bool,
        request: &Request,
    ) -> RequestEvaluation<'a> {
        let subject = Subject::new(&self.sandbox, if tls { "https" } else { "http" }, to, request);
        RequestEvaluation {
            runner,
            stages: self.stages.iter(),
            host: &to.host,
            subject,
            deadline: Deadline::total(&runner.limits, CHAIN_TIMEOUT),
        }
    }

    fn for_requests(&self) -> impl Iterator<Item = &Arc<Stage>> {
        self.stages.iter().filter(|stage| stage.may_bind(Operation::Http))
    }
}

/// Alike are those with the same entries and services in the same order, wherever they stand in their files.
impl PartialEq for Chain {
    fn eq(&self, other: &Self) -> bool {
        let alike = |(ours @ Stage { entry: a, .. }, theirs @ Stage { entry: b, .. }): (&Stage, &Stage)| {
            (&a.key, &a.middleware, &a.config, a.fail_open) == (&b.key, &b.middleware, &b.config, b.fail_open)
                && ours.registration() == theirs.registration()
        };
        let mut pairs = self.stages.iter().map(Arc::as_ref).zip(other.stages.iter().map(Arc::as_ref));
        self.stages.len() == other.stages.len() && pairs.all(alike)
    }
}

impl RequestEvaluation<'_> {
    /// Runs stages until one changes the request, which the caller then judges again. `None` once all have run.
    pub async fn next_change(
        &mut self,
        request: &mut Request,
        body: &SharedPayload,
        notes: &mut Vec<StageFinding>,
    ) -> Result<Option<RequestChange>, ChainError> {
        for stage in self.stages.by_ref() {
            if !stage.may_bind(Operation::Http) {
                continue;
            }
            let asked = stage.request(self.runner, self.host, &self.subject, (request, body));
            let (mut answer, fields) = match self.runner.until(&self.deadline, stage, asked).await {
                Ok(answered) => answered,
                Err(halt) => {
                    notes.push(stage.on_error(halt, Gap::Request, None)?);
                    continue;
                }
            };
            stage.heed(&mut answer, None, notes)?;
            let changes_fields = fields.is_some();
            if let Some(fields) = fields {
                request.fields = fields;
            }
            if let Some(replacement) = answer.replacement.filter(|replacement| replacement != body.bytes()) {
                request.framing = Framing::Length(replacement.len() as u64);
                return Ok(Some(RequestChange::Body(replacement)));
            }
            if changes_fields {
                return Ok(Some(RequestChange::Fields));
            }
        }
        Ok(None)
    }
}

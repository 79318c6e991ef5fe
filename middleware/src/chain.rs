//! The stages for one host, and a request's way through them.

use std::sync::Arc;

use weir_l7::Authority;
use weir_l7::http::{Framing, Request};
use weir_limits::middleware::{CHAIN_TIMEOUT, PAYLOAD_BYTES};
use weir_limits::{Deadline, Exceeded, Limits};

use crate::envelope::Subject;
use crate::fault::{Fault, Halt, Payload, Stop};
use crate::note::{Gap, Note};
use crate::runner::Runner;
use crate::service::Operation;
use crate::stage::Stage;

/// The stages that select one host, in order. It keeps them, and not the registry.
#[derive(Clone)]
pub struct Chain {
    pub(crate) stages: Vec<Arc<Stage>>,
    pub(crate) sandbox: Arc<str>,
}

/// One request, part of the way through its chain.
pub struct Pass<'a> {
    runner: &'a Runner,
    stages: std::slice::Iter<'a, Arc<Stage>>,
    subject: Subject,
    deadline: Deadline<'a>,
}

impl Chain {
    /// Why traffic that is not HTTP may not go on, if any stage fails closed.
    pub fn forbids_tunnels(&self) -> Option<Stop> {
        self.stages.iter().find(|stage| !stage.entry.fail_open).map(|stage| stage.stop(Halt::Tunnel))
    }

    /// What to record of such traffic where it does.
    pub fn tunnelled(&self) -> Vec<Note> {
        self.stages.iter().map(|stage| stage.note(Gap::Connection, None)).collect()
    }

    /// From the head alone: the most that the body, or any replacement, may be. `None` if no stage is to see it.
    pub fn plan(&self, framing: Framing, limits: &Limits, notes: &mut Vec<Note>) -> Result<Option<u64>, Stop> {
        let Some(most) = self.for_requests().map(|stage| stage.capacity(limits)).max() else { return Ok(None) };
        let Framing::Length(length) = framing else { return Ok(Some(most)) };
        let Err(exceeded) = limits.check_within(PAYLOAD_BYTES, length, most) else { return Ok(Some(most)) };
        let halt = Fault::TooLarge(Payload::Body, exceeded).into();
        let forgiven: Result<Vec<_>, _> = self.for_requests().map(|one| one.on_error(halt, Gap::Body, None)).collect();
        notes.append(&mut forgiven?);
        Ok(None)
    }

    /// The end of a body of unknown length that turned out too large. It is half read, so `fail_open` can't pass it.
    pub fn overflowed(&self, exceeded: Exceeded) -> Stop {
        let halt = Halt::Failed(Fault::TooLarge(Payload::Body, exceeded));
        self.for_requests().min_by_key(|stage| stage.entry.fail_open).map_or(halt.into(), |stage| stage.stop(halt))
    }

    /// Starts the chain's clock. The caller holds a unit of work, and room for what [`Chain::plan`] said.
    pub fn pass<'a>(&'a self, runner: &'a Runner, (to, tls): (&Authority, bool), request: &Request) -> Pass<'a> {
        let subject = Subject::new(&self.sandbox, if tls { "https" } else { "http" }, to, request);
        Pass { runner, stages: self.stages.iter(), subject, deadline: Deadline::total(&runner.limits, CHAIN_TIMEOUT) }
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

impl Pass<'_> {
    /// Runs stages until one changes the request, which the caller then judges again. False once all have run.
    pub async fn next_change(
        &mut self,
        request: &mut Request,
        body: &mut Vec<u8>,
        notes: &mut Vec<Note>,
    ) -> Result<bool, Stop> {
        for stage in self.stages.by_ref() {
            if !stage.may_bind(Operation::Http) {
                continue;
            }
            let asked = stage.request(self.runner, &self.subject, (request, body));
            let (mut answer, fields) = match self.runner.until(&self.deadline, asked).await {
                Ok(answered) => answered,
                Err(halt) => {
                    notes.push(stage.on_error(halt, Gap::Request, None)?);
                    continue;
                }
            };
            stage.heed(&mut answer, None, notes)?;
            let replacement = answer.replacement.filter(|replacement| replacement != body);
            let changed = replacement.is_some() || fields.is_some();
            if let Some(fields) = fields {
                request.fields = fields;
            }
            if let Some(replacement) = replacement {
                request.framing = Framing::Length(replacement.len() as u64);
                *body = replacement;
            }
            if changed {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

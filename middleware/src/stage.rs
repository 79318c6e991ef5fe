//! One entry of the policy, bound to what it names.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use weir_audit::Finding;
use weir_l7::Host;
use weir_l7::http::{Fields, Request};
use weir_limits::Limits;
use weir_limits::middleware::PAYLOAD_BYTES;
use weir_policy::MiddlewareConfig;

use crate::builtin::Builtin;
use crate::error::{ChainError, ChainErrorKind, GrpcError, PayloadKind, StageError};
use crate::finding::{Gap, StageFinding};
use crate::registration::Registration;
use crate::remote::envelope::{Config, Envelope, Subject};
use crate::remote::result::{Answer, Reader, Ruling};
use crate::remote::service::{Operation, Service, Turn};
use crate::runner::{MiddlewareRunner, SharedPayload};

pub(crate) struct Stage {
    pub(crate) entry: MiddlewareConfig,
    pub(crate) engine: Engine,
}

pub(crate) enum Engine {
    Builtin(Builtin),
    Remote(Remote),
}

pub(crate) struct Remote {
    pub(crate) service: Arc<Service>,
    pub(crate) config: Config,
    /// Set once the service has accepted the config.
    validated: OnceCell<()>,
}

impl Stage {
    pub(crate) fn registration(&self) -> Option<&Registration> {
        match &self.engine {
            Engine::Builtin(_) => None,
            Engine::Remote(remote) => Some(&remote.service.registration),
        }
    }

    pub(crate) fn is_builtin(&self) -> bool {
        matches!(self.engine, Engine::Builtin(_))
    }

    pub(crate) fn may_bind(&self, operation: Operation) -> bool {
        match &self.engine {
            Engine::Builtin(_) => true,
            Engine::Remote(remote) => remote.service.may_bind(operation),
        }
    }

    /// The largest payload that it takes or gives.
    pub(crate) fn capacity(&self, limits: &Limits) -> u64 {
        let own = match &self.engine {
            Engine::Builtin(builtin) => builtin.capacity(),
            Engine::Remote(remote) => remote.service.registration.max_payload,
        };
        own.min(limits.get(PAYLOAD_BYTES))
    }

    pub(crate) fn fits(&self, payload: PayloadKind, length: usize, limits: &Limits) -> Result<(), StageError> {
        let fits = limits.check_within(PAYLOAD_BYTES, length as u64, self.capacity(limits));
        fits.map_err(|exceeded| StageError::TooLarge(payload, exceeded))
    }

    /// Gives the stage's answer, checked, and the fields as its mutations would leave them.
    pub(crate) async fn request(
        &self,
        runner: &MiddlewareRunner,
        host: &Host,
        subject: &Subject,
        (request, payload): (&Request, &SharedPayload),
    ) -> Result<(Answer, Option<Fields>), ChainErrorKind> {
        let (limits, body) = (&runner.limits, payload.bytes());
        let fits = || self.fits(PayloadKind::Body, body.len(), limits);
        let answer = match &self.engine {
            Engine::Builtin(builtin) => {
                fits()?;
                builtin.inspect(runner, host, Some(&request.fields), payload).await?
            }
            Engine::Remote(remote) => {
                let Some(allowed) = remote.ready(Operation::Http).await? else { return Ok(<_>::default()) };
                fits()?;
                let envelope = Envelope::request(remote.identity(), subject, (request, body), limits);
                remote.request(runner, allowed, &envelope.map_err(StageError::Limit)?).await?
            }
        };
        if let Some(replacement) = &answer.replacement {
            // What followed the head of an upgrade would be read as frames.
            let most = if request.websocket { 0 } else { self.capacity(limits) };
            let fits = limits.check_within(PAYLOAD_BYTES, replacement.len() as u64, most);
            fits.map_err(|exceeded| StageError::TooLarge(PayloadKind::NewBody, exceeded))?;
        }
        let fields =
            crate::remote::headers::mutated(&request.fields, &answer.mutations).map_err(StageError::Mutation)?;
        Ok((answer, fields))
    }

    pub(crate) fn note(&self, found: impl Into<Finding>, sequence: Option<u64>) -> StageFinding {
        let finding = Finding { sequence, ..found.into() };
        StageFinding { entry: Arc::clone(&self.entry.key), line: self.entry.line, finding, error: None }
    }

    /// Notes an answer's findings, and stops at a denial.
    pub(crate) fn heed(
        &self,
        answer: &mut Answer,
        sequence: Option<u64>,
        notes: &mut Vec<StageFinding>,
    ) -> Result<(), ChainError> {
        notes.extend(answer.findings.drain(..).map(|found| self.note(found, sequence)));
        match &mut answer.ruling {
            Ruling::Deny(code) => Err(ChainError { reason_code: code.take(), ..self.stop(ChainErrorKind::Denied) }),
            Ruling::Allow | Ruling::Skip => Ok(()),
        }
    }

    /// The one place where `on_error` is applied. It forgives a stage's own failure, and nothing else.
    pub(crate) fn on_error(
        &self,
        halt: ChainErrorKind,
        gap: Gap,
        sequence: Option<u64>,
    ) -> Result<StageFinding, ChainError> {
        match halt {
            ChainErrorKind::Failed(fault) if self.entry.fail_open => {
                Ok(StageFinding { error: Some(fault), ..self.note(gap, sequence) })
            }
            _ => Err(self.stop(halt)),
        }
    }

    pub(crate) fn stop(&self, halt: ChainErrorKind) -> ChainError {
        ChainError { kind: halt, entry: Some(Arc::clone(&self.entry.key)), reason_code: None }
    }
}

impl Remote {
    pub(crate) fn new(service: Arc<Service>, config: Config) -> Self {
        Self { service, config, validated: OnceCell::new() }
    }

    /// Has the service describe itself and accept the config, if it has not yet. Gives the time for an evaluation, or
    /// `None` if it does not bind `operation`.
    pub(crate) async fn ready(&self, operation: Operation) -> Result<Option<Duration>, StageError> {
        let Some(allowed) = self.service.manifest().await?.timeout(operation) else { return Ok(None) };
        let validate =
            async || self.service.validate(&self.config).await?.valid.then_some(()).ok_or(StageError::ConfigRejected);
        self.service.deadline().run(self.validated.get_or_try_init(validate)).await.map_err(GrpcError::Limit)??;
        Ok(Some(allowed))
    }

    async fn request(
        &self,
        runner: &MiddlewareRunner,
        allowed: Duration,
        envelope: &Envelope<'_>,
    ) -> Result<Answer, ChainErrorKind> {
        let turn = Turn::new(runner, allowed);
        let mut call = turn.run(self.service.call("EvaluateHttpRequest")).await?;
        let received = turn.exchange(&mut call, Operation::Http, envelope).await?;
        Ok(self.reader(&runner.limits).request(received.bytes)?)
    }

    pub(crate) fn identity(&self) -> (&str, &Config) {
        (&self.service.registration.name, &self.config)
    }

    pub(crate) fn reader<'a>(&'a self, limits: &'a Limits) -> Reader<'a> {
        Reader { name: &self.service.registration.name, limits }
    }
}

//! [`Stage`]: one middleware entry of the policy, together with the built-in or the service that
//! implements it.
//!
//! This is where a stage's payload limit, its verdict and its `on_error` setting are applied. Under
//! `on_error: fail_open`, traffic passes when the stage fails, and a finding in the audit log
//! records that.

use std::pin::pin;
use std::sync::Arc;

use weir_audit::Finding;
use weir_l7::Host;
use weir_l7::http::{Fields, Request};
use weir_limits::bodies::SCRATCH;
use weir_limits::middleware::PAYLOAD_BYTES;
use weir_limits::{Deadline, Limits};
use weir_policy::MiddlewareConfig;

use crate::builtin::Builtin;
use crate::error::{ChainError, ChainErrorKind, PayloadKind, StageError};
use crate::finding::{Bypass, StageFinding};
use crate::payload::{PayloadOrigin, SharedPayload};
use crate::registration::Registration;
use crate::remote::envelope::RequestMetadata;
use crate::remote::manifest::Operation;
use crate::remote::{RemoteStage, headers};
use crate::runner::MiddlewareRunner;
use crate::verdict::{StageResult, StageVerdict};

/// One middleware entry, ready to run. The stages that apply to a host form its chain.
pub(crate) struct Stage {
    pub(crate) entry: MiddlewareConfig,
    pub(crate) implementation: StageImplementation,
}

/// The code that a stage runs.
pub(crate) enum StageImplementation {
    Builtin(Builtin),
    Remote(RemoteStage),
}

/// A stage's validated result for a request.
#[derive(Default)]
pub(crate) struct RequestOutcome {
    pub(crate) result: StageResult,
    /// The request's headers after the result's mutations, or `None` if they are unchanged.
    pub(crate) new_fields: Option<Fields>,
}

impl Stage {
    /// Returns whether the stage runs inside weir.
    pub(crate) fn is_builtin(&self) -> bool {
        matches!(self.implementation, StageImplementation::Builtin(_))
    }

    /// Returns whether the stage may inspect this kind of traffic. It is false only once a
    /// service's manifest says so.
    pub(crate) fn may_handle(&self, operation: Operation) -> bool {
        match &self.implementation {
            StageImplementation::Builtin(_) => true,
            StageImplementation::Remote(remote) => remote.service.may_handle(operation),
        }
    }

    /// Returns whether `other` has the same settings and service, wherever the two are in their
    /// files.
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.entry.key == other.entry.key
            && self.entry.middleware == other.entry.middleware
            && self.entry.config == other.entry.config
            && self.entry.fail_open == other.entry.fail_open
            && self.registration() == other.registration()
    }

    fn registration(&self) -> Option<&Registration> {
        match &self.implementation {
            StageImplementation::Builtin(_) => None,
            StageImplementation::Remote(remote) => Some(&remote.service.registration),
        }
    }

    /// Returns the size of the largest payload that the stage may receive or return.
    pub(crate) fn max_payload_bytes(&self, limits: &Limits) -> u64 {
        let stage_limit = match &self.implementation {
            StageImplementation::Builtin(builtin) => builtin.max_payload_bytes(),
            StageImplementation::Remote(remote) => remote.service.registration.max_payload_bytes,
        };
        stage_limit.min(limits.get(PAYLOAD_BYTES))
    }

    /// Checks a payload's length against [`Stage::max_payload_bytes`].
    pub(crate) fn check_size(
        &self,
        kind: PayloadKind,
        length: usize,
        limits: &Limits,
    ) -> Result<(), StageError> {
        limits
            .check_within(PAYLOAD_BYTES, length as u64, self.max_payload_bytes(limits))
            .map_err(|exceeded| StageError::TooLarge(kind, exceeded))
    }

    /// Evaluates one request, and validates the replacement and the mutations that the stage
    /// returns.
    pub(crate) async fn evaluate_request(
        &self,
        runner: &MiddlewareRunner,
        host: &Host,
        metadata: &RequestMetadata,
        request: &Request,
        body: &SharedPayload,
    ) -> Result<RequestOutcome, ChainErrorKind> {
        let limits = &runner.limits;
        let result = match &self.implementation {
            StageImplementation::Builtin(builtin) => {
                self.check_size(PayloadKind::Body, body.bytes().len(), limits)?;
                builtin
                    .inspect(
                        runner,
                        host,
                        PayloadOrigin::RequestBody(&request.fields),
                        body,
                    )
                    .await?
            }
            StageImplementation::Remote(remote) => {
                let Some(timeout) = remote.prepare(Operation::Http).await? else {
                    // The service does not handle HTTP requests.
                    return Ok(RequestOutcome::default());
                };
                self.check_size(PayloadKind::Body, body.bytes().len(), limits)?;
                remote
                    .evaluate_request(runner, timeout, metadata, &request.fields, body.bytes())
                    .await?
            }
        };

        if let Some(replacement) = &result.replacement {
            // An upgrade may not be given a body, since the server would read it as WebSocket
            // frames.
            let max_bytes = if request.websocket {
                0
            } else {
                self.max_payload_bytes(limits)
            };
            limits
                .check_within(PAYLOAD_BYTES, replacement.len() as u64, max_bytes)
                .map_err(|exceeded| StageError::TooLarge(PayloadKind::NewBody, exceeded))?;
        }
        let new_fields = headers::apply_mutations(&request.fields, &result.mutations)
            .map_err(StageError::Mutation)?;
        Ok(RequestOutcome { result, new_fields })
    }

    /// Runs one of this stage's evaluations within the chain's `deadline`.
    ///
    /// If time runs out while memory is short, or while a built-in is competing for the workers,
    /// the error is an overload and not a failure of the stage. Otherwise a busy supervisor would
    /// let traffic past a `fail_open` stage.
    pub(crate) async fn run_with_deadline<T>(
        &self,
        runner: &MiddlewareRunner,
        deadline: &Deadline<'_>,
        evaluation: impl Future<Output = Result<T, ChainErrorKind>>,
    ) -> Result<T, ChainErrorKind> {
        // The evaluation must outlive the timeout, so that its own wait for memory is still counted
        // below.
        let mut evaluation = pin!(evaluation);
        // A built-in that starts with no time left has not waited for a worker: an earlier stage
        // used the time up.
        let is_builtin_started_in_time = self.is_builtin() && !deadline.remaining().is_zero();
        match deadline.run(evaluation.as_mut()).await {
            Ok(outcome) => outcome,
            Err(timeout) if is_builtin_started_in_time => Err(ChainErrorKind::Overloaded(timeout)),
            Err(_) if runner.pools.has_scratch_waiters() => {
                Err(ChainErrorKind::Overloaded(runner.limits.hit(SCRATCH)))
            }
            Err(timeout) => Err(StageError::Limit(timeout).into()),
        }
    }

    /// Moves the findings of `result` into `findings`, and fails if the verdict is a denial.
    /// `sequence` is the number of the WebSocket message that the result is for, or `None` for a
    /// request or an upgrade.
    pub(crate) fn apply_verdict(
        &self,
        result: &mut StageResult,
        sequence: Option<u64>,
        findings: &mut Vec<StageFinding>,
    ) -> Result<(), ChainError> {
        findings.extend(
            result
                .findings
                .drain(..)
                .map(|finding| self.finding(finding, sequence)),
        );
        match &mut result.verdict {
            StageVerdict::Deny { reason_code } => Err(ChainError {
                reason_code: reason_code.take(),
                ..self.error(ChainErrorKind::Denied)
            }),
            StageVerdict::Allow | StageVerdict::Skip => Ok(()),
        }
    }

    /// Applies the entry's `on_error`, and is the only place that does. Under `fail_open`, the
    /// stage's own failure becomes a finding. Any other error, such as an overload, always stops
    /// the chain.
    pub(crate) fn on_error(
        &self,
        kind: ChainErrorKind,
        bypass: Bypass,
        sequence: Option<u64>,
    ) -> Result<StageFinding, ChainError> {
        match kind {
            ChainErrorKind::Failed(error) if self.entry.fail_open => Ok(StageFinding {
                error: Some(error),
                ..self.finding(bypass, sequence)
            }),
            _ => Err(self.error(kind)),
        }
    }

    /// Attributes a finding to this stage.
    pub(crate) fn finding(
        &self,
        finding: impl Into<Finding>,
        sequence: Option<u64>,
    ) -> StageFinding {
        let finding = Finding {
            sequence,
            ..finding.into()
        };
        StageFinding {
            entry: Arc::clone(&self.entry.key),
            line: self.entry.line,
            finding,
            error: None,
        }
    }

    /// Attributes an error to this stage.
    pub(crate) fn error(&self, kind: ChainErrorKind) -> ChainError {
        ChainError {
            kind,
            entry: Some(Arc::clone(&self.entry.key)),
            reason_code: None,
        }
    }
}

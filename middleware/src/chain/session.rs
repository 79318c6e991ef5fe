//! Runs a chain's stages, which are the policy's middleware entries for one host, on one WebSocket.
//!
//! A preflight asks each stage about the upgrade. The stages that ask to inspect the session form a
//! [`MiddlewareSession`], which passes each of the client's text messages through them in order.
//!
//! A service's manifest lists the kinds of traffic that it handles, each of which is called a
//! binding. Whatever passes a stage uninspected is recorded as a finding for the audit log.

use std::sync::Arc;

use futures_util::future::join_all;
use weir_l7::http::Request;
use weir_l7::{Authority, Host};
use weir_limits::middleware::{
    CHAIN_TIMEOUT, PREFLIGHT_TIMEOUT, SELECTED_SUBPROTOCOL_BYTES, SUBPROTOCOL_BYTES, SUBPROTOCOLS,
};
use weir_limits::{Deadline, Exceeded, Limits, Permit};
use weir_proto::middleware::WebSocketSessionEndReason as EndReason;

use super::session_stage::SessionStage;
use super::{Chain, bypass_all};
use crate::error::{ChainError, ChainErrorKind, PayloadKind, StageError};
use crate::finding::{Bypass, StageFinding};
use crate::payload::SharedPayload;
use crate::remote::envelope::RequestMetadata;
use crate::remote::manifest::Operation;
use crate::runner::MiddlewareRunner;
use crate::verdict::{StageResult, StageVerdict};

/// The stages that inspect one WebSocket. Dropping the session ends their gRPC streams and releases
/// its permit.
pub struct MiddlewareSession {
    host: Host,
    stages: Vec<SessionStage>,
    /// The permit from `middleware.sessions`. It is released as soon as no stage is left.
    permit: Option<Permit>,
    /// The number of the client's latest message, counting binary messages too.
    sequence: u64,
    /// Whether the upstream server has accepted the upgrade.
    is_started: bool,
}

/// The progress of one text message through its session's stages.
pub struct MessageEvaluation<'a> {
    session: &'a mut MiddlewareSession,
    runner: &'a MiddlewareRunner,
    next_stage: usize,
    deadline: Deadline<'a>,
}

impl Chain {
    /// Asks all stages concurrently about a WebSocket upgrade. Returns `None` if the upgrade is
    /// allowed and no stage is to inspect its messages.
    pub async fn preflight(
        &self,
        runner: &MiddlewareRunner,
        destination: &Authority,
        tls: bool,
        request: &Request,
        findings: &mut Vec<StageFinding>,
    ) -> Result<Option<MiddlewareSession>, ChainError> {
        let limits = &runner.limits;
        let mut stages = Vec::new();
        for stage in &self.stages {
            if stage.may_handle(Operation::WebSocket) {
                stages.push(stage);
            } else {
                findings.push(stage.finding(Bypass::NoWebSocketBinding, None));
            }
        }
        if stages.is_empty() {
            return Ok(None);
        }
        let subprotocols =
            offered_subprotocols(request, limits).map_err(ChainErrorKind::Subprotocols)?;

        // A built-in accepts every session without doing any work, so only calls to services need a
        // work permit.
        let calls_a_service = stages.iter().any(|stage| !stage.is_builtin());
        let _work_permit = if calls_a_service {
            Some(runner.admit(&destination.host).await?)
        } else {
            None
        };
        let permit = match runner.sessions.try_acquire(1) {
            Ok(permit) => permit,
            Err(exceeded) => {
                findings.extend(bypass_all(
                    stages.into_iter(),
                    StageError::Limit(exceeded),
                    Bypass::SessionLimit,
                )?);
                return Ok(None);
            }
        };

        let metadata = RequestMetadata::for_upgrade(&self.sandbox_id, destination, tls, request);
        let deadline = Deadline::total(limits, PREFLIGHT_TIMEOUT);
        let mut candidates: Vec<_> = stages
            .iter()
            .map(|stage| SessionStage::new(stage, runner))
            .collect();
        let preflights = candidates
            .iter_mut()
            .zip(&stages)
            .map(|(candidate, stage)| {
                stage.run_with_deadline(
                    runner,
                    &deadline,
                    candidate.preflight(runner, &metadata, &subprotocols),
                )
            });
        let outcomes = join_all(preflights).await;

        let mut session = MiddlewareSession::new(destination.host.clone(), permit);
        let mut errors = Vec::new();
        for (candidate, outcome) in candidates.into_iter().zip(outcomes) {
            if let Err(error) = session.apply_preflight(candidate, outcome, findings) {
                errors.push(error);
            }
        }
        // The first denial is reported, or else the first failure.
        if let Some(error) = errors
            .into_iter()
            .min_by_key(|error| error.kind != ChainErrorKind::Denied)
        {
            session.end(error.kind.into());
            return Err(error);
        }
        Ok(if session.is_active() {
            Some(session)
        } else {
            None
        })
    }
}

fn offered_subprotocols(request: &Request, limits: &Limits) -> Result<Vec<String>, Exceeded> {
    let offered = || request.fields.list("sec-websocket-protocol");
    limits.check(SUBPROTOCOLS, offered().count())?;
    limits.check(SUBPROTOCOL_BYTES, offered().map(<[u8]>::len).sum())?;
    Ok(offered()
        .map(|name| String::from_utf8_lossy(name).into())
        .collect())
}

impl From<ChainErrorKind> for EndReason {
    fn from(kind: ChainErrorKind) -> Self {
        if kind == ChainErrorKind::Denied {
            Self::MiddlewareDenial
        } else {
            Self::MiddlewareFailure
        }
    }
}

impl MiddlewareSession {
    fn new(host: Host, permit: Permit) -> Self {
        Self {
            host,
            stages: Vec::new(),
            permit: Some(permit),
            sequence: 0,
            is_started: false,
        }
    }

    /// Adds a stage to the session or ends its stream, according to the outcome of its preflight.
    fn apply_preflight(
        &mut self,
        candidate: SessionStage,
        outcome: Result<StageResult, ChainErrorKind>,
        findings: &mut Vec<StageFinding>,
    ) -> Result<(), ChainError> {
        let stage = Arc::clone(&candidate.stage);
        let mut result = match outcome {
            Ok(result) => result,
            Err(kind) => {
                candidate.end(EndReason::MiddlewareFailure);
                findings.push(stage.on_error(kind, Bypass::WebSocketFailure, None)?);
                return Ok(());
            }
        };
        match result.verdict {
            StageVerdict::Skip if candidate.has_stream() => candidate.end(EndReason::StageSkipped),
            // The service's manifest has only just arrived, and has no binding for WebSockets.
            StageVerdict::Skip => findings.push(stage.finding(Bypass::NoWebSocketBinding, None)),
            // A stage that denies is added too, so that its stream ends with the others.
            StageVerdict::Allow | StageVerdict::Deny { .. } => self.stages.push(candidate),
        }
        stage.apply_verdict(&mut result, None, findings)
    }

    /// Returns whether any stage still inspects the session. Each text message then needs a work
    /// permit.
    pub fn is_active(&self) -> bool {
        !self.stages.is_empty()
    }

    /// Returns the largest size that a stage's replacement for a message may have.
    pub fn max_payload_bytes(&self, limits: &Limits) -> usize {
        let max_bytes = self
            .stages
            .iter()
            .map(|active| active.stage.max_payload_bytes(limits))
            .max();
        usize::try_from(max_bytes.unwrap_or_default()).unwrap_or(usize::MAX)
    }

    /// Notifies the stages that the upstream server has accepted the upgrade, and selected
    /// `subprotocol`.
    pub fn start(&mut self, subprotocol: &[u8], limits: &Limits) -> Result<(), ChainError> {
        limits
            .check(SELECTED_SUBPROTOCOL_BYTES, subprotocol.len())
            .map_err(ChainErrorKind::Subprotocols)?;
        let subprotocol = String::from_utf8_lossy(subprotocol);
        for active in &mut self.stages {
            active.start(&subprotocol);
        }
        self.is_started = true;
        Ok(())
    }

    /// Counts a binary message, which no stage inspects, and returns the findings that record that.
    pub fn skip_binary_message(&mut self) -> Vec<StageFinding> {
        self.sequence += 1;
        self.stages
            .iter()
            .map(|active| {
                active
                    .stage
                    .finding(Bypass::BinaryMessage, Some(self.sequence))
            })
            .collect()
    }

    /// Begins to evaluate the next text message, and starts the chain's timeout.
    ///
    /// The caller must have a permit from [`MiddlewareRunner::admit`], and a reservation for a
    /// replacement.
    pub fn evaluate_message<'a>(
        &'a mut self,
        runner: &'a MiddlewareRunner,
    ) -> MessageEvaluation<'a> {
        self.sequence += 1;
        let deadline = Deadline::total(&runner.limits, CHAIN_TIMEOUT);
        MessageEvaluation {
            session: self,
            runner,
            next_stage: 0,
            deadline,
        }
    }

    /// Notifies each remaining stage of why the session has ended, and releases the session's
    /// permit.
    pub fn end(&mut self, reason: EndReason) {
        for active in self.stages.drain(..) {
            active.end(reason);
        }
        self.permit = None;
    }

    /// Removes a stage that has failed open.
    fn disable_stage(&mut self, index: usize) {
        self.stages.remove(index).end(EndReason::MiddlewareFailure);
        if self.stages.is_empty() {
            self.permit = None;
        }
    }
}

impl Drop for MiddlewareSession {
    fn drop(&mut self) {
        self.end(if self.is_started {
            EndReason::Cancellation
        } else {
            EndReason::UpstreamRejected
        });
    }
}

impl MessageEvaluation<'_> {
    /// Runs stages until one replaces the message, and returns the replacement. Returns `None` once
    /// every stage has run.
    ///
    /// The caller has the policy evaluate a replacement, and passes it as `text` next time.
    pub async fn next_change(
        &mut self,
        text: &SharedPayload,
        findings: &mut Vec<StageFinding>,
    ) -> Result<Option<Vec<u8>>, ChainError> {
        let limits = &self.runner.limits;
        let sequence = self.session.sequence;
        while let Some(active) = self.session.stages.get_mut(self.next_stage) {
            let stage = Arc::clone(&active.stage);
            // An oversized message was never sent to the stage, so the stage stays in the session.
            if let Err(error) = stage.check_size(PayloadKind::Message, text.bytes().len(), limits) {
                findings.push(stage.on_error(
                    error.into(),
                    Bypass::WebSocketFailure,
                    Some(sequence),
                )?);
                self.next_stage += 1;
                continue;
            }

            let evaluation =
                active.evaluate_message(self.runner, &self.session.host, sequence, text);
            match stage
                .run_with_deadline(self.runner, &self.deadline, evaluation)
                .await
            {
                Ok(mut result) => {
                    stage.apply_verdict(&mut result, Some(sequence), findings)?;
                    self.next_stage += 1;
                    if result
                        .replacement
                        .as_ref()
                        .is_some_and(|replacement| replacement != text.bytes())
                    {
                        return Ok(result.replacement);
                    }
                }
                Err(kind) => {
                    findings.push(stage.on_error(kind, Bypass::StageDisabled, Some(sequence))?);
                    self.session.disable_stage(self.next_stage);
                }
            }
        }
        Ok(None)
    }
}

//! [`Chain`]: the ordered stages that apply to one host.
//!
//! A stage is one middleware entry of the policy, run by a built-in or by a gRPC service. Its
//! `on_error` says whether traffic passes (`fail_open`) or stops (`fail_closed`) when the stage
//! fails.
//!
//! This file has the decisions that need no stage to run. [`request`] runs the stages on an HTTP
//! request, and [`session`] runs them on a WebSocket.

pub(crate) mod request;
pub(crate) mod session;
mod session_stage;

use std::sync::Arc;

use weir_l7::http::Framing;
use weir_limits::middleware::PAYLOAD_BYTES;
use weir_limits::{Exceeded, Limits};

use crate::error::{ChainError, ChainErrorKind, PayloadKind, StageError};
use crate::finding::{Bypass, StageFinding};
use crate::remote::manifest::Operation;
use crate::stage::Stage;

/// The stages that select one host, in order. A chain keeps its stages alive, so it stays usable
/// after a reload.
#[derive(Clone)]
pub struct Chain {
    pub(crate) stages: Vec<Arc<Stage>>,
    pub(crate) sandbox_id: Arc<str>,
}

impl Chain {
    /// Returns the error for traffic that is not HTTP, or `None` if every stage fails open and so
    /// lets it pass.
    pub fn tunnel_error(&self) -> Option<ChainError> {
        let fail_closed = self.stages.iter().find(|stage| !stage.entry.fail_open)?;
        Some(fail_closed.error(ChainErrorKind::Tunnel))
    }

    /// Returns the findings to record when traffic that is not HTTP passes uninspected.
    pub fn tunnel_findings(&self) -> Vec<StageFinding> {
        self.stages
            .iter()
            .map(|stage| stage.finding(Bypass::NotHttp, None))
            .collect()
    }

    /// Decides from a request's framing whether its body is to be buffered for the stages.
    ///
    /// Returns the largest size that the body or any replacement may have, or `None` if no stage is
    /// to see the request. A body that is declared too large for every stage is subject to each
    /// stage's `on_error`.
    pub fn body_limit(
        &self,
        framing: Framing,
        limits: &Limits,
        findings: &mut Vec<StageFinding>,
    ) -> Result<Option<u64>, ChainError> {
        // Built-ins read nothing but the body.
        if framing.is_empty() && self.request_stages().all(|stage| stage.is_builtin()) {
            return Ok(None);
        }
        let Some(max_bytes) = self
            .request_stages()
            .map(|stage| stage.max_payload_bytes(limits))
            .max()
        else {
            return Ok(None);
        };
        if let Framing::Length(length) = framing
            && let Err(exceeded) = limits.check_within(PAYLOAD_BYTES, length, max_bytes)
        {
            let error = StageError::TooLarge(PayloadKind::Body, exceeded);
            findings.extend(bypass_all(
                self.request_stages(),
                error,
                Bypass::BodyTooLarge,
            )?);
            return Ok(None);
        }
        Ok(Some(max_bytes))
    }

    /// Returns the error for a body of unknown length that has outgrown [`Chain::body_limit`]. Part
    /// of the body has been consumed, so not even `fail_open` can let it pass. The error names a
    /// `fail_closed` stage if there is one.
    pub fn overflow_error(&self, exceeded: Exceeded) -> ChainError {
        let kind = ChainErrorKind::Failed(StageError::TooLarge(PayloadKind::Body, exceeded));
        // `false` sorts first, so this finds the first stage that fails closed.
        match self
            .request_stages()
            .min_by_key(|stage| stage.entry.fail_open)
        {
            Some(stage) => stage.error(kind),
            None => kind.into(),
        }
    }

    fn request_stages(&self) -> impl Iterator<Item = &Arc<Stage>> {
        self.stages
            .iter()
            .filter(|stage| stage.may_handle(Operation::Http))
    }
}

/// Two chains are equal if they have equivalent stages in the same order.
impl PartialEq for Chain {
    fn eq(&self, other: &Self) -> bool {
        self.stages.len() == other.stages.len()
            && self
                .stages
                .iter()
                .zip(&other.stages)
                .all(|(stage, other)| stage.is_equivalent_to(other))
    }
}

/// Applies each stage's `on_error` to a failure that they all share. Returns their findings if they
/// all fail open.
fn bypass_all<'a>(
    stages: impl Iterator<Item = &'a Arc<Stage>>,
    error: StageError,
    bypass: Bypass,
) -> Result<Vec<StageFinding>, ChainError> {
    stages
        .map(|stage| stage.on_error(error.into(), bypass, None))
        .collect()
}

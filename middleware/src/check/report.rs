//! The report of `weir middleware check`: each step, its duration and its outcome.
//!
//! This is the only place where a service's own text is shown, and it is always quoted and
//! shortened.

use std::time::Duration;

use tokio::time::Instant;

use crate::error::{ChainError, ChainErrorKind, GrpcError, StageError};

/// The number of characters of a service's own text that are shown.
const MAX_QUOTED_CHARS: usize = 200;

// The gRPC status codes for which there is a hint.
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const OUT_OF_RANGE: u8 = 11;
const UNIMPLEMENTED: u8 = 12;
const UNAUTHENTICATED: u8 = 16;

/// One step of a check, such as connecting or sending a sample.
pub struct CheckStep {
    /// What the step did.
    pub name: String,
    /// How long the step took.
    pub duration: Duration,
    /// A description of what the service did, or the rule that it broke.
    pub outcome: Result<String, CheckError>,
}

/// The reason why a step of a check failed.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    /// The service could not be reached, or broke a rule of the contract.
    #[error("{0}{hint}", hint = hint(.0))]
    Stage(#[from] StageError),
    /// The service says that the entry's config is invalid.
    #[error("{}: {}", StageError::ConfigRejected, quote(reason))]
    ConfigRejected {
        /// The service's own explanation.
        reason: String,
    },
    /// The chain stopped for a reason other than the service, such as an overload.
    #[error(transparent)]
    Chain(ChainErrorKind),
}

/// The steps of a check so far.
#[derive(Default)]
pub(super) struct CheckReport {
    pub(super) steps: Vec<CheckStep>,
}

impl CheckReport {
    /// Runs and times one step. Returns whether it passed.
    pub(super) async fn run_step(
        &mut self,
        name: impl Into<String>,
        step: impl Future<Output = Result<String, CheckError>>,
    ) -> bool {
        let started = Instant::now();
        let outcome = step.await;
        let passed = outcome.is_ok();
        self.steps.push(CheckStep {
            name: name.into(),
            duration: started.elapsed(),
            outcome,
        });
        passed
    }
}

/// Describes the outcome of evaluating a sample, which is `Ok(Some(_))` if the service changed the
/// sample.
pub(super) fn describe_verdict<T>(
    outcome: Result<Option<T>, ChainError>,
    finding_count: usize,
) -> Result<String, CheckError> {
    let verdict = match outcome {
        Ok(Some(_change)) => "allows, with changes".to_owned(),
        Ok(None) => "allows".to_owned(),
        Err(error) => describe_error(error)?,
    };
    Ok(if finding_count == 0 {
        verdict
    } else {
        format!("{verdict}; findings: {finding_count}")
    })
}

/// Describes a denial, which is a valid answer. Any other error fails the step.
pub(super) fn describe_error(error: ChainError) -> Result<String, CheckError> {
    match error.kind {
        ChainErrorKind::Denied => Ok(format!(
            "denies ({})",
            error.reason_code.as_deref().unwrap_or("no code")
        )),
        ChainErrorKind::Failed(error) => Err(CheckError::Stage(error)),
        other => Err(CheckError::Chain(other)),
    }
}

/// Quotes the start of `text`, with its control characters escaped.
pub(super) fn quote(text: &str) -> String {
    format!(
        "{:?}",
        text.chars().take(MAX_QUOTED_CHARS).collect::<String>()
    )
}

/// Returns the likely cause of an error, to append to its message.
fn hint(error: &StageError) -> &'static str {
    let StageError::Call(GrpcError::Status(code)) = *error else {
        return "";
    };
    match code {
        RESOURCE_EXHAUSTED | OUT_OF_RANGE => {
            "; does its gRPC server take messages of 4493376 bytes?"
        }
        UNIMPLEMENTED => "; it does not implement this method",
        PERMISSION_DENIED | UNAUTHENTICATED => {
            "; does it have the key that `weir middleware key` prints?"
        }
        _ => "",
    }
}

//! This module defines the daemon's error type.

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::path::PathBuf;

use weir_policy::Diagnostic;

/// An error from another crate, kept as the source of a [`DaemonError`].
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The reason why the daemon could not load, start or reload something. Its `Display` text is
/// written for the user.
#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    /// An operation failed.
    #[error("cannot {action}: {source}")]
    Operation {
        /// The operation, as a verb phrase such as "open the audit log".
        action: String,
        /// The underlying error.
        source: BoxError,
    },
    /// Another crate returned an error whose message needs no added context.
    #[error(transparent)]
    Other(BoxError),
    /// The policy or the operator file is invalid. Each diagnostic names its file and line.
    #[error("{}", join_lines(.0))]
    InvalidFile(Vec<Diagnostic>),
    /// Some of the policy's middleware entries cannot be used. Each error names its file and line.
    #[error("{}", join_lines(.0))]
    InvalidMiddleware(Vec<PolicyLineError>),
    /// No environment variable says where the state directory is.
    #[error("there is no state directory: set WEIR_STATE_DIR or HOME")]
    NoStateDir,
    /// The name in an `--env` flag contains a secret, so the message cannot quote the name.
    #[error("--env would hand a provider's secret to the sandbox")]
    SecretInVariableName,
    /// The value of the named `--env` variable contains a secret.
    #[error("--env {} would hand a provider's secret to the sandbox", .0.display())]
    SecretInVariable(OsString),
    /// An argument of the sandboxed command contains a secret.
    #[error(
        "the command holds a provider's secret; let the sandbox expand the variable, \
         as in: sh -c '... $NAME'"
    )]
    SecretInCommand,
    /// A reload skipped this file because it was still changing.
    #[error("{} is still being written", .0.display())]
    StillBeingWritten(PathBuf),
    /// A reload could not read a secret, and went on without it.
    #[error("{0}; requests that need it are refused")]
    SecretUnavailable(String),
    /// A reload changed the listed settings, which are fixed once the sandbox has started.
    #[error("only a restart can apply {}", .0.join(", "))]
    RestartRequired(Vec<String>),
    /// A reload added credentials to a proxy that serves unauthenticated clients beyond loopback.
    #[error("only a restart can apply credentials for any client")]
    CredentialsForbidden,
    /// A rule was approved locally, but the policy comes from a gateway.
    #[error("the policy is a gateway's revision, and can be changed only there")]
    PolicyManagedByGateway,
    /// The task that loads a gateway's revision panicked.
    #[error("weir failed while loading it")]
    ReloadPanicked,
    /// A sandbox name or a workspace was given, but no gateway is configured.
    #[error("--name and --workspace need WEIR_GATEWAY to be set")]
    NoGateway,
    /// An earlier attempt to create the link to the gateway failed.
    #[error("there is no link to the gateway")]
    NoGatewayLink,
    /// The supervisor with this id is no longer running.
    #[error("supervisor {0} has ended")]
    SupervisorExited(String),
    /// A supervisor rejected a request on its operator socket, for the given reason.
    #[error("{0}")]
    RequestRejected(String),
}

impl DaemonError {
    /// Returns a function for `map_err` that wraps an error as "cannot `action`: error".
    pub fn cannot<E: Into<BoxError>>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |source| Self::Operation {
            action: action.to_string(),
            source: source.into(),
        }
    }

    /// Wraps an error whose message needs no added context.
    pub fn other(error: impl Into<BoxError>) -> Self {
        Self::Other(error.into())
    }

    /// Returns whether the message starts with `FILE:LINE:`, and so should be printed without the
    /// program's name.
    pub fn has_location(&self) -> bool {
        matches!(self, Self::InvalidFile(_) | Self::InvalidMiddleware(_))
    }
}

impl From<Diagnostic> for DaemonError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::InvalidFile(vec![diagnostic])
    }
}

impl From<Vec<Diagnostic>> for DaemonError {
    fn from(diagnostics: Vec<Diagnostic>) -> Self {
        Self::InvalidFile(diagnostics)
    }
}

/// An error that refers to one line of a policy.
#[derive(Debug)]
pub struct PolicyLineError {
    /// The name of the policy's file.
    pub file: String,
    /// The line number, counted from 1.
    pub line: u32,
    /// What is wrong on that line.
    pub message: String,
}

impl Display for PolicyLineError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}:{}: error: {}",
            self.file.escape_debug(),
            self.line,
            self.message
        )
    }
}

fn join_lines(errors: &[impl Display]) -> String {
    let lines: Vec<_> = errors.iter().map(ToString::to_string).collect();
    lines.join("\n")
}

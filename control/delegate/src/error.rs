//! This module defines the library's errors.
//!
//! Where a variant holds text from a model or a tool server, that text has been shortened to one printable line.

use std::io;
use std::path::PathBuf;

use weir_backend::SandboxError;
use weir_limits::Exceeded;
use weir_store::StoreError;

/// An error from any operation of this library.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum Error {
    #[error("no model is configured: add [delegate.model] to the operator file")]
    NoModel,
    #[error("the model {0}")]
    Model(#[from] ModelError),
    #[error("the tool server `{name}` {cause}")]
    Server { name: String, cause: ServerError },
    #[error("two tool servers are named `{0}`")]
    SameName(String),
    #[error("{}", weir_text::printable(&.0.to_string()))]
    Sandbox(#[from] SandboxError),
    #[error("this conversation's sandbox is on the host {0}, and cannot be reached from here")]
    OtherHost(String),
    #[error(
        "this conversation's sandbox was made with another `policy` or `backend`; \
         restore that, or remove the thread"
    )]
    OtherSpec,
    #[error("this conversation has no running sandbox, and a step that attaches never opens one")]
    NothingToAttach,
    #[error("this caller may not use a sandbox")]
    NotPermitted,
    #[error("this turn has ended")]
    Ended,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// A timeout expired.
    #[error("{limit} while waiting for {waiting_for}")]
    Late { limit: Exceeded, waiting_for: String },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    /// A skill is malformed, or exceeds a limit.
    #[error("{}: {cause}", path.display())]
    Skill { path: PathBuf, cause: String },
    #[error("no skill is named {0:?}")]
    NoSkill(String),
    #[error("the skill {skill:?} has no script {script:?}")]
    NoScript { skill: String, script: String },
    #[error("the arguments are wrong: {0}")]
    Arguments(String),
    #[error("the MCP session did not start: {0}")]
    Handshake(String),
    /// A delegation stopped after it had begun. `work` lists the files that it saved and the calls that it made, marked as untrusted.
    #[error("the delegation stopped: {cause}{work}")]
    Unfinished { cause: Box<Error>, work: String },
}

/// An error from calling the model. Each message reads as the rest of a sentence that starts with "the model".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ModelError {
    #[error("has no API key: {0}")]
    Key(String),
    #[error("at {address} cannot be reached: {cause}")]
    Unreachable { address: String, cause: String },
    #[error("answered with status {status}: {message}")]
    Status { status: u16, message: String },
    #[error(
        "answered with status {status} and asks for a wait of {seconds} s, \
         more than is left of delegate.time"
    )]
    Busy { status: u16, seconds: u64 },
    #[error("sent too long a reply: {0}")]
    TooLong(Exceeded),
    #[error("sent a malformed reply: {0}")]
    Malformed(&'static str),
    #[error("keeps making malformed calls, and {limit}: {last}")]
    MalformedCalls { limit: Exceeded, last: String },
}

/// An error from a tool server. Each message reads as the rest of a sentence that starts with the server's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ServerError {
    #[error("has no credential: {0}")]
    Secret(String),
    #[error("cannot be started: {0}")]
    Start(io::Error),
    #[error("cannot be reached: {0}")]
    Unreachable(String),
    #[error("answered with status {0}")]
    Status(u16),
    #[error("refused the call with code {code}: {message}")]
    Rpc { code: i32, message: String },
    #[error("sent a malformed reply")]
    Malformed,
    #[error("was given up on: {0}")]
    Limit(#[from] Exceeded),
}

impl Error {
    /// Returns a function for `map_err` that attaches `path` to an I/O error.
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }
}

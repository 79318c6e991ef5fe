//! This module defines the library's errors.
//!
//! Where a variant holds text from a model or a tool server, that text has been shortened to one
//! printable line.

use std::io;
use std::path::PathBuf;

use weir_backend::SandboxError;
use weir_limits::Exceeded;
use weir_store::StoreError;

/// An error from any operation of this library.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "each variant's comment and message explain its fields"
)]
pub enum Error {
    /// A task was delegated, but the configuration has no model to run it.
    #[error("no model is configured: add [delegate.model] to the operator file")]
    NoModel,
    /// A call to the sub-agent's model failed.
    #[error("the model {0}")]
    Model(#[from] ModelError),
    /// A tool server, which is one of the operator's MCP servers, failed.
    #[error("the tool server `{name}` {cause}")]
    Server { name: String, cause: ServerError },
    /// Two tool servers in the configuration have this name.
    #[error("two tool servers are named `{0}`")]
    SameName(String),
    /// An operation on the sandbox failed.
    #[error("{}", weir_text::printable(&.0.to_string()))]
    Sandbox(#[from] SandboxError),
    /// The conversation's sandbox belongs to another host that shares the store. The text is that
    /// host's id.
    #[error("this conversation's sandbox is on the host {0}, and cannot be reached from here")]
    OtherHost(String),
    /// The conversation's sandbox was created with a policy or a backend that differs from the
    /// configured one.
    #[error(
        "this conversation's sandbox was made with another `policy` or `backend`; \
         restore that, or remove the conversation"
    )]
    OtherSpec,
    /// No sandbox is running, and the caller is a *step*: it may only
    /// [attach](crate::Conversation::attached) to a sandbox that another process has opened.
    #[error("this conversation has no running sandbox, and a step that attaches never opens one")]
    NothingToAttach,
    /// The operation needs a sandbox, but the handle was made [without
    /// one](crate::Conversation::without_sandbox).
    #[error("this caller may not use a sandbox")]
    NotPermitted,
    /// A call was made on a [`Turn`](crate::Turn) that has already ended.
    #[error("this turn has ended")]
    Ended,
    /// The database of conversations failed, or rejected a write.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A limit on a size or a count was exceeded.
    #[error(transparent)]
    Limit(#[from] Exceeded),
    /// A timeout expired. `limit` names the timeout, and `waiting_for` describes what had not
    /// finished.
    #[error("{limit} while waiting for {waiting_for}")]
    Late {
        limit: Exceeded,
        waiting_for: String,
    },
    /// A file or directory on the host could not be used.
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    /// A skill, which is a folder of instructions and scripts, is malformed or exceeds a limit.
    #[error("{}: {cause}", path.display())]
    Skill { path: PathBuf, cause: String },
    /// No configured skill has this name.
    #[error("no skill is named {0:?}")]
    NoSkill(String),
    /// The skill has no such file in its `scripts` folder.
    #[error("the skill {skill:?} has no script {script:?}")]
    NoScript { skill: String, script: String },
    /// An argument of a tool call is missing or invalid.
    #[error("the arguments are wrong: {0}")]
    Arguments(String),
    /// The MCP handshake with the client of [`serve`](crate::serve) failed.
    #[error("the MCP session did not start: {0}")]
    Handshake(String),
    /// A sub-agent stopped after it had begun its task. `work` lists the files that it saved and
    /// the calls that it made, marked as untrusted.
    #[error("the delegation stopped: {cause}{work}")]
    Unfinished { cause: Box<Error>, work: String },
}

/// An error from calling the model. Each message reads as the rest of a sentence that starts with
/// "the model".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "each variant's comment and message explain its fields"
)]
pub enum ModelError {
    /// The API key could not be read, or cannot be sent in a header.
    #[error("has no API key: {0}")]
    Key(String),
    /// No response was received from the model's server.
    #[error("at {address} cannot be reached: {cause}")]
    Unreachable { address: String, cause: String },
    /// The server returned an HTTP error.
    #[error("answered with status {status}: {message}")]
    Status { status: u16, message: String },
    /// The server's `Retry-After` asks for a longer wait than the delegation has time for.
    #[error(
        "answered with status {status} and asks for a wait of {seconds} s, \
         more than is left of delegate.time"
    )]
    Busy { status: u16, seconds: u64 },
    /// The response's body exceeds `model.reply_bytes`.
    #[error("sent too long a reply: {0}")]
    TooLong(Exceeded),
    /// The response does not have the form that the API specifies, or is empty.
    #[error("sent a malformed reply: {0}")]
    Malformed(&'static str),
    /// Too many replies in a row had only malformed tool calls. `last` is the error of the last
    /// call.
    #[error("keeps making malformed calls, and {limit}: {last}")]
    MalformedCalls { limit: Exceeded, last: String },
}

/// An error from a tool server. Each message reads as the rest of a sentence that starts with the
/// server's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "each variant's comment and message explain its fields"
)]
pub enum ServerError {
    /// The server's token, or one of its environment variables, could not be read.
    #[error("has no credential: {0}")]
    Secret(String),
    /// The server's process could not be spawned.
    #[error("cannot be started: {0}")]
    Start(io::Error),
    /// The connection to the server failed, or was lost.
    #[error("cannot be reached: {0}")]
    Unreachable(String),
    /// The server returned an HTTP error.
    #[error("answered with status {0}")]
    Status(u16),
    /// The server returned a JSON-RPC error.
    #[error("refused the call with code {code}: {message}")]
    Rpc { code: i32, message: String },
    /// The server's response is not valid MCP.
    #[error("sent a malformed reply")]
    Malformed,
    /// The server timed out, or sent too large a message or too many tools.
    #[error("exceeded a limit: {0}")]
    Limit(#[from] Exceeded),
}

impl Error {
    /// Returns a function for `map_err` that attaches `path` to an I/O error.
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File {
            path: path.into(),
            cause,
        }
    }
}

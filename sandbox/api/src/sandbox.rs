//! The five operations on a running sandbox, and their result types.
//!
//! Everything in a result comes from the sandbox. Its size is bounded, but its content is
//! untrusted.

use std::time::Duration;

use async_trait::async_trait;

use crate::error::SandboxError;

/// The persistent home directory inside a long-lived sandbox. Relative paths start here.
pub const HOME: &str = "/home/user";

/// A client's handle to one running sandbox. Calls may overlap, and dropping a call interrupts what
/// it started.
///
/// The set of operations is deliberately small, because every backend has to support all of them.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// Returns the sandbox's id.
    fn id(&self) -> &str;

    /// Runs `code` in the sandbox's one Python interpreter, after any earlier call has finished.
    ///
    /// A `timeout` above `backend.operation_timeout` is rejected.
    async fn run_python(
        &self,
        code: &str,
        timeout: Option<Duration>,
    ) -> Result<PythonResult, SandboxError>;

    /// Runs `script` in a new shell, in the home directory and with no standard input.
    async fn run_bash(
        &self,
        script: &str,
        timeout: Option<Duration>,
    ) -> Result<BashResult, SandboxError>;

    /// Reads up to `max_bytes` bytes of a file from `offset`, and never more than
    /// `backend.file_bytes`.
    async fn read_file(
        &self,
        path: &str,
        offset: u64,
        max_bytes: u64,
    ) -> Result<FileContent, SandboxError>;

    /// Replaces a file atomically, creating its parent directories. Once this returns, the write
    /// survives a crash.
    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError>;

    /// Lists one directory, sorted by name.
    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError>;
}

/// Text that a program wrote, truncated to `backend.output_bytes`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CapturedText {
    /// The start of the output, with invalid UTF-8 replaced.
    pub text: String,
    /// The number of bytes that were truncated from the end.
    pub cut: u64,
}

impl From<&str> for CapturedText {
    fn from(text: &str) -> Self {
        Self {
            text: text.into(),
            cut: 0,
        }
    }
}

/// Tells how a Python or shell call ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The code ended by itself, with or without an error.
    #[default]
    Finished,
    /// The code stopped when a timeout or a suspension interrupted it. Python keeps its variables.
    Interrupted,
    /// The code ignored the interrupt and was killed. Python's variables are gone.
    Killed,
    /// The interpreter exited or crashed during the call. Its variables are gone.
    Died,
    /// The call timed out while an earlier call was using the interpreter, so none of its code ran.
    NotStarted,
}

/// The result of [`Sandbox::run_python`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PythonResult {
    /// The standard output of the code, and of any programs that it started.
    pub stdout: CapturedText,
    /// The standard error of the code, and of any programs that it started.
    pub stderr: CapturedText,
    /// The `repr` of the last statement, if that is an expression whose value is not `None`.
    pub value: Option<CapturedText>,
    /// The traceback, if an exception ended the code.
    pub traceback: Option<CapturedText>,
    /// How the call ended.
    pub ending: Ending,
    /// Whether the code ran in a new interpreter, without the variables of earlier calls.
    pub restarted: bool,
    /// Whether the sandbox was suspended while the code ran. If so, an interruption was not a
    /// timeout.
    pub suspended: bool,
}

impl PythonResult {
    /// Returns the sentences that tell a user or a model about an interruption or about lost
    /// variables.
    pub fn notices(&self) -> impl Iterator<Item = &'static str> {
        const RESTARTED: &str = "this ran in a new interpreter: the variables of \
                                 earlier calls are gone";
        let restart_notice = self.restarted.then_some(RESTARTED);
        let ending_notice = match self.ending {
            Ending::Finished => None,
            Ending::Interrupted if self.suspended => Some(
                "the sandbox was suspended, which interrupted the code part way; \
                 the variables are kept",
            ),
            Ending::Killed if self.suspended => Some(
                "the sandbox was suspended, and the code ignored the interrupt and \
                 was killed; the variables are gone",
            ),
            Ending::Interrupted => {
                Some("the code timed out and was interrupted; the variables are kept")
            }
            Ending::Killed => Some(
                "the code timed out, ignored the interrupt and was killed; the \
                 variables are gone",
            ),
            Ending::Died => Some("the interpreter died; the variables are gone"),
            Ending::NotStarted => {
                Some("the code timed out waiting for an earlier call, and did not run")
            }
        };
        restart_notice.into_iter().chain(ending_notice)
    }
}

/// The result of [`Sandbox::run_bash`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BashResult {
    /// The standard output that was written before the shell exited.
    pub stdout: CapturedText,
    /// The standard error that was written before the shell exited.
    pub stderr: CapturedText,
    /// The exit status as a shell reports it, which is 128 + n after signal n.
    pub status: u8,
    /// How the call ended.
    pub ending: Ending,
    /// Whether the sandbox was suspended while the script ran. If so, an interruption was not a
    /// timeout.
    pub suspended: bool,
}

/// The result of [`Sandbox::read_file`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileContent {
    /// The requested part of the file.
    pub bytes: Vec<u8>,
    /// The size of the whole file.
    pub size: u64,
}

/// The result of [`Sandbox::list_files`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DirectoryListing {
    /// The first `backend.listing_entries` entries.
    pub entries: Vec<DirectoryEntry>,
    /// The number of entries that were left out.
    pub cut: u64,
}

/// One entry of a [`DirectoryListing`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirectoryEntry {
    /// The file name, with invalid UTF-8 replaced.
    pub name: String,
    /// The type of the entry itself. A symbolic link is not followed.
    pub kind: EntryKind,
    /// The size in bytes.
    pub size: u64,
}

/// The file type of a [`DirectoryEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum EntryKind {
    File,
    Directory,
    Link,
    Other,
}

//! The five operations, and what they return. All of that comes from the sandbox: bounded, but not to be trusted.

use std::time::Duration;

use async_trait::async_trait;

use crate::SandboxError;

/// The directory that persists, and that a relative path starts from.
pub const HOME: &str = "/home/user";

/// One running sandbox. Calls may overlap, and dropping one interrupts what it started.
///
/// There is no sixth operation, since every backend would have to have it.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// The sandbox's id.
    fn id(&self) -> &str;

    /// Runs `code` in the one interpreter, after any call that came before. A `timeout` above
    /// `backend.operation_timeout` is refused.
    async fn run_python(&self, code: &str, timeout: Option<Duration>) -> Result<PythonResult, SandboxError>;

    /// Runs `script` in a new shell, in the home and with no input.
    async fn run_bash(&self, script: &str, timeout: Option<Duration>) -> Result<BashResult, SandboxError>;

    /// Reads from `offset`: at most `most` bytes, and never more than `backend.file_bytes`.
    async fn read_file(&self, path: &str, offset: u64, max_bytes: u64) -> Result<FileContent, SandboxError>;

    /// Replaces the file in one step, making its directories. Once this returns, a crash does not lose it.
    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError>;

    /// Lists one directory, by name.
    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError>;
}

/// What a program wrote, cut at `backend.output_bytes`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CapturedText {
    /// The start of it. Bytes that are not UTF-8 are replaced.
    pub text: String,
    /// How many bytes were cut from its end.
    pub cut: u64,
}

impl From<&str> for CapturedText {
    fn from(text: &str) -> Self {
        Self { text: text.into(), cut: 0 }
    }
}

/// How running code came to an end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// By itself, with or without an error.
    #[default]
    Finished,
    /// It stopped when a time-out or a suspension interrupted it. Python keeps its variables.
    Interrupted,
    /// It did not stop when interrupted, and was killed. Python's variables are gone.
    Killed,
    /// The interpreter exited or crashed during the call. Its variables are gone.
    Died,
    /// It timed out while an earlier call held the interpreter, and none of it ran.
    NotStarted,
}

/// The result of [`Sandbox::run_python`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PythonResult {
    /// With that of the programs that it started.
    pub stdout: CapturedText,
    /// Likewise.
    pub stderr: CapturedText,
    /// The `repr` of the last statement, if that is an expression whose value is not `None`.
    pub value: Option<CapturedText>,
    /// If an exception ended it.
    pub traceback: Option<CapturedText>,
    /// How it ended.
    pub ending: Ending,
    /// The code ran in a new interpreter, without the variables of earlier calls.
    pub restarted: bool,
    /// The sandbox was suspended while the code ran, so an interruption was not a time-out.
    pub suspended: bool,
}

impl PythonResult {
    /// What a reader must be told about an interruption or about lost variables.
    pub fn notices(&self) -> impl Iterator<Item = &'static str> {
        let restarted = "this ran in a new interpreter: the variables of earlier calls are gone";
        let ending = match self.ending {
            Ending::Finished => None,
            Ending::Interrupted if self.suspended => {
                Some("the sandbox was suspended, which interrupted the code part way; the variables are kept")
            }
            Ending::Killed if self.suspended => Some(
                "the sandbox was suspended, and the code ignored the interrupt and was killed; the variables are gone",
            ),
            Ending::Interrupted => Some("the code timed out and was interrupted; the variables are kept"),
            Ending::Killed => Some("the code timed out, ignored the interrupt and was killed; the variables are gone"),
            Ending::Died => Some("the interpreter died; the variables are gone"),
            Ending::NotStarted => Some("the code timed out waiting for an earlier call, and did not run"),
        };
        self.restarted.then_some(restarted).into_iter().chain(ending)
    }
}

/// The result of [`Sandbox::run_bash`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BashResult {
    /// Up to when the shell ended.
    pub stdout: CapturedText,
    /// Likewise.
    pub stderr: CapturedText,
    /// As a shell gives it: 128 + n after signal n.
    pub status: u8,
    /// How it ended.
    pub ending: Ending,
    /// The sandbox was suspended while the script ran, so an interruption was not a time-out.
    pub suspended: bool,
}

/// The result of [`Sandbox::read_file`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileContent {
    /// The part that was asked for.
    pub bytes: Vec<u8>,
    /// The size of the whole file.
    pub size: u64,
}

/// The result of [`Sandbox::list_files`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DirectoryListing {
    /// The first `backend.listing_entries`.
    pub entries: Vec<DirectoryEntry>,
    /// How many were left out.
    pub cut: u64,
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirectoryEntry {
    /// Bytes that are not UTF-8 are replaced.
    pub name: String,
    /// A link is not followed.
    pub kind: EntryKind,
    /// In bytes.
    pub size: u64,
}

/// What an [`DirectoryEntry`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum EntryKind {
    File,
    Directory,
    Link,
    Other,
}

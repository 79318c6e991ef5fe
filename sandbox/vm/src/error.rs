//! Why a VM or an image could not be made, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// Something about a VM or an image failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VmError {
    /// The host is not one that guests are made for.
    #[error("the vm backend needs an x86-64 host")]
    UnsupportedArchitecture,
    /// A program that weir runs is not installed.
    #[error("{program} was not found; install it, as with `apt install {package}`")]
    ToolMissing {
        /// Its name.
        program: &'static str,
        /// Debian's package for it.
        package: &'static str,
    },
    /// A program that weir runs has failed, and has said why on standard error.
    #[error("{0} failed ({1})")]
    ToolFailed(&'static str, ExitStatus),
    /// The name could not be a directory's.
    #[error("{0:?} is not an image's name; use up to 64 letters, digits, '.', '_' and '-', and begin with a letter")]
    InvalidImageName(String),
    /// No image has the name.
    #[error("there is no image named {0}; make one with `weir image build` or `weir image import`")]
    UnknownImage(String),
    /// The image is damaged, or another version's.
    #[error("{0} is not an image that this weir can read; build or import it again")]
    ImageFormat(PathBuf),
    /// The tarball holds something else.
    #[error("the tarball has no /bin/sh, so it is not a root file system; use `docker export`, not `docker save`")]
    NotRootFilesystem,
    /// The guest's kernel would not fit.
    #[error("a VM needs a resources.memory of at least {0}MiB")]
    TooLittleMemory(u64),
    /// No run that was cut short has the id.
    #[error("no VM run that was cut short has the id {0:?}; `weir recover` lists them")]
    UnknownRun(String),
    /// Another process has the run.
    #[error("the VM run {0} is still under way, or is being recovered")]
    RunInUse(String),
    /// What a run kept is damaged, or another version's.
    #[error("{0} is damaged, or was written by another version of weir")]
    RunFormat(PathBuf),
    /// The host could not read or write the file that holds the guest's disk, so the guest was stopped.
    #[error("the VM was stopped, because its disk in the state directory failed: {0}")]
    Disk(String),
    /// The guest's changes are not all on the host.
    #[error(
        "cannot bring back the command's changes: {source}. {}",
        if *has_begun { "Some of them are in place" } else { "Your files are as they were" }
    )]
    CopyBack {
        /// The cause.
        source: io::Error,
        /// Whether any of the host's files may have been changed.
        has_begun: bool,
    },
    /// One step failed.
    #[error("cannot {action}{}: {source}", path.as_ref().map(|path| format!(" {}", path.display())).unwrap_or_default())]
    Step {
        /// What was being done.
        action: &'static str,
        /// The path that it was done to.
        path: Option<PathBuf>,
        /// The cause.
        source: io::Error,
    },
    /// QEMU or the guest failed.
    #[error("{source}\nThe VM last printed:\n{console}")]
    Console {
        /// What that looked like from outside.
        source: Box<VmError>,
        /// With nothing in it that a terminal would act on.
        console: String,
    },
}

/// Names the step that an operating system error belongs to.
pub(super) trait StepContext<T> {
    fn step(self, action: &'static str) -> Result<T, VmError>;
    fn step_at(self, action: &'static str, path: &Path) -> Result<T, VmError>;
}

impl<T, E: Into<io::Error>> StepContext<T> for Result<T, E> {
    fn step(self, action: &'static str) -> Result<T, VmError> {
        self.map_err(|source| VmError::Step { action, path: None, source: source.into() })
    }

    fn step_at(self, action: &'static str, path: &Path) -> Result<T, VmError> {
        self.map_err(|source| VmError::Step { action, path: Some(path.into()), source: source.into() })
    }
}

//! The error type of the VM backend. Its messages say what to do, where the user can do something.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// A failure to start or drive a VM, to manage an image, or to copy a run's changes back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VmError {
    /// The host's processor is not x86-64, the only architecture that images are built for.
    #[error("the vm backend needs an x86-64 host")]
    UnsupportedArchitecture,
    /// An external program that weir needs is not installed.
    #[error("{program} was not found; install it, as with `apt install {package}`")]
    ToolMissing {
        /// The program's name.
        program: &'static str,
        /// The Debian package that provides the program.
        package: &'static str,
    },
    /// An external program failed. It has already printed the reason on standard error.
    #[error("{0} failed ({1})")]
    ToolFailed(&'static str, ExitStatus),
    /// The name is not safe to use as a directory's name.
    #[error(
        "{0:?} is not an image's name; use up to 64 letters, digits, '.', '_' and \
         '-', and begin with a letter"
    )]
    InvalidImageName(String),
    /// No image has this name.
    #[error(
        "there is no image named {0}; make one with `weir image build` or \
         `weir image import`"
    )]
    UnknownImage(String),
    /// The image is damaged, or was made by another version of weir.
    #[error("{0} is not an image that this weir can read; build or import it again")]
    ImageFormat(PathBuf),
    /// The tarball to import does not hold a root file system.
    #[error(
        "the tarball has no /bin/sh, so it is not a root file system; use \
         `docker export`, not `docker save`"
    )]
    NotRootFilesystem,
    /// The guest's kernel and initramfs need at least this many mebibytes.
    #[error("a VM needs a resources.memory of at least {0}MiB")]
    TooLittleMemory(u64),
    /// No unfinished run has this id.
    #[error("no VM run that was cut short has the id {0:?}; `weir recover` lists them")]
    UnknownRun(String),
    /// Another process holds the lock of the run with this id.
    #[error("the VM run {0} is still under way, or is being recovered")]
    RunInUse(String),
    /// One of a run's files is damaged, or was written by another version of weir.
    #[error("{0} is damaged, or was written by another version of weir")]
    RunFormat(PathBuf),
    /// The host could not read or write the file that holds the guest's disk, so the guest was
    /// stopped.
    #[error("the VM was stopped, because its disk in the state directory failed: {0}")]
    Disk(String),
    /// Copying the guest's changes back stopped before all of them were on the host.
    #[error(
        "cannot bring back the command's changes: {source}. {}",
        if *has_begun { "Some of them are in place" } else { "Your files are as they were" }
    )]
    CopyBack {
        /// The error that stopped the copy.
        source: io::Error,
        /// Whether any of the host's files may already have been changed.
        has_begun: bool,
    },
    /// An operation failed with an I/O error.
    #[error("cannot {action}{}: {source}", path_suffix(path.as_deref()))]
    Operation {
        /// What was being done, as a phrase that follows "cannot".
        action: &'static str,
        /// The path that the operation acted on, if any.
        path: Option<PathBuf>,
        /// The underlying error.
        source: io::Error,
    },
    /// QEMU or the guest failed, and printed something that may explain why.
    #[error("{source}\nThe VM last printed:\n{console}")]
    Console {
        /// The failure as the host saw it.
        source: Box<VmError>,
        /// The end of the console's output, with terminal control characters replaced.
        console: String,
    },
}

fn path_suffix(path: Option<&Path>) -> String {
    path.map(|path| format!(" {}", path.display()))
        .unwrap_or_default()
}

/// Converts an I/O error into a [`VmError::Operation`] that names what was being done.
pub(crate) trait ErrorContext<T> {
    /// Makes the error read "cannot `action`".
    fn context(self, action: &'static str) -> Result<T, VmError>;
    /// Makes the error read "cannot `action` `path`".
    fn context_at(self, action: &'static str, path: &Path) -> Result<T, VmError>;
}

impl<T, E: Into<io::Error>> ErrorContext<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, VmError> {
        self.map_err(|source| VmError::Operation {
            action,
            path: None,
            source: source.into(),
        })
    }

    fn context_at(self, action: &'static str, path: &Path) -> Result<T, VmError> {
        self.map_err(|source| VmError::Operation {
            action,
            path: Some(path.into()),
            source: source.into(),
        })
    }
}

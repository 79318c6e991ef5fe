//! This module defines the errors of planning and starting a sandbox. Each message also tells the
//! user what to do.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::setup_step::SetupStep;

/// A sandbox's options were rejected, or the sandbox failed to start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The command line was empty.
    #[error("there is no command to run; give one after `--`")]
    NoCommand,
    /// Sharing the working directory would share the user's keys.
    #[error(
        "the working directory {0} is or holds your home directory, so the \
         command could read and change all of it; change to a project \
         directory first"
    )]
    WorkdirHoldsHome(PathBuf),
    /// A path to be shared overlaps the state directory.
    #[error(
        "{path} overlaps weir's state directory {state}, which a sandbox must \
         never see; use another directory, or move the state with WEIR_STATE_DIR"
    )]
    OverlapsState {
        /// The path to be shared.
        path: PathBuf,
        /// The state directory.
        state: PathBuf,
    },
    /// A path that must exist cannot be looked up.
    #[error("cannot use {path}: {source}; name a path that exists and that you can reach")]
    Path {
        /// The path as it was given.
        path: PathBuf,
        /// The underlying error.
        source: io::Error,
    },
    /// A path to be shared goes through a symbolic link that an earlier run could have created.
    #[error(
        "{link} is a symbolic link that the sandbox can change, and it leads out \
         to {target}; list the real path instead, if you mean to share it"
    )]
    UntrustedSymlink {
        /// The symbolic link.
        link: PathBuf,
        /// Where the listed path ends up.
        target: PathBuf,
    },
    /// A file that weir trusts is in a directory that the sandbox could replace with another.
    #[error(
        "the command could point {link} elsewhere, and so replace {file}; \
         name the file by its real path"
    )]
    ReplaceableDirectory {
        /// The link to the directory.
        link: PathBuf,
        /// The file, as it was named.
        file: PathBuf,
    },
    /// A secret's file is in a directory where the sandbox could read the next version of it.
    #[error(
        "the secret's file {file} is in {directory}, which the command can write, \
         so it could read the next secret that is put there; \
         move the file out of that directory"
    )]
    ExposedSecret {
        /// The file, as it was named.
        file: PathBuf,
        /// The writable directory.
        directory: PathBuf,
    },
    /// An environment variable's name is empty or contains `=`.
    #[error("{0:?} is not a variable's name; write --env NAME or --env NAME=VALUE")]
    VariableName(std::ffi::OsString),
    /// The policy asks for uid or gid 0.
    #[error(
        "the command never runs as root; give run_as_user and run_as_group \
         a value from 1 to 4294967294"
    )]
    RootUser,
    /// The project homes were written by another version of weir.
    #[error(
        "{0} names a format that this weir does not know; \
         upgrade weir, or use --ephemeral or --home DIR"
    )]
    HomeFormat(PathBuf),
    /// A standard stream would give the command access to more of the host than the stream's bytes.
    #[error(
        "descriptor {0} is a directory or a network socket, \
         which would be a way out; put a pipe in between"
    )]
    UnsafeStream(i32),
    /// Some of the command's output could not be written.
    #[error("cannot write the command's {stream}, so it is incomplete: {source}")]
    Output {
        /// The stream's name: "standard output" or "standard error".
        stream: &'static str,
        /// The underlying error.
        source: io::Error,
    },
    /// The sandbox was not ready in time.
    #[error("the sandbox was not ready in time ({0}); look for a stalled network file system")]
    SetupTimeout(weir_limits::Exceeded),
    /// One step of the start-up failed.
    #[error("cannot {step}{}: {source}{}", OptionalPath(path.as_deref()), step.hint(source))]
    SetupStep {
        /// The step that failed.
        step: SetupStep,
        /// The path that the step was working on.
        path: Option<PathBuf>,
        /// The underlying error.
        source: io::Error,
    },
}

/// Converts an operating system error into an [`Error::SetupStep`].
pub(crate) trait StepContext<T>: Sized {
    /// Attributes the error to `step`.
    fn during(self, step: SetupStep) -> Result<T, Error>;
    /// Attributes the error to `step`, which was working on `path`.
    fn during_at(self, step: SetupStep, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> StepContext<T> for Result<T, E> {
    fn during(self, step: SetupStep) -> Result<T, Error> {
        self.map_err(|source| Error::SetupStep {
            step,
            path: None,
            source: source.into(),
        })
    }

    fn during_at(self, step: SetupStep, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::SetupStep {
            step,
            path: Some(path.to_owned()),
            source: source.into(),
        })
    }
}

/// Displays a path with a space in front, or nothing.
struct OptionalPath<'a>(Option<&'a Path>);

impl fmt::Display for OptionalPath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .map_or(Ok(()), |path| write!(f, " {}", path.display()))
    }
}

//! Why a sandbox could not be planned or started, and what to do about it.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

/// A sandbox was refused, or failed to start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The command line was empty.
    #[error("there is no command to run; give one after `--`")]
    NoCommand,
    /// Sharing the working directory would share the user's keys.
    #[error(
        "the working directory {0} is or holds your home directory, so the command could read and change all \
         of it; change to a project directory first"
    )]
    WorkdirHoldsHome(PathBuf),
    /// A path to be shared overlaps the state directory.
    #[error(
        "{path} overlaps weir's state directory {state}, which a sandbox must never see; use another \
         directory, or move the state with WEIR_STATE_DIR"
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
        /// The kernel's answer.
        source: io::Error,
    },
    /// A path is named through a link that an earlier run could have planted.
    #[error(
        "{link} is a symbolic link that the sandbox can change, and it leads out to {target}; list the real \
         path instead, if you mean to share it"
    )]
    UntrustedSymlink {
        /// The link.
        link: PathBuf,
        /// Where the listed path ends up.
        target: PathBuf,
    },
    /// A file that weir trusts is in a directory that the sandbox could swap for another.
    #[error("the command could point {link} elsewhere, and so replace {file}; name the file by its real path")]
    ReplaceableDirectory {
        /// The link to the directory.
        link: PathBuf,
        /// The file, as it was named.
        file: PathBuf,
    },
    /// A secret's file is where the sandbox could read its replacement.
    #[error(
        "the secret's file {file} is in {directory}, which the command can write, so it could read the next secret \
         that is put there; move the file out of that directory"
    )]
    ExposedSecret {
        /// The file, as it was named.
        file: PathBuf,
        /// The writable directory.
        directory: PathBuf,
    },
    /// The command went on writing files that the host's git would obey.
    #[error("the command was stopped, as it kept writing files that your git would obey ({0})")]
    KeptPlanting(weir_limits::Exceeded),
    /// git's files could not be guarded or saved.
    #[error("{0}")]
    Git(&'static str),
    /// A path cannot be passed to the sandbox.
    #[error("the path {0:?} is not UTF-8; rename it")]
    NotUtf8(PathBuf),
    /// A variable's name is empty or holds `=`.
    #[error("{0:?} is not a variable's name; write --env NAME or --env NAME=VALUE")]
    VariableName(std::ffi::OsString),
    /// The policy asks for uid or gid 0.
    #[error("the command never runs as root; give run_as_user and run_as_group a value from 1 to 4294967294")]
    RootUser,
    /// The project homes were written by another version of weir.
    #[error("{0} names a format that this weir does not know; upgrade weir, or use --ephemeral or --home DIR")]
    HomeFormat(PathBuf),
    /// A standard stream would be a way out.
    #[error("descriptor {0} is a directory or a network socket, which would be a way out; put a pipe in between")]
    UnsafeStream(i32),
    /// What the command wrote could not all be passed on.
    #[error("cannot write the command's {stream}, so it is incomplete: {source}")]
    Output {
        /// Standard output or standard error, in words.
        stream: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The sandbox was not ready in time.
    #[error("the sandbox was not ready in time ({0}); look for a stalled network file system")]
    SetupTimeout(weir_limits::Exceeded),
    /// One step of the start-up failed.
    #[error("cannot {step}{}: {source}{}", OptionalPath(path.as_deref()), step.hint(source))]
    SetupStep {
        /// Which step.
        step: SetupStep,
        /// The path that it was working on.
        path: Option<PathBuf>,
        /// The kernel's answer.
        source: io::Error,
    },
}

/// The steps of starting a sandbox, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "Display describes each")]
pub enum SetupStep {
    Review,
    Git,
    Home,
    Namespaces,
    Init,
    IdMap,
    OwnerMap,
    Channel,
    Loopback,
    Sysctl,
    Listen,
    OpenTree,
    Root,
    MountPoint,
    Mount,
    Proc,
    Trust,
    Pivot,
    Terminal,
    Privileges,
    Landlock,
    Seccomp,
    Capture,
    Relay,
    Resources,
    Agent,
    Freeze,
}

impl SetupStep {
    fn hint(self, source: &io::Error) -> String {
        let errno = source.raw_os_error().unwrap_or(0);
        let is_denied = matches!(errno, libc::EPERM | libc::EACCES);
        let hint = match self {
            SetupStep::Namespaces if errno == libc::ENOSPC => {
                "Allow more namespaces: `sudo sysctl user.max_user_namespaces=16384`, and likewise the other user.max_*."
            }
            SetupStep::Namespaces
            | SetupStep::Init
            | SetupStep::IdMap
            | SetupStep::Loopback
            | SetupStep::Sysctl
            | SetupStep::Root
                if is_denied =>
            {
                return format!("\n{}", user_namespace_hint(sysctl));
            }
            SetupStep::Sysctl | SetupStep::Proc if is_denied || errno == libc::EROFS => {
                return format!(
                    "\nThis container masks parts of /proc or makes them read-only, so a sandbox cannot have a /proc of \
                     its own. {}",
                    container_hint()
                );
            }
            _ if errno == libc::EFBIG => "The limit on a file's size is too low for a sandbox; raise `ulimit -f`.",
            SetupStep::Review => "Set WEIR_STATE_DIR to a directory that you can write.",
            SetupStep::Home => "Set WEIR_STATE_DIR to a directory that you can write, or use --ephemeral.",
            SetupStep::MountPoint => "If an earlier run left a link or a file there in the sandbox's home, remove it.",
            SetupStep::Landlock => {
                "weir needs Linux 5.19 or later, with `landlock` in the kernel's `lsm=` boot parameter."
            }
            _ if errno == libc::ENOSYS => "weir needs Linux 5.19 or later.",
            _ => return String::new(),
        };
        format!("\n{hint}")
    }
}

impl fmt::Display for SetupStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            SetupStep::Review => "keep a record of the project in",
            SetupStep::Git => "protect git's files in",
            SetupStep::Home => "prepare the sandbox's home in",
            SetupStep::Namespaces => "create the sandbox's namespaces",
            SetupStep::Init => "start the sandbox's first process",
            SetupStep::IdMap => "map the sandbox's user",
            SetupStep::OwnerMap => "map the owner of",
            SetupStep::Channel => "talk to the sandbox's first process",
            SetupStep::Loopback => "raise the sandbox's loopback interface",
            SetupStep::Sysctl => "write the sandbox's",
            SetupStep::Listen => "listen inside the sandbox",
            SetupStep::OpenTree => "share",
            SetupStep::Root => "make the sandbox's root",
            SetupStep::MountPoint => "make the mount point",
            SetupStep::Mount => "mount",
            SetupStep::Proc => "mount the sandbox's /proc",
            SetupStep::Trust => "write the sandbox's trust bundle",
            SetupStep::Pivot => "enter the sandbox's root",
            SetupStep::Terminal => "set up the sandbox's terminal",
            SetupStep::Privileges => "drop the sandbox's privileges",
            SetupStep::Landlock => "apply Landlock",
            SetupStep::Seccomp => "apply the seccomp filter",
            SetupStep::Capture => "capture the sandbox's connections",
            SetupStep::Relay => "relay the command's streams and signals",
            SetupStep::Resources => "set the sandbox's ceilings",
            SetupStep::Agent => "reach the sandbox's agent",
            SetupStep::Freeze => "freeze or thaw the sandbox",
        })
    }
}

/// Names the step that an operating system error belongs to.
pub(crate) trait StepContext<T>: Sized {
    fn during(self, step: SetupStep) -> Result<T, Error>;
    fn during_at(self, step: SetupStep, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> StepContext<T> for Result<T, E> {
    fn during(self, step: SetupStep) -> Result<T, Error> {
        self.map_err(|source| Error::SetupStep { step, path: None, source: source.into() })
    }

    fn during_at(self, step: SetupStep, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::SetupStep { step, path: Some(path.to_owned()), source: source.into() })
    }
}

struct OptionalPath<'a>(Option<&'a Path>);

impl fmt::Display for OptionalPath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |path| write!(f, " {}", path.display()))
    }
}

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?.trim().parse().ok()
}

/// Three different switches give the same EPERM, so look at which one is set.
fn user_namespace_hint(sysctl: impl Fn(&str) -> Option<u32>) -> String {
    if sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1) {
        let binary = std::env::current_exe().unwrap_or_else(|_| "/usr/local/bin/weir".into());
        let profile = include_str!("../../../deploy/apparmor/weir");
        format!(
            "AppArmor withholds capabilities in user namespaces. Save this profile as /etc/apparmor.d/weir:\n\n{}\n\
             then load it with `sudo apparmor_parser -r /etc/apparmor.d/weir`.",
            profile.replace("/usr/{,local/}bin/weir", &binary.to_string_lossy())
        )
    } else if sysctl("kernel/unprivileged_userns_clone") == Some(0) {
        "User namespaces are switched off. Run `sudo sysctl kernel.unprivileged_userns_clone=1`.".into()
    } else {
        format!(
            "Something around weir, such as a container's seccomp profile, denies user namespaces. {}",
            container_hint()
        )
    }
}

/// The kubelet sets this variable in every container of a pod.
fn container_hint() -> &'static str {
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        "In a pod, give the container `securityContext: { privileged: true, runAsUser: 1000 }`. Or leave the confining \
         to the pod, and run `weir proxy --capture` as its sidecar."
    } else {
        "Start a container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt \
         systempaths=unconfined`, or run `weir proxy` beside it."
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_namespace_hint_matches_the_sysctl_that_is_set() {
        let apparmor = user_namespace_hint(|name| name.contains("apparmor").then_some(1));
        let binary = std::env::current_exe().unwrap();
        assert!(apparmor.contains("userns,") && apparmor.contains(binary.to_str().unwrap()), "{apparmor}");
        assert!(user_namespace_hint(|_| Some(0)).contains("unprivileged_userns_clone=1"));
        assert!(user_namespace_hint(|_| None).contains("denies user namespaces"));
    }
}

//! This module names the steps of starting a sandbox, and suggests a fix for the usual ways in
//! which each one fails.

use std::path::Path;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

/// A step of starting or controlling a sandbox. The steps are listed in the order that they run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "Display describes each")]
pub enum SetupStep {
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
    /// Returns advice for this step's failure, beginning with a line break, or an empty string if
    /// there is none.
    pub(crate) fn hint(self, source: &io::Error) -> String {
        let errno = source.raw_os_error().unwrap_or(0);
        let is_denied = matches!(errno, libc::EPERM | libc::EACCES);
        let hint = match self {
            SetupStep::Namespaces if errno == libc::ENOSPC => {
                "Allow more namespaces: `sudo sysctl user.max_user_namespaces=16384`, \
                 and likewise the other user.max_*."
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
                    "\nThis container masks parts of /proc or makes them read-only, \
                     so a sandbox cannot have a /proc of its own. {}",
                    container_hint()
                );
            }
            _ if errno == libc::EFBIG => {
                "The limit on a file's size is too low for a sandbox; raise `ulimit -f`."
            }
            SetupStep::Home => {
                "Set WEIR_STATE_DIR to a directory that you can write, or use --ephemeral."
            }
            SetupStep::MountPoint => {
                "If an earlier run left a link or a file there in the sandbox's home, \
                 remove it."
            }
            SetupStep::Landlock => {
                "weir needs Linux 5.19 or later, with `landlock` in the kernel's \
                 `lsm=` boot parameter."
            }
            _ if errno == libc::ENOSYS => "weir needs Linux 5.19 or later.",
            _ => return String::new(),
        };
        format!("\n{hint}")
    }
}

/// Describes the step as a verb phrase that follows "cannot".
impl fmt::Display for SetupStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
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

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(Path::new("/proc/sys").join(name))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Explains why user namespaces are denied. Three different causes give the same EPERM, so this
/// looks at which sysctl is set.
fn user_namespace_hint(sysctl: impl Fn(&str) -> Option<u32>) -> String {
    if sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1) {
        let binary = std::env::current_exe().unwrap_or_else(|_| "/usr/local/bin/weir".into());
        let profile = include_str!("../../../deploy/apparmor/weir");
        format!(
            "AppArmor withholds capabilities in user namespaces. \
             Save this profile as /etc/apparmor.d/weir:\n\n{}\n\
             then load it with `sudo apparmor_parser -r /etc/apparmor.d/weir`.",
            profile.replace("/usr/{,local/}bin/weir", &binary.to_string_lossy())
        )
    } else if sysctl("kernel/unprivileged_userns_clone") == Some(0) {
        "User namespaces are switched off. \
         Run `sudo sysctl kernel.unprivileged_userns_clone=1`."
            .into()
    } else {
        format!(
            "Something around weir, such as a container's seccomp profile, \
             denies user namespaces. {}",
            container_hint()
        )
    }
}

fn container_hint() -> &'static str {
    // The kubelet sets this variable in every container of a pod.
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        "In a pod, give the container \
         `securityContext: { privileged: true, runAsUser: 1000 }`. Or leave the \
         confining to the pod, and run `weir proxy --capture` as its sidecar."
    } else {
        "Start a container with `--security-opt seccomp=unconfined \
         --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, \
         or run `weir proxy` beside it."
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_namespace_hint_matches_the_sysctl_that_is_set() {
        let apparmor = user_namespace_hint(|name| name.contains("apparmor").then_some(1));
        let binary = std::env::current_exe().unwrap();
        assert!(
            apparmor.contains("userns,") && apparmor.contains(binary.to_str().unwrap()),
            "{apparmor}"
        );
        assert!(user_namespace_hint(|_| Some(0)).contains("unprivileged_userns_clone=1"));
        assert!(user_namespace_hint(|_| None).contains("denies user namespaces"));
    }
}

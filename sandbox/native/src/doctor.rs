//! This module implements the native part of `weir doctor`, which starts a real sandbox to find out
//! what this machine supports.

use weir_limits::{Limits, Settings};
use weir_sys::landlock::{self, UNIX_SOCKET_ABI};

use crate::error::{Error, StepContext};
use crate::host::init_process::PrespawnedInit;
use crate::host::sandbox::Enforcement;
use crate::plan::{FilesystemPolicy, HomeMode, PlanOptions, SandboxPlan};
use crate::resources::ResourceLimits;
use crate::setup_step::SetupStep;

/// One finding about this machine.
#[derive(Debug)]
pub struct DoctorCheck {
    /// The feature that was checked.
    pub name: &'static str,
    /// The result.
    pub status: CheckStatus,
    /// What was found, and the fix if one is needed.
    pub detail: String,
}

/// The result of a [`DoctorCheck`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckStatus {
    /// Everything that the documentation promises holds.
    Passed,
    /// A sandbox runs, but with fewer guarantees than the documentation promises.
    Limited,
    /// No sandbox can run.
    Failed,
}

impl DoctorCheck {
    fn passed(name: &'static str, detail: impl Into<String>) -> DoctorCheck {
        DoctorCheck {
            name,
            status: CheckStatus::Passed,
            detail: detail.into(),
        }
    }

    fn limited(name: &'static str, detail: impl Into<String>) -> DoctorCheck {
        DoctorCheck {
            name,
            status: CheckStatus::Limited,
            detail: detail.into(),
        }
    }

    fn failed(name: &'static str, detail: impl Into<String>) -> DoctorCheck {
        DoctorCheck {
            name,
            status: CheckStatus::Failed,
            detail: detail.into(),
        }
    }
}

/// Checks this machine. This must not be called from within an async runtime.
pub fn doctor() -> Vec<DoctorCheck> {
    let mut checks =
        run_trial().unwrap_or_else(|error| vec![DoctorCheck::failed("sandbox", error.to_string())]);
    checks.push(unix_socket_check());
    checks
}

/// Runs a command that does nothing in a sandbox, with the temporary directory in place of a
/// project.
fn run_trial() -> Result<Vec<DoctorCheck>, Error> {
    let options = PlanOptions {
        command: ["/bin/sh", "-c", ":"].map(Into::into).into(),
        home: HomeMode::Ephemeral,
        filesystem: Some(FilesystemPolicy::default()),
        read_write: vec![std::env::temp_dir()],
        state_dir: "/nonexistent/weir".into(),
        ..PlanOptions::default()
    };
    let cgroup_link = None;
    let no_ca = "";
    let plan = SandboxPlan::new(options)?
        .with_resource_limits(ResourceLimits::all(&Settings::default()), cgroup_link);
    let (sandbox, sockets) = plan
        .start(PrespawnedInit::default(), &Limits::default())?
        .finish_setup(no_ca)?;

    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let summary =
        format!("a command ran under namespaces, Landlock and seccomp, on Linux {release}");
    let mut checks = vec![DoctorCheck::passed("sandbox", summary)];
    checks.extend(
        sandbox
            .warnings()
            .iter()
            .map(|warning| DoctorCheck::limited("sandbox", warning)),
    );
    checks.push(capture_check(sockets.refused_ports.has_nftables()));
    checks.extend(resource_checks(sandbox.enforcement()));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .during(SetupStep::Relay)?;
    match runtime.block_on(sandbox.run())? {
        0 => Ok(checks),
        code => Ok(vec![DoctorCheck::failed(
            "sandbox",
            format!("`/bin/sh -c :` exited with {code} inside"),
        )]),
    }
}

fn unix_socket_check() -> DoctorCheck {
    let abi = landlock::abi();
    if abi >= UNIX_SOCKET_ABI {
        return DoctorCheck::passed(
            "sockets",
            format!("Landlock ABI {abi} keeps every host Unix socket out of reach"),
        );
    }
    let detail = format!(
        "Landlock ABI {abi} does not guard Unix sockets. Those in a shared \
         directory are hidden when a sandbox starts, but one that a host program \
         binds there later can be reached. A kernel with ABI {UNIX_SOCKET_ABI} \
         closes this."
    );
    DoctorCheck::limited("sockets", detail)
}

/// Reports how the sandbox's outgoing connections are captured, meaning redirected to weir's proxy.
fn capture_check(has_nftables: bool) -> DoctorCheck {
    if has_nftables {
        return DoctorCheck::passed("capture", "nftables captures connections");
    }
    let detail = "nftables is not available, so seccomp captures connections, \
                  and a signal can make a `connect` fail. \
                  Run `sudo modprobe -a nf_tables nft_tproxy`";
    DoctorCheck::limited("capture", detail)
}

/// Reports how suspension and each resource limit are enforced. A limit that is absent from
/// `per_process` is enforced by the cgroup.
fn resource_checks(
    Enforcement {
        has_cgroup,
        per_process,
        has_root_uid,
    }: Enforcement,
) -> [DoctorCheck; 5] {
    const BY_CGROUP: &str = "its control group holds the whole sandbox to the ceiling";

    let suspend = if has_cgroup {
        DoctorCheck::passed("suspend", "a native sandbox is frozen by its control group")
    } else {
        let detail = "with no control group, a native sandbox is stopped by SIGSTOP \
                      and cut off from the network, and a program that has set \
                      a timer to send SIGCONT can run again";
        DoctorCheck::limited("suspend", detail)
    };
    let memory = if per_process.memory.is_none() {
        DoctorCheck::passed("memory", BY_CGROUP)
    } else {
        let detail = "the ceiling holds for each process's private memory, and not \
                      for the sum. For that, set WEIR_CGROUP to a cgroup v2 \
                      directory that you own and that gives its children the \
                      memory, cpu and pids controllers";
        DoctorCheck::limited("memory", detail)
    };
    let cpus = if per_process.cpus.is_none() {
        DoctorCheck::passed("cpus", BY_CGROUP)
    } else {
        DoctorCheck::limited(
            "cpus",
            "programs start on that many processors, and can ask for others",
        )
    };
    let processes = if per_process.processes.is_none() {
        DoctorCheck::passed("processes", BY_CGROUP)
    } else if has_root_uid {
        DoctorCheck::limited(
            "processes",
            "RLIMIT_NPROC does not bind root's uid; run weir as an ordinary user",
        )
    } else {
        DoctorCheck::passed("processes", "RLIMIT_NPROC holds the ceiling")
    };
    let disk = DoctorCheck::limited(
        "disk",
        "in a native sandbox the ceiling holds for each file, and not for the sum",
    );
    [suspend, memory, cpus, processes, disk]
}

//! What this machine supports, found by really starting a sandbox.

use weir_limits::{Limits, Settings};

use crate::error::{Error, SetupStep, StepContext};
use crate::plan::{FilesystemPolicy, HomeMode, PlanOptions, SandboxPlan};
use crate::resources::ResourceLimits;
use crate::sys;

/// One finding about this machine.
#[derive(Debug)]
pub struct DoctorCheck {
    /// What was looked at.
    pub name: &'static str,
    /// How it stands.
    pub status: CheckStatus,
    /// What was found, and the fix if one is needed.
    pub detail: String,
}

/// How a [`DoctorCheck`] came out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckStatus {
    /// All that the docs promise holds.
    Passed,
    /// A sandbox runs, with less than the docs promise.
    Limited,
    /// No sandbox runs.
    Failed,
}

/// Checks this machine. Must not be called from within an async runtime.
pub fn doctor() -> Vec<DoctorCheck> {
    let check = |name, status, detail: String| DoctorCheck { name, status, detail };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut checks = match run_trial() {
        Ok((0, warnings, findings)) => {
            let ran = format!("a command ran under namespaces, Landlock and seccomp, on Linux {release}");
            let limited = warnings.into_iter().map(|warning| check("sandbox", CheckStatus::Limited, warning));
            [check("sandbox", CheckStatus::Passed, ran)].into_iter().chain(limited).chain(findings).collect()
        }
        Ok((code, ..)) => {
            vec![check("sandbox", CheckStatus::Failed, format!("`/bin/sh -c :` exited with {code} inside"))]
        }
        Err(error) => vec![check("sandbox", CheckStatus::Failed, error.to_string())],
    };
    checks.push(match sys::landlock_abi() {
        abi @ sys::LANDLOCK_UNIX_ABI.. => check(
            "sockets",
            CheckStatus::Passed,
            format!("Landlock ABI {abi} keeps every host Unix socket out of reach"),
        ),
        abi => check(
            "sockets",
            CheckStatus::Limited,
            format!(
                "Landlock ABI {abi} does not guard Unix sockets. Those in a shared directory are hidden when a \
                 sandbox starts, but one that a host program binds there later can be reached. A kernel with ABI {} \
                 closes this.",
                sys::LANDLOCK_UNIX_ABI
            ),
        ),
    });
    checks
}

/// Runs a command that does nothing, with the temporary directory standing in for a project.
fn run_trial() -> Result<(u8, Vec<String>, Vec<DoctorCheck>), Error> {
    let spec = PlanOptions {
        command: ["/bin/sh", "-c", ":"].map(Into::into).into(),
        home: HomeMode::Ephemeral,
        filesystem: Some(FilesystemPolicy::default()),
        read_write: vec![std::env::temp_dir()],
        state_dir: "/nonexistent/weir".into(),
        ..PlanOptions::default()
    };
    let plan = SandboxPlan::new(spec)?.with_resource_limits(ResourceLimits::all(&Settings::default()), None);
    let (sandbox, network) = plan.start(Default::default(), &Limits::default())?.finish_setup("")?;
    let mut checks = vec![capture_check(network.refused_ports.has_nftables())];
    checks.extend(resource_checks(sandbox.containment(), sandbox.keeps_root()));
    let warnings = sandbox.warnings().to_vec();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().during(SetupStep::Relay)?;
    Ok((runtime.block_on(sandbox.run())?, warnings, checks))
}

fn capture_check(has_nftables: bool) -> DoctorCheck {
    if has_nftables {
        return DoctorCheck {
            name: "capture",
            status: CheckStatus::Passed,
            detail: "nftables captures connections".into(),
        };
    }
    let detail = "nftables is not available, so seccomp captures connections, and a signal can make a `connect` \
                  fail. Run `sudo modprobe -a nf_tables nft_tproxy`";
    DoctorCheck { name: "capture", status: CheckStatus::Limited, detail: detail.into() }
}

fn resource_checks((has_group, left): (bool, ResourceLimits), keeps_root: bool) -> [DoctorCheck; 5] {
    let check = |name, holds, well: &str, poorly: &str| match holds {
        true => DoctorCheck { name, status: CheckStatus::Passed, detail: well.into() },
        false => DoctorCheck { name, status: CheckStatus::Limited, detail: poorly.into() },
    };
    let whole = "its control group holds the whole sandbox to the ceiling";
    [
        check(
            "suspend",
            has_group,
            "a native sandbox is frozen by its control group",
            "with no control group, a native sandbox is stopped by SIGSTOP and cut off from the network, and a \
             program that has set a timer to send SIGCONT can run again",
        ),
        check(
            "memory",
            left.memory.is_none(),
            whole,
            "the ceiling holds for each process's private memory, and not for the sum. For that, set WEIR_CGROUP to \
             a cgroup v2 directory that you own and that gives its children the memory, cpu and pids controllers",
        ),
        check("cpus", left.cpus.is_none(), whole, "programs start on that many processors, and can ask for others"),
        check(
            "processes",
            left.processes.is_none() || !keeps_root,
            if left.processes.is_none() { whole } else { "RLIMIT_NPROC holds the ceiling" },
            "RLIMIT_NPROC does not bind root's uid; run weir as an ordinary user",
        ),
        check("disk", false, "", "in a native sandbox the ceiling holds for each file, and not for the sum"),
    ]
}

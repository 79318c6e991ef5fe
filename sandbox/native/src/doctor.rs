//! What this machine supports, found by really starting a sandbox.

use weir_limits::{Limits, Settings};

use crate::error::{During, Error, Step};
use crate::plan::{Filesystem, Home, Plan, Spec};
use crate::resources::Resources;
use crate::sys;

/// One finding about this machine.
#[derive(Debug)]
pub struct Check {
    /// What was looked at.
    pub name: &'static str,
    /// How it stands.
    pub verdict: Verdict,
    /// What was found, and the fix if one is needed.
    pub detail: String,
}

/// How a [`Check`] came out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// All that the docs promise holds.
    Works,
    /// A sandbox runs, with less than the docs promise.
    Limited,
    /// No sandbox runs.
    Broken,
}

/// Checks this machine. Must not be called from within an async runtime.
pub fn doctor() -> Vec<Check> {
    let check = |name, verdict, detail: String| Check { name, verdict, detail };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut checks = match trial() {
        Ok((0, warnings, findings)) => {
            let ran = format!("a command ran under namespaces, Landlock and seccomp, on Linux {release}");
            let limited = warnings.into_iter().map(|warning| check("sandbox", Verdict::Limited, warning));
            [check("sandbox", Verdict::Works, ran)].into_iter().chain(limited).chain(findings).collect()
        }
        Ok((code, ..)) => vec![check("sandbox", Verdict::Broken, format!("`/bin/sh -c :` exited with {code} inside"))],
        Err(error) => vec![check("sandbox", Verdict::Broken, error.to_string())],
    };
    checks.push(match sys::landlock_abi() {
        abi @ sys::LANDLOCK_UNIX_ABI.. => {
            check("sockets", Verdict::Works, format!("Landlock ABI {abi} keeps every host Unix socket out of reach"))
        }
        abi => check(
            "sockets",
            Verdict::Limited,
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
fn trial() -> Result<(u8, Vec<String>, Vec<Check>), Error> {
    let spec = Spec {
        command: ["/bin/sh", "-c", ":"].map(Into::into).into(),
        home: Home::Ephemeral,
        filesystem: Some(Filesystem::default()),
        read_write: vec![std::env::temp_dir()],
        state_dir: "/nonexistent/weir".into(),
        ..Spec::default()
    };
    let plan = Plan::new(spec)?.bounded(Resources::all(&Settings::default()), None);
    let (sandbox, network) = plan.start(Default::default(), &Limits::default())?.trust("")?;
    let mut checks = vec![capture(network.refusals.has_nftables())];
    checks.extend(ceilings(sandbox.containment(), sandbox.keeps_root()));
    let warnings = sandbox.warnings().to_vec();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().during(Step::Relay)?;
    Ok((runtime.block_on(sandbox.run())?, warnings, checks))
}

fn capture(has_nftables: bool) -> Check {
    if has_nftables {
        return Check { name: "capture", verdict: Verdict::Works, detail: "nftables captures connections".into() };
    }
    let detail = "nftables is not available, so seccomp captures connections, and a signal can make a `connect` \
                  fail. Run `sudo modprobe -a nf_tables nft_tproxy`";
    Check { name: "capture", verdict: Verdict::Limited, detail: detail.into() }
}

fn ceilings((has_group, left): (bool, Resources), keeps_root: bool) -> [Check; 5] {
    let check = |name, holds, well: &str, poorly: &str| match holds {
        true => Check { name, verdict: Verdict::Works, detail: well.into() },
        false => Check { name, verdict: Verdict::Limited, detail: poorly.into() },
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

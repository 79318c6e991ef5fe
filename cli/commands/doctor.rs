//! This module implements `weir doctor`, which reports what this machine supports and how to fix
//! what it does not.

use std::io;
use std::process::ExitCode;

use weir_daemon::paths::state_dir;
use weir_native::{CheckStatus, DoctorCheck};
use weir_vm::{self as vm, ImageStore};

use crate::output::print;

/// Runs every check and prints one line for each. The exit status is a failure if `weir run` cannot
/// work.
pub(crate) fn run() -> ExitCode {
    let mut checks = weir_native::doctor();
    // VM images are kept in the state directory, so without one there is no VM support to check.
    if let Ok(state) = state_dir() {
        checks.push(vm::check_support(&ImageStore::new(&state)));
    }
    // .cargo/config.toml sets this variable, but `cargo install --git` does not read that file.
    if option_env!("AWS_LC_SYS_NO_JITTER_ENTROPY").is_none() {
        let detail = "each start spends time on measuring CPU jitter. \
                      Build with AWS_LC_SYS_NO_JITTER_ENTROPY=1";
        checks.push(DoctorCheck {
            name: "build",
            status: CheckStatus::Limited,
            detail: detail.into(),
        });
    }

    for check in &checks {
        let status = match check.status {
            CheckStatus::Passed => "ok",
            CheckStatus::Limited => "limited",
            CheckStatus::Failed => "broken",
        };
        print(
            io::stdout(),
            &format!("{status:<8}{}: {}\n", check.name, check.detail),
        );
    }
    if checks
        .iter()
        .any(|check| check.status == CheckStatus::Failed)
    {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

//! `weir doctor`: what this machine supports, and the fix for what it doesn't.

use std::io;
use std::process::ExitCode;

use weir_sandbox::vm::{self, Images};
use weir_sandbox::{Check, Verdict};

use crate::places::state_dir;
use crate::print;

pub(crate) fn run() -> ExitCode {
    let mut checks = weir_sandbox::doctor();
    checks.extend(state_dir().map(|state| vm::check(&Images::in_state(&state))));
    // .cargo/config.toml sets it, but `cargo install --git` does not read that file.
    if option_env!("AWS_LC_SYS_NO_JITTER_ENTROPY").is_none() {
        let detail = "each start spends time on measuring CPU jitter. Build with AWS_LC_SYS_NO_JITTER_ENTROPY=1";
        checks.push(Check { name: "build", verdict: Verdict::Limited, detail: detail.into() });
    }
    for check in &checks {
        let verdict = match check.verdict {
            Verdict::Works => "ok",
            Verdict::Limited => "limited",
            Verdict::Broken => "broken",
        };
        print(io::stdout(), &format!("{verdict:<8}{}: {}\n", check.name, check.detail));
    }
    if checks.iter().any(|check| check.verdict == Verdict::Broken) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

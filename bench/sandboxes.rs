//! How long a long-lived sandbox takes to start, to answer and to resume, each as a ratio to a peer in the same run.
//!
//! `cargo bench --bench sandboxes` measures the native backend. `-- vm` adds the VM, whose default image must be in
//! the state directory that `WEIR_STATE_DIR` names. Exits with 1 if a ratio is past its target.
#![expect(clippy::disallowed_methods, reason = "a benchmark measures real time")]

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use weir_backend::{BackendKind, LocalSandboxes, Sandbox, SandboxSpec, Sandboxes, StartKind};

type Outcome<T> = Result<T, Box<dyn Error>>;

const DRIVER: &str = include_str!("../sandbox/agent/src/driver.py");

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let state = std::env::var_os("WEIR_STATE_DIR").map_or_else(|| scratch.path().into(), PathBuf::from);
    let local = LocalSandboxes::new(env!("CARGO_BIN_EXE_weir").into(), &state);
    println!("| Workload | weir, ms | Peer, ms | Ratio | Target |\n|---|--:|--:|--:|--:|");
    let mut met = native(&local).await?;
    if std::env::args().any(|argument| argument == "vm") {
        met &= vm(&local).await?;
    }
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn native(local: &LocalSandboxes) -> Outcome<bool> {
    let imports = DRIVER.lines().filter(|line| line.starts_with("import ")).collect::<Vec<_>>().join("\n");
    let [mut bare, mut first, mut warm] = [const { Vec::new() }; 3];
    for _ in 0..31 {
        let began = Instant::now();
        if !Command::new("python3").args(["-c", &imports]).current_dir("/").status()?.success() {
            return Err("python3 failed".into());
        }
        bare.push(began.elapsed());

        let began = Instant::now();
        let sandbox = local.create(&SandboxSpec::default()).await?;
        let measured = async {
            expect(&*sandbox, "x = 6\nx", "6").await?;
            first.push(began.elapsed());
            for _ in 0..50 {
                let began = Instant::now();
                expect(&*sandbox, "x * 7", "42").await?;
                warm.push(began.elapsed());
            }
            Outcome::Ok(())
        };
        let measured = measured.await;
        local.kill(sandbox.id()).await?;
        measured?;
    }
    Ok(row("Native: create and first result; Python's start", &first, &bare, 2.0)
        & row("Native: a warm `run_python`; Python's start", &warm, &bare, 0.05))
}

async fn vm(local: &LocalSandboxes) -> Outcome<bool> {
    let (mut booted, mut resumed) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let began = Instant::now();
        let sandbox = local.create(&SandboxSpec { backend: BackendKind::Vm, ..SandboxSpec::default() }).await?;
        let measured = async {
            expect(&*sandbox, "x = 6\nx", "6").await?;
            booted.push(began.elapsed());
            local.suspend(sandbox.id()).await?;
            let began = Instant::now();
            let again = local.connect(sandbox.id()).await?;
            expect(&*again.backend, "x * 7", "42").await?;
            resumed.push(began.elapsed());
            Outcome::Ok((again.start == StartKind::Resumed).then_some(()).ok_or("it was not resumed")?)
        };
        let measured = measured.await;
        local.kill(sandbox.id()).await?;
        measured?;
    }
    Ok(row("VM: resume and first result; the same from a cold boot", &resumed, &booted, 0.5))
}

async fn expect(sandbox: &dyn Sandbox, code: &str, value: &str) -> Outcome<()> {
    let result = sandbox.run_python(code, None).await?;
    if result.value == Some(value.into()) { Ok(()) } else { Err(format!("{code:?} gave {result:?}").into()) }
}

/// Prints the medians, and says whether their ratio meets the target.
fn row(workload: &str, ours: &[Duration], peer: &[Duration], target: f64) -> bool {
    let [ours, peer] = [ours, peer].map(|samples| {
        let mut sorted = samples.to_vec();
        sorted.sort();
        sorted[sorted.len() / 2].as_secs_f64() * 1000.0
    });
    println!("| {workload} | {ours:.2} | {peer:.2} | {:.3} | {target} |", ours / peer);
    ours / peer <= target
}

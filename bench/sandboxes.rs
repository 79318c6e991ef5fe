//! Measures how long a long-lived sandbox takes to start, to answer and to resume. Each time is
//! given as a ratio to a baseline from the same run.
//!
//! `cargo bench --bench sandboxes` measures the native backend. `-- vm` adds the VM backend, whose
//! default image must be in the state directory that `WEIR_STATE_DIR` names. The exit status is 1
//! if any ratio misses its target.
#![expect(clippy::disallowed_methods, reason = "a benchmark measures real time")]

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use weir_backend::{BackendKind, LocalSandboxes, Sandbox, SandboxSpec, Sandboxes, StartKind};

type BenchResult<T> = Result<T, Box<dyn Error>>;

/// The script that a sandbox's interpreter runs. The baseline for Python's start imports the same
/// modules.
const PYTHON_DRIVER: &str = include_str!("../sandbox/agent/src/driver.py");

const NATIVE_ROUNDS: usize = 31;
const WARM_CALLS_PER_ROUND: usize = 50;
const VM_ROUNDS: usize = 3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> BenchResult<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let state_dir =
        std::env::var_os("WEIR_STATE_DIR").map_or_else(|| scratch.path().into(), PathBuf::from);
    let sandboxes = LocalSandboxes::new(env!("CARGO_BIN_EXE_weir").into(), &state_dir);

    println!("| Workload | weir, ms | Peer, ms | Ratio | Target |\n|---|--:|--:|--:|--:|");
    let mut meets_targets = measure_native(&sandboxes).await?;
    if std::env::args().any(|argument| argument == "vm") {
        meets_targets &= measure_vm(&sandboxes).await?;
    }
    Ok(if meets_targets {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Compares a native sandbox's first result and its later calls with the start of a bare Python.
/// Returns whether both meet their targets.
async fn measure_native(sandboxes: &LocalSandboxes) -> BenchResult<bool> {
    let imports = PYTHON_DRIVER
        .lines()
        .filter(|line| line.starts_with("import "))
        .collect::<Vec<_>>()
        .join("\n");
    let mut python_starts = Vec::new();
    let mut first_results = Vec::new();
    let mut warm_calls = Vec::new();
    for _ in 0..NATIVE_ROUNDS {
        let started = Instant::now();
        if !Command::new("python3")
            .args(["-c", &imports])
            .current_dir("/")
            .status()?
            .success()
        {
            return Err("python3 failed".into());
        }
        python_starts.push(started.elapsed());

        let started = Instant::now();
        let sandbox = sandboxes.create(&SandboxSpec::default()).await?;
        let measure = async {
            expect_value(&*sandbox, "x = 6\nx", "6").await?;
            first_results.push(started.elapsed());
            for _ in 0..WARM_CALLS_PER_ROUND {
                let started = Instant::now();
                expect_value(&*sandbox, "x * 7", "42").await?;
                warm_calls.push(started.elapsed());
            }
            BenchResult::Ok(())
        };
        // The sandbox is removed even if the measurement fails.
        let outcome = measure.await;
        sandboxes.kill(sandbox.id()).await?;
        outcome?;
    }

    let first_is_fast = print_row(
        "Native: create and first result; Python's start",
        &first_results,
        &python_starts,
        2.0,
    );
    let warm_is_fast = print_row(
        "Native: a warm `run_python`; Python's start",
        &warm_calls,
        &python_starts,
        0.05,
    );
    Ok(first_is_fast && warm_is_fast)
}

/// Compares resuming a VM with booting one. Returns whether that meets its target.
async fn measure_vm(sandboxes: &LocalSandboxes) -> BenchResult<bool> {
    let mut boots = Vec::new();
    let mut resumes = Vec::new();
    for _ in 0..VM_ROUNDS {
        let started = Instant::now();
        let sandbox = sandboxes
            .create(&SandboxSpec {
                backend: BackendKind::Vm,
                ..SandboxSpec::default()
            })
            .await?;
        let measure = async {
            expect_value(&*sandbox, "x = 6\nx", "6").await?;
            boots.push(started.elapsed());
            sandboxes.suspend(sandbox.id()).await?;

            let started = Instant::now();
            let connected = sandboxes.connect(sandbox.id()).await?;
            expect_value(&*connected.backend, "x * 7", "42").await?;
            resumes.push(started.elapsed());
            if connected.start != StartKind::Resumed {
                return Err("the sandbox was not resumed".into());
            }
            BenchResult::Ok(())
        };
        let outcome = measure.await;
        sandboxes.kill(sandbox.id()).await?;
        outcome?;
    }
    Ok(print_row(
        "VM: resume and first result; the same from a cold boot",
        &resumes,
        &boots,
        0.5,
    ))
}

/// Runs Python code, and fails unless the value of its last expression is `expected`.
async fn expect_value(sandbox: &dyn Sandbox, code: &str, expected: &str) -> BenchResult<()> {
    let result = sandbox.run_python(code, None).await?;
    if result.value != Some(expected.into()) {
        return Err(format!("{code:?} gave {result:?}").into());
    }
    Ok(())
}

/// Prints one row of the table, and returns whether the ratio of the two medians is within
/// `target`.
fn print_row(workload: &str, samples: &[Duration], baseline: &[Duration], target: f64) -> bool {
    let weir_ms = median_ms(samples);
    let baseline_ms = median_ms(baseline);
    let ratio = weir_ms / baseline_ms;
    println!("| {workload} | {weir_ms:.2} | {baseline_ms:.2} | {ratio:.3} | {target} |");
    ratio <= target
}

fn median_ms(samples: &[Duration]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[sorted.len() / 2].as_secs_f64() * 1000.0
}

//! This module implements `run_python`. One interpreter serves every call, and keeps its variables
//! between them.
//!
//! It is part of the agent, the process inside a long-lived sandbox that serves calls from the
//! host. A call's [`Terms`] are its timeouts and size limits.
//!
//! The interpreter runs `driver.py`, which describes the protocol between the two.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::time::Duration;

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;
use weir_proto::control::{Ending, Python as PythonResult, Terms, Text};

use crate::launcher::{Launcher, ProcessGroup};
use crate::pipe::OutputCapture;

const DRIVER: &str = include_str!("driver.py");

/// The sandbox's Python interpreter, which is restarted when it dies. Calls run one at a time, in
/// the order of arrival.
pub(super) struct PythonSession(Mutex<SessionState>);

struct SessionState {
    interpreter: Option<Interpreter>,
    /// Whether any call has run, in this interpreter or an earlier one.
    has_run_code: bool,
}

/// One running `python3` process.
struct Interpreter {
    child: Child,
    group: ProcessGroup,
    driver: BufReader<UnixStream>,
    stdout: OutputCapture,
    stderr: OutputCapture,
    /// Whether this interpreter has started to run any call's code.
    has_run_code: bool,
}

/// The outcome of giving one call to one interpreter.
struct Attempt {
    result: PythonResult,
    /// Whether the interpreter was dead before the code could start.
    was_already_dead: bool,
}

/// What the driver replies when the code has finished.
#[derive(Default)]
struct DriverReply {
    value: Option<Text>,
    traceback: Option<Text>,
}

impl PythonSession {
    /// Starts the interpreter. If that fails, the first call tries again and reports the error.
    pub(super) fn start(launcher: &Launcher) -> Self {
        Self(Mutex::new(SessionState {
            interpreter: Interpreter::start(launcher).ok(),
            has_run_code: false,
        }))
    }

    /// Runs `code`. When `stop` completes, the code is interrupted, and the interpreter is killed
    /// if the code has not stopped within the grace period.
    pub(super) async fn run(
        &self,
        launcher: &Launcher,
        code: &str,
        terms: &Terms,
        stop: impl Future,
    ) -> PythonResult {
        let mut stop = pin!(stop);
        let mut state = tokio::select! {
            biased;
            state = self.0.lock() => state,
            _ = &mut stop => return PythonResult { ending: Ending::NotStarted.into(), ..PythonResult::default() },
        };

        loop {
            let is_new = state.interpreter.is_none();
            let mut interpreter = match state
                .interpreter
                .take()
                .map_or_else(|| Interpreter::start(launcher), Ok)
            {
                Ok(interpreter) => interpreter,
                Err(error) => return start_failure(&error),
            };
            // The caller is told when variables that it may expect are gone: this interpreter has
            // replaced another, or the sandbox itself was started anew (`cold`).
            let restarted = !interpreter.has_run_code && (state.has_run_code || terms.cold);
            let Attempt {
                result,
                was_already_dead,
            } = interpreter.run(code, terms, stop.as_mut()).await;
            state.has_run_code |= interpreter.has_run_code;
            if matches!(result.ending(), Ending::Finished | Ending::Interrupted) {
                state.interpreter = Some(interpreter);
            }
            // If the interpreter had died since the last call, none of the code ran, so a new
            // interpreter can run it.
            if is_new || !was_already_dead {
                return PythonResult {
                    restarted,
                    ..result
                };
            }
        }
    }

    /// Returns when every earlier call has finished.
    pub(super) async fn wait_until_idle(&self) {
        drop(self.0.lock().await);
    }
}

fn start_failure(error: &io::Error) -> PythonResult {
    let message = format!("weir: cannot start python3 in the sandbox: {error}\n");
    let stderr = Text {
        bytes: message.len() as u64,
        head: message.into(),
    };
    PythonResult {
        stderr: Some(stderr),
        ending: Ending::Died.into(),
        ..PythonResult::default()
    }
}

impl Interpreter {
    fn start(launcher: &Launcher) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (stdout, stdout_writer) = OutputCapture::new()?;
        let (stderr, stderr_writer) = OutputCapture::new()?;

        let mut python = launcher.command("python3");
        python
            .args(["-u", "-c", DRIVER])
            .stdin(OwnedFd::from(theirs))
            .stdout(stdout_writer)
            .stderr(stderr_writer);
        let child = python.spawn()?;
        let driver = BufReader::new(UnixStream::from_std(ours)?);
        Ok(Self {
            group: ProcessGroup::of_child(&child),
            child,
            driver,
            stdout,
            stderr,
            has_run_code: false,
        })
    }

    async fn run(&mut self, code: &str, terms: &Terms, stop: Pin<&mut impl Future>) -> Attempt {
        self.stdout.start(terms.output_bytes);
        self.stderr.start(terms.output_bytes);

        // This semaphore is a one-time event: it is closed once the code has started.
        let started = Semaphore::new(0);
        let group = self.group;
        let mut interrupted = false;
        let interrupt = async {
            stop.await;
            interrupted = true;
            let signal = async {
                // The driver ignores a signal that is sent before the code has started.
                let _ = started.acquire().await;
                group.signal(Signal::INT);
                std::future::pending::<()>().await;
            };
            timeout(Duration::from_millis(terms.grace_ms), signal).await
        };
        let outcome = tokio::select! {
            biased;
            reply = exchange(&mut self.driver, code, terms, &started) => reply.map_err(|_| Ending::Died),
            // A forked child may keep the driver's socket open after the interpreter has died.
            _ = self.child.wait() => Err(Ending::Died),
            _ = interrupt => Err(Ending::Killed),
        };
        self.has_run_code |= started.is_closed();

        let (ending, DriverReply { value, traceback }) = match outcome {
            Ok(reply) => (
                if interrupted {
                    Ending::Interrupted
                } else {
                    Ending::Finished
                },
                reply,
            ),
            Err(ending) => {
                group.signal(Signal::KILL);
                (
                    if interrupted { Ending::Killed } else { ending },
                    DriverReply::default(),
                )
            }
        };
        let stdout = Some(self.stdout.take());
        let stderr = Some(self.stderr.take());
        let result = PythonResult {
            stdout,
            stderr,
            value,
            traceback,
            ending: ending.into(),
            restarted: false,
        };
        Attempt {
            result,
            was_already_dead: ending == Ending::Died && !started.is_closed(),
        }
    }
}

/// Sends the code to the driver, closes `started` once the code can be interrupted, and reads the
/// reply.
async fn exchange(
    driver: &mut BufReader<UnixStream>,
    code: &str,
    terms: &Terms,
    started: &Semaphore,
) -> io::Result<DriverReply> {
    let sizes = [code.len() as u64, terms.output_bytes].map(u64::to_be_bytes);
    driver
        .write_all(&[sizes.as_flattened(), code.as_bytes()].concat())
        .await?;
    driver.read_u8().await?;
    started.close();

    let value = read_text(driver, terms).await?;
    let traceback = read_text(driver, terms).await?;
    Ok(DriverReply { value, traceback })
}

/// Reads one text: its full length, which is negative if there is no text, and then as many bytes
/// as the call's limit allows.
async fn read_text(driver: &mut BufReader<UnixStream>, terms: &Terms) -> io::Result<Option<Text>> {
    let Ok(bytes) = u64::try_from(driver.read_i64().await?) else {
        return Ok(None);
    };
    let mut head = vec![
        0;
        bytes
            .min(terms.output_bytes)
            .try_into()
            .map_err(io::Error::other)?
    ];
    driver.read_exact(&mut head).await?;
    Ok(Some(Text {
        head: head.into(),
        bytes,
    }))
}

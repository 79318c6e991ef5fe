//! `run_python`: one interpreter, which keeps its variables from call to call. `driver.py` is its half.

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
use weir_proto::control::{Ending, Python, Terms, Text};

use super::pipe::OutputCapture;
use super::{Launcher, ProcessGroup};

const DRIVER: &str = include_str!("driver.py");

/// Calls take their turns in the order that they came.
pub(super) struct PythonSession(Mutex<SessionState>);

struct SessionState {
    interpreter: Option<Interpreter>,
    /// Whether any call has run, in this interpreter or an earlier one.
    has_run_code: bool,
}

struct Interpreter {
    child: Child,
    group: ProcessGroup,
    driver: BufReader<UnixStream>,
    stdout: OutputCapture,
    stderr: OutputCapture,
    /// Whether it has begun any call's code.
    has_run_code: bool,
}

impl PythonSession {
    pub(super) fn start(launcher: &Launcher) -> Self {
        Self(Mutex::new(SessionState { interpreter: Interpreter::start(launcher).ok(), has_run_code: false }))
    }

    /// When `stop` comes, interrupts the code, and kills it if it has not stopped within the grace.
    pub(super) async fn run(&self, launcher: &Launcher, code: &str, terms: &Terms, stop: impl Future) -> Python {
        let mut stop = pin!(stop);
        let mut state = tokio::select! {
            biased;
            state = self.0.lock() => state,
            _ = &mut stop => return Python { ending: Ending::NotStarted.into(), ..Python::default() },
        };
        loop {
            let is_new = state.interpreter.is_none();
            let mut interpreter = match state.interpreter.take().map_or_else(|| Interpreter::start(launcher), Ok) {
                Ok(interpreter) => interpreter,
                Err(error) => return start_failure(&error),
            };
            let restarted = !interpreter.has_run_code && (state.has_run_code || terms.cold);
            let (result, found_dead) = interpreter.run(code, terms, stop.as_mut()).await;
            state.has_run_code |= interpreter.has_run_code;
            if matches!(result.ending(), Ending::Finished | Ending::Interrupted) {
                state.interpreter = Some(interpreter);
            }
            // None of the code ran in one that had died since the last call, so a new one can run it.
            if is_new || !found_dead {
                return Python { restarted, ..result };
            }
        }
    }

    pub(super) async fn wait_until_idle(&self) {
        drop(self.0.lock().await);
    }
}

fn start_failure(error: &io::Error) -> Python {
    let message = format!("weir: cannot start python3 in the sandbox: {error}\n");
    let stderr = Text { bytes: message.len() as u64, head: message.into() };
    Python { stderr: Some(stderr), ending: Ending::Died.into(), ..Python::default() }
}

impl Interpreter {
    fn start(launcher: &Launcher) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let ((stdout, out), (stderr, err)) = (OutputCapture::new()?, OutputCapture::new()?);
        let mut python = launcher.command("python3");
        let child = python.args(["-u", "-c", DRIVER]).stdin(OwnedFd::from(theirs)).stdout(out).stderr(err).spawn()?;
        let driver = BufReader::new(UnixStream::from_std(ours)?);
        Ok(Self { group: ProcessGroup::of_child(&child), child, driver, stdout, stderr, has_run_code: false })
    }

    /// Also says whether the interpreter was dead before the code could begin.
    async fn run(&mut self, code: &str, terms: &Terms, stop: Pin<&mut impl Future>) -> (Python, bool) {
        self.stdout.start(terms.output_bytes);
        self.stderr.start(terms.output_bytes);
        let (started, group) = (Semaphore::new(0), self.group);
        let mut interrupted = false;
        let interrupt = async {
            stop.await;
            interrupted = true;
            let signal = async {
                // Sent any sooner, the signal would be ignored.
                let _ = started.acquire().await;
                group.signal(Signal::INT);
                std::future::pending::<()>().await;
            };
            timeout(Duration::from_millis(terms.grace_ms), signal).await
        };
        let outcome = tokio::select! {
            biased;
            answer = exchange(&mut self.driver, code, terms, &started) => answer.map_err(|_| Ending::Died),
            // A child that it forked may keep the driver's socket open.
            _ = self.child.wait() => Err(Ending::Died),
            _ = interrupt => Err(Ending::Killed),
        };
        self.has_run_code |= started.is_closed();
        let (ending, [value, traceback]) = match outcome {
            Ok(texts) => (if interrupted { Ending::Interrupted } else { Ending::Finished }, texts),
            Err(ending) => {
                group.signal(Signal::KILL);
                (if interrupted { Ending::Killed } else { ending }, [None, None])
            }
        };
        let (stdout, stderr) = (Some(self.stdout.take()), Some(self.stderr.take()));
        let result = Python { stdout, stderr, value, traceback, ending: ending.into(), restarted: false };
        (result, ending == Ending::Died && !started.is_closed())
    }
}

/// Sends the code, closes `begun` once it can be interrupted, and reads the value and the traceback.
async fn exchange(
    driver: &mut BufReader<UnixStream>,
    code: &str,
    terms: &Terms,
    started: &Semaphore,
) -> io::Result<[Option<Text>; 2]> {
    let sizes = [code.len() as u64, terms.output_bytes].map(u64::to_be_bytes);
    driver.write_all(&[sizes.as_flattened(), code.as_bytes()].concat()).await?;
    driver.read_u8().await?;
    started.close();
    Ok([read_text(driver, terms).await?, read_text(driver, terms).await?])
}

/// Its whole length, which is negative if there is none, and then as much as the terms allow.
async fn read_text(driver: &mut BufReader<UnixStream>, terms: &Terms) -> io::Result<Option<Text>> {
    let Ok(bytes) = u64::try_from(driver.read_i64().await?) else { return Ok(None) };
    let mut head = vec![0; bytes.min(terms.output_bytes).try_into().map_err(io::Error::other)?];
    driver.read_exact(&mut head).await?;
    Ok(Some(Text { head: head.into(), bytes }))
}

//! The agent: what serves the five operations and `exec` from inside a sandbox, native or VM.
//!
//! It has no more rights than the code that it runs, so a path or a link can lead it nowhere that the code could not
//! go. It cuts what it sends, and the host checks that it did.

mod bash;
mod exec;
mod files;
mod pipe;
mod python;

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::process::{Child, Command};
use weir_backend::wire::{self, MAX_SMALL_FRAME_BYTES};
use weir_proto::control::{Empty, Reply, Request, Terms, reply, request};

use self::python::PythonSession;

/// For file operations. They count against the sandbox's processes.
const BLOCKING_THREADS: usize = 4;

/// Clones are the same agent.
#[derive(Clone)]
pub struct Agent {
    launcher: Arc<Launcher>,
    python: Arc<PythonSession>,
}

/// What every program of the sandbox starts with.
struct Launcher {
    env: Vec<(OsString, OsString)>,
    home: PathBuf,
    /// Not the agent's own limit, since a file that it passes on may be larger.
    memory_limit: Option<u64>,
}

impl Agent {
    /// Starts Python, so that it is ready sooner. Must be called within a runtime.
    pub fn new(env: Vec<(OsString, OsString)>, home: PathBuf) -> Self {
        Self::with_memory_limit(env, home, None)
    }

    pub(crate) fn with_memory_limit(env: Vec<(OsString, OsString)>, home: PathBuf, memory_limit: Option<u64>) -> Self {
        let launcher = Arc::new(Launcher { env, home, memory_limit });
        Self { python: Arc::new(PythonSession::start(&launcher)), launcher }
    }

    /// Serves the one call on `stream`. If the stream ends first, what the call started is interrupted.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        // An error here means that the caller has gone.
        let _ = self.handle_call(BufReader::new(stream)).await;
    }

    async fn handle_call(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let terms: Terms = wire::receive(&mut stream, MAX_SMALL_FRAME_BYTES).await?;
        let request: Request = wire::receive(&mut stream, terms.file_bytes + MAX_SMALL_FRAME_BYTES).await?;
        let home = &self.launcher.home;
        let stop = tokio::time::timeout(Duration::from_millis(terms.timeout_ms), stream.read_u8());
        let outcome = match request.kind.ok_or(io::ErrorKind::Unsupported)? {
            request::Kind::RunPython(code) => {
                Ok(reply::Kind::Python(self.python.run(&self.launcher, &code, &terms, stop).await))
            }
            request::Kind::RunBash(script) => bash::run(&self.launcher, &script, &terms, stop).await,
            request::Kind::ReadFile(read) => {
                let (path, max_bytes) = (home.join(read.path), read.most.min(terms.file_bytes));
                run_blocking(move || files::read(&path, read.offset, max_bytes)).await
            }
            request::Kind::WriteFile(write) => {
                let path = home.join(write.path);
                run_blocking(move || files::write(&path, &write.content)).await
            }
            request::Kind::ListFiles(path) => {
                let path = home.join(path);
                run_blocking(move || files::list(&path, terms.listing_entries)).await
            }
            request::Kind::Settle(_) => {
                self.python.wait_until_idle().await;
                Ok(reply::Kind::Done(Empty {}))
            }
            request::Kind::Exec(exec) => {
                drop(stop);
                return exec::run(&self.launcher, exec, &terms, stream).await;
            }
        };
        let kind = outcome.unwrap_or_else(|error| reply::Kind::Failed(errno_of(&error)));
        wire::send(&mut stream, &Reply { kind: Some(kind) }).await
    }
}

impl Launcher {
    /// The program leads a session of its own, so that a signal can reach all that it starts and nothing else.
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // Debian's pip otherwise refuses even the home, which is the only place where it can install here.
        command.env_clear().env("PIP_BREAK_SYSTEM_PACKAGES", "1");
        // Over HTTP/2, some versions of git hang now and then at the end of a large push.
        command.env("GIT_CONFIG_COUNT", "1").env("GIT_CONFIG_KEY_0", "http.version");
        command.env("GIT_CONFIG_VALUE_0", "HTTP/1.1");
        command.envs(self.env.iter().cloned()).current_dir(&self.home).kill_on_drop(true);
        let memory_limit = self.memory_limit;
        let prepare = move || {
            rustix::process::setsid()?;
            if memory_limit.is_some() {
                rustix::process::setrlimit(Resource::Data, Rlimit { current: memory_limit, maximum: memory_limit })?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls.
        unsafe { command.pre_exec(prepare) };
        command
    }
}

/// What an agent runs on.
pub(crate) fn runtime() -> io::Result<tokio::runtime::Runtime> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).thread_keep_alive(Duration::MAX).build()
}

/// Starts a thread that [`runtime`] keeps, so that files can be reached when no more processes can be had.
pub(crate) fn reserve_thread() {
    tokio::task::spawn_blocking(std::thread::yield_now);
}

/// The process group of a child that [`Launcher::command`] started.
#[derive(Clone, Copy)]
struct ProcessGroup(Option<Pid>);

impl ProcessGroup {
    fn of_child(child: &Child) -> Self {
        Self(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)))
    }

    fn signal(self, signal: Signal) {
        // All of it may have ended already.
        let _ = self.0.map(|leader| rustix::process::kill_process_group(leader, signal));
    }
}

/// As a shell gives it.
fn shell_status(status: std::process::ExitStatus) -> u32 {
    use std::os::unix::process::ExitStatusExt;
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(255, i32::unsigned_abs)
}

fn errno_of(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(if error.kind() == io::ErrorKind::OutOfMemory { libc::ENOMEM } else { libc::EINVAL })
}

async fn run_blocking(work: impl FnOnce() -> io::Result<reply::Kind> + Send + 'static) -> io::Result<reply::Kind> {
    tokio::task::spawn_blocking(work).await?
}

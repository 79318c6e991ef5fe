//! The agent runs inside a long-lived sandbox, native or VM, and serves calls from the host.
//!
//! The calls are `run_python`, `run_bash`, `read_file`, `write_file`, `list_files` and `exec`. Each
//! arrives on a stream of its own, in the wire format of `weir-backend`: first the call's timeouts
//! and size limits ([`Terms`]), and then the request.
//!
//! The agent has no more rights than the code that it runs, so no path or link can lead it anywhere
//! that the code could not go. It truncates what it sends to the call's limits. The host does not
//! trust it, and checks those limits again.

mod bash;
mod exec;
mod files;
mod launcher;
mod pipe;
mod python;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use weir_backend::wire::{self, MAX_SMALL_FRAME_BYTES};
use weir_proto::control::{Empty, Reply, Request, Terms, reply, request};

use self::launcher::{Launcher, errno_of};
use self::python::PythonSession;

/// The number of threads for file operations. They count against the sandbox's limit on processes.
const BLOCKING_THREADS: usize = 4;

/// Serves calls inside a sandbox. Clones share one Python interpreter.
#[derive(Clone)]
pub struct Agent {
    launcher: Arc<Launcher>,
    python: Arc<PythonSession>,
}

impl Agent {
    /// Creates an agent whose programs get the variables `env` and start in `home`.
    ///
    /// This starts Python at once, so that the first call is quicker. It must be called within a
    /// runtime.
    pub fn new(env: Vec<(OsString, OsString)>, home: PathBuf) -> Self {
        Self::with_memory_limit(env, home, None)
    }

    /// Does the same as [`Agent::new`], and limits each program's private memory to `memory_limit`
    /// bytes.
    pub fn with_memory_limit(
        env: Vec<(OsString, OsString)>,
        home: PathBuf,
        memory_limit: Option<u64>,
    ) -> Self {
        let launcher = Arc::new(Launcher {
            env,
            home,
            memory_limit,
        });
        Self {
            python: Arc::new(PythonSession::start(&launcher)),
            launcher,
        }
    }

    /// Serves one call on `stream`. If the stream closes first, whatever the call started is
    /// interrupted.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        // An error here means that the caller has gone.
        let _ = self.handle_call(BufReader::new(stream)).await;
    }

    async fn handle_call(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let terms: Terms = wire::receive(&mut stream, MAX_SMALL_FRAME_BYTES).await?;
        let request: Request =
            wire::receive(&mut stream, terms.file_bytes + MAX_SMALL_FRAME_BYTES).await?;
        let home = &self.launcher.home;
        // The caller sends nothing more, so this completes at the timeout or when the caller
        // disconnects.
        let stop = tokio::time::timeout(Duration::from_millis(terms.timeout_ms), stream.read_u8());

        let outcome = match request.kind.ok_or(io::ErrorKind::Unsupported)? {
            request::Kind::RunPython(code) => Ok(reply::Kind::Python(
                self.python.run(&self.launcher, &code, &terms, stop).await,
            )),
            request::Kind::RunBash(script) => {
                bash::run(&self.launcher, &script, &terms, stop).await
            }
            request::Kind::ReadFile(read) => {
                let path = home.join(read.path);
                let max_bytes = read.most.min(terms.file_bytes);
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

/// Builds the single-threaded runtime that an agent runs on.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_keep_alive(Duration::MAX)
        .build()
}

/// Starts a blocking thread, which [`runtime`] keeps alive. File operations then still work after
/// the sandbox has reached its limit on processes.
pub fn reserve_thread() {
    tokio::task::spawn_blocking(std::thread::yield_now);
}

async fn run_blocking(
    work: impl FnOnce() -> io::Result<reply::Kind> + Send + 'static,
) -> io::Result<reply::Kind> {
    tokio::task::spawn_blocking(work).await?
}

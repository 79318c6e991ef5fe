//! The owner's end of the control socket.

use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use weir_limits::backend::{ANSWER_WAIT, FILE_BYTES, LIFECYCLE_TIMEOUT, OPERATIONS};
use weir_limits::lock;
use weir_limits::{Deadline, Limit, Limits};
use weir_proto::control::{
    Answer, Attach, Attached, Call, Command, ReadFile, Reply, Request, Terms, WriteFile, answer, command, request,
};

use crate::directory::SandboxDir;
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};
use crate::{BashResult, DirectoryListing, Ending, FileContent, PythonResult, Sandbox, SandboxError, reply, socket};

/// Between looks at a supervisor that is starting or ending.
pub(crate) const POLL: Duration = Duration::from_millis(5);

/// A connection that a running sandbox has answered.
pub(crate) struct ControlConnection {
    pub(crate) stream: BufReader<UnixStream>,
    pub(crate) attached: Attached,
}

impl ControlConnection {
    /// Waits for a supervisor that is starting or ending. `None` if there is none.
    pub(crate) async fn open(folder: &SandboxDir, resume: bool, limits: &Limits) -> Result<Option<Self>, SandboxError> {
        let deadline = Deadline::total(limits, LIFECYCLE_TIMEOUT);
        loop {
            let attach = async {
                let mut stream = BufReader::new(socket::connect(&folder.path).await?);
                let answer = ask(&mut stream, command::Kind::Attach(Attach { resume }), None).await?;
                io::Result::Ok((stream, answer))
            };
            let answered = Deadline::total(limits, ANSWER_WAIT).run(attach).await;
            match answered.map_err(|late| folder.unreachable(format_args!("its supervisor does not answer; {late}")))? {
                Ok((stream, answer::Kind::Attached(attached))) => return Ok(Some(Self { stream, attached })),
                Ok((_, other)) => return Err(refusal(folder, other)),
                Err(error) if !is_absence(&error) => return Err(folder.unreachable(error)),
                Err(_) => folder.record()?,
            };
            if folder.supervisor().map_err(SandboxError::State)?.is_none() {
                return Ok(None);
            }
            deadline.run(sleep(POLL)).await.map_err(|late| folder.unreachable(late))?;
        }
    }

    /// To a sandbox that is running.
    pub(crate) async fn attach(folder: &SandboxDir, limits: &Limits) -> Result<Self, SandboxError> {
        Self::open(folder, false, limits).await?.ok_or_else(|| match folder.snapshot().exists() {
            true => SandboxError::Suspended(folder.id.clone()),
            false => folder.unreachable("its supervisor is not running"),
        })
    }

    fn terms(&self) -> Terms {
        self.attached.terms.unwrap_or_default()
    }

    /// Asks the kernel, since the runtime may not yet have seen the supervisor go.
    fn is_open(&self) -> bool {
        rustix::net::recv(self.stream.get_ref(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) == Err(Errno::AGAIN)
    }
}

/// Sends a command, with its request if it has one, and reads the supervisor's answer.
pub(crate) async fn ask(
    stream: &mut BufReader<UnixStream>,
    command: command::Kind,
    request: Option<request::Kind>,
) -> io::Result<answer::Kind> {
    let mut frames = wire::append(Vec::new(), &Command { kind: Some(command) })?;
    if request.is_some() {
        frames = wire::append(frames, &Request { kind: request })?;
    }
    // A supervisor that refuses stops reading, and its answer says why.
    let _ = stream.write_all(&frames).await;
    drop(frames);
    let answer: Answer = wire::receive(stream, MAX_SMALL_FRAME_BYTES).await?;
    answer.kind.ok_or_else(|| io::Error::other("its supervisor is another version of weir"))
}

/// The error for an answer other than the one that was hoped for.
pub(crate) fn refusal(folder: &SandboxDir, answer: answer::Kind) -> SandboxError {
    match answer {
        answer::Kind::Suspended(_) => SandboxError::Suspended(folder.id.clone()),
        answer::Kind::Exceeded(exceeded) => match Limit::find(&exceeded.limit) {
            Some(limit) => SandboxError::Exceeded { limit, figure: exceeded.figure },
            None => folder.unreachable(format_args!("the limit {} was reached", exceeded.limit)),
        },
        answer::Kind::Failed(cause) => folder.unreachable(cause),
        _ => folder.unreachable("its supervisor answered out of turn"),
    }
}

/// The error for a connection that broke.
pub(crate) fn lost(folder: &SandboxDir, error: io::Error) -> SandboxError {
    match folder.record() {
        Err(gone) => gone,
        Ok(_) if folder.is_suspended() => SandboxError::Suspended(folder.id.clone()),
        Ok(_) if is_absence(&error) => folder.unreachable("it ended during the call"),
        Ok(_) => folder.unreachable(error),
    }
}

fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

/// What came of one call.
struct Exchange {
    reply: Reply,
    terms: Terms,
    /// Whether the sandbox began to be suspended while the call was under way.
    suspended: bool,
}

/// A sandbox on this machine. Each call has a connection to itself, which is kept for the next.
pub(crate) struct SandboxClient {
    folder: SandboxDir,
    limits: Limits,
    idle: Mutex<Vec<ControlConnection>>,
}

impl SandboxClient {
    pub(crate) fn new(folder: SandboxDir, limits: &Limits, first: ControlConnection) -> Self {
        Self { folder, limits: limits.clone(), idle: Mutex::new(vec![first]) }
    }

    /// `most` gives the longest reply that the request could have, less its envelope.
    async fn call(
        &self,
        request: request::Kind,
        time: Option<Duration>,
        most: impl FnOnce(&Terms) -> u64,
    ) -> Result<Exchange, SandboxError> {
        let kept = std::iter::from_fn(|| self.idle().pop()).find(ControlConnection::is_open);
        let mut connection = match kept {
            Some(connection) => connection,
            None => ControlConnection::attach(&self.folder, &self.limits).await?,
        };
        let terms = connection.terms();
        let carried = match &request {
            request::Kind::RunPython(code) | request::Kind::RunBash(code) => code.len(),
            request::Kind::WriteFile(write) => write.content.len(),
            _ => 0,
        };
        if carried as u64 > terms.file_bytes {
            return Err(SandboxError::Exceeded { limit: FILE_BYTES, figure: terms.file_bytes });
        }
        let timeout_ms = time.map_or(terms.timeout_ms, |time| time.as_millis().max(1).try_into().unwrap_or(u64::MAX));
        if timeout_ms > terms.timeout_ms {
            return Err(SandboxError::TimeoutTooLong { asked_ms: timeout_ms, limit_ms: terms.timeout_ms });
        }
        let allowed = Duration::from_millis(timeout_ms + connection.attached.patience_ms);
        let stream = &mut connection.stream;
        let exchange = async {
            let suspended = match ask(stream, command::Kind::Call(Call { timeout_ms }), Some(request)).await {
                Ok(answer::Kind::Relayed(_)) => false,
                Ok(answer::Kind::RelayedAtSuspension(_)) => true,
                Ok(other) => return Err(refusal(&self.folder, other)),
                Err(error) => return Err(lost(&self.folder, error)),
            };
            match wire::receive(stream, most(&terms) + MAX_SMALL_FRAME_BYTES).await {
                Ok(reply) => Ok(Exchange { reply, terms, suspended }),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(SandboxError::Malformed),
                // The request did reach the agent, so this must not read as a call that never ran.
                Err(_) => self.folder.record().and(Err(self.folder.unreachable("it ended during the call"))),
            }
        };
        let exchange = timeout(allowed + self.limits.time(ANSWER_WAIT), exchange).await;
        let exchange = exchange.map_err(|_| self.folder.unreachable("its supervisor does not answer"))??;
        let mut idle = self.idle();
        if idle.len() < self.limits.size(OPERATIONS) {
            idle.push(connection);
        }
        Ok(exchange)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<ControlConnection>> {
        lock(&self.idle)
    }
}

#[async_trait]
impl Sandbox for SandboxClient {
    fn id(&self) -> &str {
        &self.folder.id
    }

    async fn run_python(&self, code: &str, timeout: Option<Duration>) -> Result<PythonResult, SandboxError> {
        let request = request::Kind::RunPython(code.into());
        let Exchange { reply, terms, suspended } = self.call(request, timeout, |terms| 4 * terms.output_bytes).await?;
        let result = reply::parse_python(reply, &terms)?;
        if suspended && result.ending == Ending::NotStarted {
            return Err(SandboxError::Suspended(self.folder.id.clone()));
        }
        Ok(PythonResult { suspended, ..result })
    }

    async fn run_bash(&self, script: &str, timeout: Option<Duration>) -> Result<BashResult, SandboxError> {
        let request = request::Kind::RunBash(script.into());
        let Exchange { reply, terms, suspended } = self.call(request, timeout, |terms| 2 * terms.output_bytes).await?;
        Ok(BashResult { suspended, ..reply::parse_bash(reply, &terms)? })
    }

    async fn read_file(&self, path: &str, offset: u64, most: u64) -> Result<FileContent, SandboxError> {
        let request = request::Kind::ReadFile(ReadFile { path: path.into(), offset, most });
        let Exchange { reply, terms, .. } = self.call(request, None, |terms| terms.file_bytes.min(most)).await?;
        reply::parse_content(reply, terms.file_bytes.min(most))
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        let write = WriteFile { path: path.into(), content: Bytes::copy_from_slice(content) };
        reply::parse_done(self.call(request::Kind::WriteFile(write), None, |_| 0).await?.reply)
    }

    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError> {
        let request = request::Kind::ListFiles(path.into());
        let Exchange { reply, terms, .. } =
            self.call(request, None, |terms| terms.listing_entries * reply::ENTRY_BYTES).await?;
        reply::parse_listing(reply, &terms)
    }
}

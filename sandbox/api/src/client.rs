//! The implementation of [`Sandbox`] that sends each operation over a supervisor's control socket.
//!
//! Operations are run by the agent, weir's process inside the sandbox, and the supervisor only
//! relays them. So each call has two layers, named as in `proto/control.proto`: the client sends a
//! *command* to the supervisor followed by a *request* for the agent, and reads the supervisor's
//! *answer* followed by the agent's *reply*. The answer is trusted, and the reply is not.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use weir_limits::backend::{ANSWER_WAIT, FILE_BYTES, OPERATIONS};
use weir_limits::{Limits, lock};
use weir_proto::control::{
    Call, ReadFile, Reply, Terms as CallLimits, WriteFile, answer, command, request,
};

use crate::connection::{
    ControlConnection, error_for_answer, error_for_broken_connection, send_command,
};
use crate::directory::SandboxDir;
use crate::error::SandboxError;
use crate::reply;
use crate::sandbox::{BashResult, DirectoryListing, Ending, FileContent, PythonResult, Sandbox};
use crate::wire::{self, MAX_SMALL_FRAME_BYTES};

/// A Python reply holds standard output, standard error, the value and the traceback.
const TEXTS_IN_PYTHON_REPLY: u64 = 4;
/// A shell reply holds standard output and standard error.
const TEXTS_IN_BASH_REPLY: u64 = 2;
/// Selects the sandbox's own `backend.operation_timeout`.
const DEFAULT_TIMEOUT: Option<Duration> = None;

/// A client for one sandbox on this machine. Each call uses its own connection, which is then
/// pooled for later calls.
pub(crate) struct SandboxClient {
    dir: SandboxDir,
    limits: Limits,
    idle_connections: Mutex<Vec<ControlConnection>>,
}

/// The agent's reply to one call, before it has been validated.
struct RawReply {
    reply: Reply,
    /// The sandbox's limits, which the reply must respect.
    call_limits: CallLimits,
    /// Whether a suspension began while the call was in progress.
    suspended: bool,
}

impl SandboxClient {
    /// Creates a client whose pool starts with `connection`.
    pub(crate) fn new(dir: SandboxDir, limits: &Limits, connection: ControlConnection) -> Self {
        Self {
            dir,
            limits: limits.clone(),
            idle_connections: Mutex::new(vec![connection]),
        }
    }

    /// Sends one request to the agent and reads its reply.
    ///
    /// A `timeout` of `None` selects the sandbox's default. `max_payload_bytes` computes the size
    /// of the largest valid reply, not counting its envelope.
    async fn call(
        &self,
        request: request::Kind,
        timeout: Option<Duration>,
        max_payload_bytes: impl FnOnce(&CallLimits) -> u64,
    ) -> Result<RawReply, SandboxError> {
        let mut connection = match self.take_idle_connection() {
            Some(connection) => connection,
            None => ControlConnection::open_running(&self.dir, &self.limits).await?,
        };
        let call_limits = connection.call_limits();
        check_request_size(&request, &call_limits)?;
        let timeout_ms = effective_timeout_ms(timeout, &call_limits)?;

        // The supervisor enforces the operation's timeout, so this one fires only if the supervisor
        // itself is stuck.
        let exchange_timeout = Duration::from_millis(timeout_ms)
            + connection.max_call_overhead()
            + self.limits.time(ANSWER_WAIT);
        let stream = &mut connection.stream;
        let exchange = async {
            let suspended = match send_command(
                stream,
                command::Kind::Call(Call { timeout_ms }),
                Some(request),
            )
            .await
            {
                Ok(answer::Kind::Relayed(_)) => false,
                Ok(answer::Kind::RelayedAtSuspension(_)) => true,
                Ok(other) => return Err(error_for_answer(&self.dir, other)),
                Err(error) => return Err(error_for_broken_connection(&self.dir, error)),
            };
            match wire::receive(
                stream,
                max_payload_bytes(&call_limits) + MAX_SMALL_FRAME_BYTES,
            )
            .await
            {
                Ok(reply) => Ok(RawReply {
                    reply,
                    call_limits,
                    suspended,
                }),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    Err(SandboxError::Malformed)
                }
                // The request reached the agent, so the error must not be `Suspended`, which
                // promises that the call never ran.
                Err(_) => Err(self.dir.unreachable_unless_gone("it ended during the call")),
            }
        };
        let raw_reply = match tokio::time::timeout(exchange_timeout, exchange).await {
            Ok(outcome) => outcome?,
            Err(_) => return Err(self.dir.unreachable("its supervisor does not answer")),
        };

        // The pool needs no more connections than the number of calls that may run at once.
        let mut idle_connections = lock(&self.idle_connections);
        if idle_connections.len() < self.limits.size(OPERATIONS) {
            idle_connections.push(connection);
        }
        Ok(raw_reply)
    }

    /// Takes a connection from the pool, discarding any that the supervisor has closed.
    fn take_idle_connection(&self) -> Option<ControlConnection> {
        std::iter::from_fn(|| lock(&self.idle_connections).pop()).find(ControlConnection::is_open)
    }
}

/// Rejects code or file content that is larger than the sandbox accepts.
fn check_request_size(
    request: &request::Kind,
    call_limits: &CallLimits,
) -> Result<(), SandboxError> {
    let payload_bytes = match request {
        request::Kind::RunPython(code) | request::Kind::RunBash(code) => code.len(),
        request::Kind::WriteFile(write) => write.content.len(),
        _ => 0,
    };
    if payload_bytes as u64 > call_limits.file_bytes {
        return Err(SandboxError::Exceeded {
            limit: FILE_BYTES,
            figure: call_limits.file_bytes,
        });
    }
    Ok(())
}

/// Returns the timeout of a call, and rejects one that is longer than the sandbox allows.
fn effective_timeout_ms(
    requested: Option<Duration>,
    call_limits: &CallLimits,
) -> Result<u64, SandboxError> {
    let Some(requested) = requested else {
        return Ok(call_limits.timeout_ms);
    };
    // On the wire, zero would mean the default timeout.
    let asked_ms = requested.as_millis().max(1).try_into().unwrap_or(u64::MAX);
    if asked_ms > call_limits.timeout_ms {
        return Err(SandboxError::TimeoutTooLong {
            asked_ms,
            limit_ms: call_limits.timeout_ms,
        });
    }
    Ok(asked_ms)
}

#[async_trait]
impl Sandbox for SandboxClient {
    fn id(&self) -> &str {
        &self.dir.id
    }

    async fn run_python(
        &self,
        code: &str,
        timeout: Option<Duration>,
    ) -> Result<PythonResult, SandboxError> {
        let request = request::Kind::RunPython(code.into());
        let raw = self
            .call(request, timeout, |limits| {
                TEXTS_IN_PYTHON_REPLY * limits.output_bytes
            })
            .await?;
        let result = reply::parse_python(raw.reply, &raw.call_limits)?;
        if raw.suspended && result.ending == Ending::NotStarted {
            return Err(SandboxError::Suspended(self.dir.id.clone()));
        }
        Ok(PythonResult {
            suspended: raw.suspended,
            ..result
        })
    }

    async fn run_bash(
        &self,
        script: &str,
        timeout: Option<Duration>,
    ) -> Result<BashResult, SandboxError> {
        let request = request::Kind::RunBash(script.into());
        let raw = self
            .call(request, timeout, |limits| {
                TEXTS_IN_BASH_REPLY * limits.output_bytes
            })
            .await?;
        let result = reply::parse_bash(raw.reply, &raw.call_limits)?;
        Ok(BashResult {
            suspended: raw.suspended,
            ..result
        })
    }

    async fn read_file(
        &self,
        path: &str,
        offset: u64,
        max_bytes: u64,
    ) -> Result<FileContent, SandboxError> {
        // `most` is the protocol's name for the maximum number of bytes to return.
        let request = request::Kind::ReadFile(ReadFile {
            path: path.into(),
            offset,
            most: max_bytes,
        });
        let raw = self
            .call(request, DEFAULT_TIMEOUT, |limits| {
                limits.file_bytes.min(max_bytes)
            })
            .await?;
        reply::parse_content(raw.reply, raw.call_limits.file_bytes.min(max_bytes))
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        let write = WriteFile {
            path: path.into(),
            content: Bytes::copy_from_slice(content),
        };
        let raw = self
            .call(request::Kind::WriteFile(write), DEFAULT_TIMEOUT, |_| 0)
            .await?;
        reply::parse_done(raw.reply)
    }

    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError> {
        let request = request::Kind::ListFiles(path.into());
        let raw = self
            .call(request, DEFAULT_TIMEOUT, |limits| {
                limits.listing_entries * reply::MAX_ENTRY_BYTES
            })
            .await?;
        reply::parse_listing(raw.reply, &raw.call_limits)
    }
}

//! This module is the supervisor's end of the operator socket. Through it, `weir top` reads the
//! status, `weir answer` decides on requests that are waiting under `--ask`, and `weir proposals`
//! reviews the rules that a sandboxed agent has asked for.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use weir_advisor::{OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_backend::ControlListener;
use weir_limits::advisor::{OPERATOR_CALL_BYTES, OPERATOR_CONNECTIONS, OPERATOR_WAIT};
use weir_limits::{Budget, Deadline, Exceeded, Limits, Permit};
use weir_supervisor::Supervisor;

use crate::error::BoxError;
use crate::paths::{SUPERVISORS_DIR, state_dir_or};
use crate::report::Reporter;

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The longest command line, in characters, that a status response includes.
const MAX_COMMAND_CHARS: usize = 200;
const UNKNOWN_REQUEST: &str = "the supervisor is another version of weir, which lacks this call";

/// A supervisor's listening operator socket. Dropping it removes the socket and its directory.
pub(crate) struct OperatorSocket {
    id: Arc<str>,
    dir: PathBuf,
    listener: ControlListener,
}

impl OperatorSocket {
    /// Binds the socket of the supervisor `id`.
    ///
    /// A supervisor is still useful without a socket, on a read-only disk for example, so a failure
    /// is only a warning.
    pub(crate) fn open(state_dir: Option<&Path>, id: &str, reporter: &Reporter) -> Option<Self> {
        let dir = state_dir_or(state_dir).ok()?.join(SUPERVISORS_DIR).join(id);
        match bind_in(&dir) {
            Ok(listener) => Some(Self {
                id: id.into(),
                dir,
                listener,
            }),
            Err(error) => {
                reporter.note(format_args!(
                    "warning: `weir top`, `answer` and `proposals` will not find \
                     this supervisor: cannot listen in {}: {error}",
                    dir.display()
                ));
                None
            }
        }
    }

    /// Accepts connections for ever, and serves each on a task of its own.
    pub(crate) async fn serve(&self, supervisor: &Supervisor, limits: &Limits) -> ! {
        let connections = Budget::new(limits, OPERATOR_CONNECTIONS);
        loop {
            let stream = match self.listener.accept().await {
                Ok(stream) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept on the operator socket");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            let permit = connections.try_acquire(1);
            let id = Arc::clone(&self.id);
            let supervisor = supervisor.clone();
            let limits = limits.clone();
            tokio::spawn(async move {
                let handler = |request| handle_request(request, &id, &supervisor);
                if let Err(error) = serve_connection(stream, permit, handler, &limits).await {
                    tracing::debug!(%error, "a connection to the operator socket failed");
                }
            });
        }
    }
}

impl Drop for OperatorSocket {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

fn bind_in(dir: &Path) -> io::Result<ControlListener> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    ControlListener::bind(dir)
}

/// Reads one request and writes its response. A connection without a permit gets an error response,
/// and is not read.
async fn serve_connection<F: Future<Output = OperatorResponse>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    permit: Result<Permit, Exceeded>,
    handler: impl FnOnce(OperatorRequest) -> F,
    limits: &Limits,
) -> Result<(), BoxError> {
    let response = match &permit {
        Err(exceeded) => OperatorResponse::Failed(exceeded.to_string()),
        Ok(_) => {
            let mut bytes = Vec::new();
            let mut bounded = (&mut stream).take(limits.get(OPERATOR_CALL_BYTES) + 1);
            Deadline::total(limits, OPERATOR_WAIT)
                .run(bounded.read_to_end(&mut bytes))
                .await??;

            if let Err(exceeded) = limits.check(OPERATOR_CALL_BYTES, bytes.len()) {
                OperatorResponse::Failed(exceeded.to_string())
            } else if let Ok(request) = serde_json::from_slice(&bytes) {
                handler(request).await
            } else {
                OperatorResponse::Failed(UNKNOWN_REQUEST.into())
            }
        }
    };

    let bytes = serde_json::to_vec(&response)?;
    Deadline::total(limits, OPERATOR_WAIT)
        .run(stream.write_all(&bytes))
        .await??;
    Ok(())
}

async fn handle_request(
    request: OperatorRequest,
    supervisor_id: &str,
    supervisor: &Supervisor,
) -> OperatorResponse {
    let advisor = supervisor.advisor();
    let result = match request {
        OperatorRequest::Status => {
            let status = StatusSnapshot {
                id: supervisor_id.into(),
                command: command_summary(),
                ..advisor.status()
            };
            Ok(OperatorResponse::Status(Box::new(status)))
        }
        OperatorRequest::Metrics => Ok(OperatorResponse::Metrics(supervisor.metrics())),
        OperatorRequest::Answer { id, answer } => advisor
            .answer(&id, answer)
            .await
            .map(OperatorResponse::Done),
        OperatorRequest::Proposals => Ok(OperatorResponse::Proposals(advisor.proposals())),
        OperatorRequest::Show { id } => advisor
            .show(&id)
            .await
            .map(|proposal| OperatorResponse::Proposals(vec![proposal])),
        OperatorRequest::Approve { id } => advisor
            .approve(&id)
            .await
            .map(|_| OperatorResponse::Done(advisor.approval_message())),
        OperatorRequest::Reject { id, reason } => advisor
            .reject(&id, &reason)
            .map(|_| OperatorResponse::Done("the agent is told".into())),
    };
    result.unwrap_or_else(|error| OperatorResponse::Failed(error.to_string()))
}

/// Returns this process's subcommand and sandboxed command, such as `run claude`.
///
/// weir's own flags are left out, because `--env` may contain a secret.
fn command_summary() -> String {
    let args: Vec<_> = std::env::args_os()
        .skip(1)
        .map(|arg| arg.to_string_lossy().into_owned())
        .collect();
    let sandboxed_command = args.iter().skip_while(|arg| *arg != "--").skip(1);
    let words: Vec<_> = args
        .first()
        .into_iter()
        .chain(sandboxed_command)
        .map(String::as_str)
        .collect();
    words.join(" ").chars().take(MAX_COMMAND_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// What the client does once it has written its request.
    #[derive(PartialEq)]
    enum AfterRequest {
        ShutDown,
        Stall,
    }

    #[tokio::test(start_paused = true)]
    async fn the_operator_socket_is_bounded() {
        let limits = Limits::default();
        let connections = Budget::new(&limits, OPERATOR_CONNECTIONS);
        let max_bytes = limits.size(OPERATOR_CALL_BYTES);
        // Sends a request that is padded with spaces to `length` bytes, and returns the response.
        let call = async |length: usize, after_request: AfterRequest| {
            let (mut client, server) = tokio::io::duplex(2 * max_bytes);
            client
                .write_all(format!("{:length$}", r#""proposals""#).as_bytes())
                .await
                .unwrap();
            if after_request == AfterRequest::ShutDown {
                client.shutdown().await.unwrap();
            }
            let handler = async |_| OperatorResponse::Proposals(Vec::new());
            let _ = serve_connection(server, connections.try_acquire(1), handler, &limits).await;
            let mut response = String::new();
            client.read_to_string(&mut response).await.unwrap();
            response
        };

        let _all_but_one_connection = connections.try_acquire(7).unwrap();
        assert_eq!(
            call(max_bytes, AfterRequest::ShutDown).await,
            r#"{"proposals":[]}"#
        );
        assert!(
            call(max_bytes + 1, AfterRequest::ShutDown)
                .await
                .contains("advisor.operator_call_bytes")
        );

        let start = Instant::now();
        assert_eq!(call(max_bytes, AfterRequest::Stall).await, "");
        assert_eq!(
            start.elapsed().as_secs(),
            limits.time(OPERATOR_WAIT).as_secs()
        );

        let _last_connection = connections.try_acquire(1).unwrap();
        assert!(
            call(max_bytes, AfterRequest::ShutDown)
                .await
                .contains("advisor.operator_connections")
        );
    }
}

//! The operator's socket, `STATE/supervisors/ID/control`. A connection carries one call and its outcome, as JSON.
//!
//! It is served by every supervisor, and only to its owner: the state directory is hidden from a sandbox, and the
//! listener refuses a peer from any other user namespace.

pub(crate) mod client;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use weir_advisor::{OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_backend::ControlListener;
use weir_limits::advisor::{OPERATOR_CALL_BYTES, OPERATOR_CONNECTIONS, OPERATOR_WAIT};
use weir_limits::{Budget, Deadline, Exceeded, Limits, Permit};
use weir_supervisor::Supervisor;

use crate::note;
use crate::places::state_dir;

const FOLDER: &str = "supervisors";
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const COMMAND_CHARACTERS: usize = 200;

/// A supervisor's socket, which goes when this does.
pub(crate) struct Desk {
    id: Arc<str>,
    folder: PathBuf,
    listener: ControlListener,
}

impl Desk {
    /// A supervisor is of use without one, as on a read-only disk, so a failure is only reported.
    pub(crate) fn open(state: Option<PathBuf>, id: &str) -> Option<Self> {
        let folder = state.or_else(|| state_dir().ok())?.join(FOLDER).join(id);
        match DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
            .and_then(|()| ControlListener::bind(&folder))
        {
            Ok(listener) => return Some(Self { id: id.into(), folder, listener }),
            Err(error) => note(format_args!(
                "warning: `weir top`, `answer` and `proposals` will not find this supervisor: cannot listen in {}: {error}",
                folder.display()
            )),
        }
        None
    }

    pub(super) async fn serve(&self, supervisor: &Supervisor, limits: &Limits) -> ! {
        let places = Budget::new(limits, OPERATOR_CONNECTIONS);
        loop {
            let Ok(stream) = self.listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let (place, id, supervisor, limits) =
                (places.try_acquire(1), self.id.clone(), supervisor.clone(), limits.clone());
            tokio::spawn(async move { exchange(stream, place, |call| answer(call, &id, &supervisor), &limits).await });
        }
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

async fn exchange<F: Future<Output = OperatorResponse>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    place: Result<Permit, Exceeded>,
    answer: impl FnOnce(OperatorRequest) -> F,
    limits: &Limits,
) -> Option<()> {
    let mut call = Vec::new();
    if place.is_ok() {
        let mut bounded = (&mut stream).take(limits.get(OPERATOR_CALL_BYTES) + 1);
        Deadline::total(limits, OPERATOR_WAIT).run(bounded.read_to_end(&mut call)).await.ok()?.ok()?;
    }
    let admitted = place.as_ref().map_err(|full| *full).and_then(|_| limits.check(OPERATOR_CALL_BYTES, call.len()));
    let outcome = match admitted.map(|()| serde_json::from_slice(&call)) {
        Ok(Ok(call)) => answer(call).await,
        Ok(Err(_)) => {
            OperatorResponse::Failed("the supervisor is another version of weir, which lacks this call".into())
        }
        Err(exceeded) => OperatorResponse::Failed(exceeded.to_string()),
    };
    let bytes = serde_json::to_vec(&outcome).ok()?;
    Deadline::total(limits, OPERATOR_WAIT).run(stream.write_all(&bytes)).await.ok()?.ok()
}

async fn answer(call: OperatorRequest, id: &str, supervisor: &Supervisor) -> OperatorResponse {
    let advisor = supervisor.advisor();
    let outcome = match call {
        OperatorRequest::Status => Ok(OperatorResponse::Status(
            StatusSnapshot { id: id.into(), command: command(), ..advisor.status() }.into(),
        )),
        OperatorRequest::Metrics => Ok(OperatorResponse::Metrics(supervisor.metrics())),
        OperatorRequest::Answer { id, answer } => advisor.answer(&id, answer).await.map(OperatorResponse::Done),
        OperatorRequest::Proposals => Ok(OperatorResponse::Proposals(advisor.proposals())),
        OperatorRequest::Show { id } => {
            advisor.show(&id).await.map(|proposal| OperatorResponse::Proposals(vec![proposal]))
        }
        OperatorRequest::Approve { id } => {
            advisor.approve(&id).await.map(|_| OperatorResponse::Done(advisor.approval_message()))
        }
        OperatorRequest::Reject { id, reason } => {
            advisor.reject(&id, &reason).map(|_| OperatorResponse::Done("the agent is told".into()))
        }
    };
    outcome.unwrap_or_else(OperatorResponse::Failed)
}

/// Such as `run claude`. weir's own flags are left out, since `--env` may hold a secret.
fn command() -> String {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let program = words.iter().skip_while(|word| *word != "--").skip(1);
    let shown: Vec<_> = words.first().into_iter().chain(program).map(String::as_str).collect();
    shown.join(" ").chars().take(COMMAND_CHARACTERS).collect()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_operator_socket_is_bounded() {
        let limits = Limits::default();
        let places = Budget::new(&limits, OPERATOR_CONNECTIONS);
        let ask = async |length: usize, ends: bool| {
            let (mut client, server) = tokio::io::duplex(8192);
            client.write_all(format!("{:length$}", r#""proposals""#).as_bytes()).await.unwrap();
            if ends {
                client.shutdown().await.unwrap();
            }
            exchange(server, places.try_acquire(1), async |_| OperatorResponse::Proposals(Vec::new()), &limits).await;
            let mut outcome = String::new();
            client.read_to_string(&mut outcome).await.unwrap();
            outcome
        };
        let _others = places.try_acquire(7).unwrap();
        assert_eq!(ask(4096, true).await, r#"{"proposals":[]}"#);
        assert!(ask(4097, true).await.contains("advisor.operator_call_bytes"));
        let began = Instant::now();
        assert_eq!((ask(0, false).await.as_str(), began.elapsed().as_secs()), ("", 10));
        let _last = places.try_acquire(1).unwrap();
        assert!(ask(0, true).await.contains("advisor.operator_connections"));
    }
}

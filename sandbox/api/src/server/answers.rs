//! Builds and sends a supervisor's answers, which are its responses to the commands on its control
//! socket.

use std::fmt::Display;

use tokio::io::BufReader;
use tokio::net::UnixStream;
use weir_limits::Exceeded;
use weir_proto::control::{self, Answer, answer};

use crate::wire;

/// The server's end of one control connection.
pub(super) type ClientStream = BufReader<UnixStream>;

/// The result of a step in serving a command. The error is the answer that rejects the command.
pub(super) type CommandResult<T> = Result<T, answer::Kind>;

/// Sends an answer. A failure is ignored, because the next read finds that the client has gone.
pub(super) async fn send_answer(client: &mut ClientStream, answer: answer::Kind) {
    let _ = wire::send(client, &Answer { kind: Some(answer) }).await;
}

/// Returns the answer for a command that exceeded a limit.
pub(super) fn exceeded(exceeded: Exceeded) -> answer::Kind {
    answer::Kind::Exceeded(control::Exceeded {
        limit: exceeded.limit().id().into(),
        figure: exceeded.value(),
    })
}

/// Returns the answer for a command that failed. `cause` must not contain text from the sandbox.
pub(super) fn failed(cause: impl Display) -> answer::Kind {
    answer::Kind::Failed(cause.to_string())
}

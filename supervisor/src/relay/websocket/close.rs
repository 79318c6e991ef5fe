//! This module chooses the close code for an error, and closes the two sides of a WebSocket
//! session.

use weir_credentials::CredentialError;
use weir_l7::websocket::{CloseCode, FrameError};
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, TEXT_BYTES};
use weir_middleware::{ChainErrorKind, EndReason};
use weir_net::BufferedStream;

use crate::error::{ErrorKind, StreamError};
use crate::relay::direction::Direction;

/// This is the only protocol error that is detected in the server's frames. It is detected at a
/// frame boundary, so both peers can be sent a close frame.
pub(super) const RESERVED_OPCODE: ErrorKind =
    ErrorKind::Upstream(StreamError::Frame(FrameError::Opcode));

/// Says how the connection to one peer is ended.
#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    /// The connection is reset, because a frame may be half written.
    Reset,
    /// The connection is closed without a close frame from weir.
    Close,
    /// A close frame with this code is sent, and then the connection is closed.
    SendCloseFrame(CloseCode),
}

/// Ends the connections to both peers concurrently.
pub(super) async fn shut_down(
    client: BufferedStream,
    for_client: Shutdown,
    server: BufferedStream,
    for_server: Shutdown,
) {
    let close_client = for_client.apply(client, Direction::UpstreamToClient);
    let close_server = for_server.apply(server, Direction::ClientToUpstream);
    tokio::join!(Box::pin(close_client), Box::pin(close_server));
}

impl Shutdown {
    /// Ends the connection to the peer that `direction` writes to. A frame to the server has to be
    /// masked.
    async fn apply(self, mut stream: BufferedStream, direction: Direction) {
        let to_server = matches!(direction, Direction::ClientToUpstream);
        match self {
            Self::Reset => return stream.abort(),
            Self::Close => {}
            Self::SendCloseFrame(code) => code.encode(to_server, stream.writer.staged()),
        }
        // Unread input would cause a reset, which could overtake the close frame.
        let linger = true;
        stream.close(linger).await;
    }
}

/// Returns the close code that the peers are sent for an error, or `None` if no close frame can be
/// sent.
pub(super) fn close_code(error: ErrorKind) -> Option<CloseCode> {
    let limit = error.exceeded().map(|exceeded| exceeded.limit());
    let code = match error {
        ErrorKind::Overloaded(_) | ErrorKind::Middleware(ChainErrorKind::Overloaded(_)) => {
            CloseCode::TryAgainLater
        }
        ErrorKind::Credentials(CredentialError::Limit(_)) => CloseCode::MessageTooBig,
        ErrorKind::Revoked(_) => CloseCode::ServiceRestart,
        ErrorKind::Policy(_) | ErrorKind::Middleware(_) | ErrorKind::Credentials(_) => {
            CloseCode::PolicyViolation
        }
        _ if limit == Some(TEXT_BYTES) => CloseCode::MessageTooBig,
        _ if limit == Some(ASSEMBLY_IDLE) || limit == Some(ASSEMBLY_TOTAL) => CloseCode::Protocol,
        ErrorKind::Client(StreamError::Frame(FrameError::Truncated)) => return None,
        ErrorKind::Client(StreamError::Frame(FrameError::Utf8)) => CloseCode::InvalidText,
        ErrorKind::Client(StreamError::Frame(_)) | RESERVED_OPCODE => CloseCode::Protocol,
        _ => return None,
    };
    Some(code)
}

/// Returns the reason that middleware is given for the end of a session.
pub(super) fn end_reason(error: Option<ErrorKind>, saw_close_frame: bool) -> EndReason {
    match error {
        Some(ErrorKind::Middleware(error)) => error.into(),
        Some(ErrorKind::Revoked(_)) => EndReason::PolicyReload,
        Some(ErrorKind::Policy(_) | ErrorKind::Credentials(_)) => EndReason::PolicyDenial,
        Some(ErrorKind::Overloaded(_)) => EndReason::MiddlewareFailure,
        Some(error) if close_code(error).is_some() => EndReason::ProtocolError,
        _ if saw_close_frame => EndReason::NormalClose,
        _ => EndReason::PeerDisconnect,
    }
}

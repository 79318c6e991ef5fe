//! This module runs the two directions of an inspected WebSocket session, and decides how the
//! session ends.
//!
//! A close frame may be sent only at a frame boundary. A peer whose stream is in the middle of a
//! frame is reset.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weir_l7::websocket::{ClientDecoder, CloseCode, FrameTracker};
use weir_limits::egress::CLOSE;
use weir_limits::{Deadline, lock};
use weir_middleware::MiddlewareSession;
use weir_net::{BufferedStream, TransportError};

use super::client_to_server::ClientToServer;
use super::close::{RESERVED_OPCODE, Shutdown, close_code, end_reason, shut_down};
use super::context::RelayContext;
use super::server_to_client::relay_server_frames;
use super::session_policy::SessionPolicy;
use crate::error::{ErrorKind, ProxyError, StreamError};
use crate::routing::route::RouteSnapshot;

/// The position of each direction within its stream of frames.
struct FrameState {
    from_client: ClientDecoder,
    from_server: FrameTracker,
}

/// Describes a session that ended because a peer failed or weir stopped it.
struct Failure {
    error: ErrorKind,
    /// Whether everything that was written to the client ends at a frame boundary.
    client_at_frame_boundary: bool,
}

/// Says which direction stopped first, and with what result.
enum FirstToStop {
    /// A reload and a middleware stage that fails to start also count as this direction.
    ClientToServer(Result<(), ProxyError>),
    ServerToClient(Result<(), ErrorKind>),
}

/// Relays a session until it ends, and then closes both connections.
pub(super) async fn relay(
    context: &RelayContext<'_>,
    mut client: BufferedStream,
    mut server: BufferedStream,
    policy: &SessionPolicy,
    stages: Option<MiddlewareSession>,
) {
    let mut frames = FrameState {
        from_client: ClientDecoder::new(context.inspection.deflate),
        from_server: FrameTracker::default(),
    };
    let Err(failure) = run(
        context,
        &mut client,
        &mut server,
        &mut frames,
        policy,
        stages,
    )
    .await
    else {
        return shut_down(client, Shutdown::Close, server, Shutdown::Close).await;
    };

    let code = close_code(failure.error);
    let server_at_frame_boundary = match failure.error {
        // These two can interrupt the client's direction at any point.
        ErrorKind::Revoked(_) | RESERVED_OPCODE => {
            server.writer.is_write_complete()
                && frames.from_client.is_between_frames()
                && !context.is_mid_message.load(Relaxed)
        }
        ErrorKind::Upstream(_) => false,
        _ => code.is_some(),
    };
    let shutdown = |at_frame_boundary: bool, already_has_close_frame: bool| match code {
        _ if !at_frame_boundary => Shutdown::Reset,
        Some(code) if !already_has_close_frame => Shutdown::SendCloseFrame(code),
        _ => Shutdown::Close,
    };
    let for_client = shutdown(
        failure.client_at_frame_boundary,
        frames.from_server.is_closed(),
    );
    let for_server = shutdown(server_at_frame_boundary, frames.from_client.is_closed());
    shut_down(client, for_client, server, for_server).await;
}

/// Runs both directions. Returns `Ok` if the peers ended the session themselves, with or without
/// close frames.
async fn run(
    context: &RelayContext<'_>,
    client: &mut BufferedStream,
    server: &mut BufferedStream,
    frames: &mut FrameState,
    policy: &SessionPolicy,
    mut stages: Option<MiddlewareSession>,
) -> Result<(), Failure> {
    let FrameState {
        from_client,
        from_server,
    } = frames;
    let server_sent_close = AtomicBool::new(false);
    let mut server_to_client = pin!(async {
        let result =
            relay_server_frames(context, &mut server.reader, &mut client.writer, from_server).await;
        server_sent_close.store(from_server.is_closed(), Relaxed);
        result
    });

    let started = match &mut stages {
        Some(stages) => stages.start(&context.inspection.subprotocol, context.session.limits()),
        None => Ok(()),
    };
    let first = match started {
        Ok(()) => {
            let client_to_server = ClientToServer::new(
                context,
                &mut client.reader,
                &mut server.writer,
                from_client,
                stages.as_mut(),
            );
            first_to_stop(context, policy, client_to_server, &mut server_to_client).await
        }
        Err(error) => FirstToStop::ClientToServer(Err(error.into())),
    };

    if let Some(stages) = &mut stages {
        let error = match &first {
            FirstToStop::ClientToServer(result) => result.as_ref().err().map(|error| error.kind),
            FirstToStop::ServerToClient(result) => result.err(),
        };
        stages.end(end_reason(
            error,
            from_client.is_closed() || server_sent_close.load(Relaxed),
        ));
    }

    let server_result = match first {
        FirstToStop::ServerToClient(result) => result,
        // A client that has only half-closed must still get the server's close frame.
        FirstToStop::ClientToServer(Ok(())) => server_to_client.await,
        FirstToStop::ClientToServer(Err(error)) => {
            return Err(stop_session(context, error, server_to_client).await);
        }
    };
    server_result.map_err(|error| {
        record_error(context, &context.route.error(error));
        Failure {
            error,
            client_at_frame_boundary: error == RESERVED_OPCODE,
        }
    })
}

/// Runs both directions until one stops or a reload revokes the session. Other reloads replace the
/// message rules.
async fn first_to_stop(
    context: &RelayContext<'_>,
    policy: &SessionPolicy,
    client_to_server: ClientToServer<'_>,
    server_to_client: impl Future<Output = Result<(), ErrorKind>>,
) -> FirstToStop {
    let recheck = |reloaded: &RouteSnapshot| {
        *lock(&context.inspection.rules) = policy.recheck(reloaded)?.map(Arc::new);
        Ok(())
    };
    let either_direction = async {
        tokio::select! {
            result = client_to_server.run() => FirstToStop::ClientToServer(result),
            result = server_to_client => FirstToStop::ServerToClient(result),
        }
    };
    tokio::select! {
        biased;
        error = context.session.revoked(context.route, recheck) => {
            FirstToStop::ClientToServer(Err(error.into_revoked()))
        }
        first = either_direction => first,
    }
}

/// Records an error that stopped the client's direction, and tries to bring the server's direction
/// to a frame boundary.
async fn stop_session(
    context: &RelayContext<'_>,
    mut error: ProxyError,
    server_to_client: impl Future<Output = Result<(), ErrorKind>>,
) -> Failure {
    error
        .rule
        .get_or_insert_with(|| context.route.grant.source().clone());
    record_error(context, &error);

    let keep_relaying = match error.kind {
        // A server that has gone has often sent a close frame that says why, and the client should
        // get it.
        ErrorKind::Upstream(StreamError::Transport(TransportError::Io(_))) => true,
        kind if close_code(kind).is_some() => context.closing.set(()).is_ok(),
        _ => false,
    };
    let deadline = Deadline::total(context.session.limits(), CLOSE);
    let client_at_frame_boundary = keep_relaying
        && deadline
            .run(server_to_client)
            .await
            .is_ok_and(|relayed| relayed.is_ok());
    Failure {
        error: error.kind,
        client_at_frame_boundary,
    }
}

/// Records a policy violation as the denial of a message, and any other error as a reset of the
/// connection.
fn record_error(context: &RelayContext<'_>, error: &ProxyError) {
    match close_code(error.kind) {
        Some(CloseCode::PolicyViolation) => {
            context
                .session
                .reporter()
                .record_error(&context.message_audit_context(), error);
        }
        _ => context.session.record_reset(context.route, error),
    }
}

//! The parsed WebSocket relay: the upgrade, the two directions, and how a session ends.
//!
//! `upward` reads the client's frames, and holds and judges its text. The server's frames stream back, unread
//! unless a secret is bound to it.

#[path = "websocket/session_policy.rs"]
mod terms;
#[path = "websocket/passthrough.rs"]
mod untouched;
#[path = "websocket/client_to_server.rs"]
mod upward;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tokio::sync::SetOnce;
use weir_credentials::{CredentialError, FrameRedactor};
use weir_l7::http::{Fields, Framing, Method, Request, Response};
use weir_l7::websocket::{ClientDecoder, CloseCode, FrameError, FrameTracker, UpgradeOffer};
use weir_limits::egress::{CLOSE, STALL, TUNNEL_IDLE};
use weir_limits::websocket::{ASSEMBLY_IDLE, ASSEMBLY_TOTAL, TEXT_BYTES};
use weir_limits::{Deadline, IdleTimer};
use weir_middleware::{ChainErrorKind, EndReason, MiddlewareSession as Stages};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, TransportError};
use weir_policy::{MessageRules, WEBSOCKET_TEXT};

pub(crate) use self::terms::Terms;
use self::upward::Upward;
use crate::attempt::AuditContext;
use crate::lending::Messages;
use crate::refusal::{ErrorKind, ProxyError, StreamError};
use crate::route::Route;
use crate::{ClientSession, lock};

/// What the messages that follow an upgrade are subject to.
pub(crate) struct Upgrade {
    /// A reload replaces them.
    rules: Mutex<Option<Arc<MessageRules>>>,
    /// The middleware that sees its text, until the relay takes it over.
    stages: Option<Stages>,
    secrets: Option<Messages>,
    /// The subprotocol that the origin selected.
    subprotocol: Vec<u8>,
    offer: UpgradeOffer,
    deflate: bool,
    /// A message as the audit log shows it: the upgrade's target under the method `WEBSOCKET_TEXT`.
    shown_as: Request,
    tls: bool,
}

/// What both directions of a session share.
struct Socket<'a> {
    session: &'a ClientSession,
    route: &'a Arc<Route>,
    terms: &'a Terms,
    upgrade: &'a Upgrade,
    silence: IdleTimer<'a>,
    /// Set when the server's frames are to stop at the next boundary.
    closing: SetOnce<()>,
    /// Set while the origin has been sent only part of a text message.
    is_mid_message: AtomicBool,
}

/// The one fault that is found in the server's frames. It is found between two, so both peers can be told.
const RESERVED_OPCODE: ErrorKind = ErrorKind::Upstream(StreamError::Frame(FrameError::Opcode));

/// How a session ended.
enum End {
    /// A peer hung up, after a close frame or without one.
    HungUp,
    /// A peer failed, or weir stopped it.
    Stopped(ProxyError),
}

impl Upgrade {
    /// Decides whether an allowed request's messages will be parsed, and if so readies it for the origin.
    pub(crate) fn prepare(
        route: &Route,
        request: &mut Request,
        tls: bool,
        stages: Option<Stages>,
        secrets: Option<Messages>,
    ) -> Result<Option<Box<Self>>, ErrorKind> {
        let rules = request.websocket.then(|| route.grant.message_rules(&request.target)).flatten();
        if rules.is_none() && stages.is_none() && secrets.is_none() {
            return Ok(None);
        }
        let offer = UpgradeOffer::from_request(&mut request.fields).map_err(|error| ErrorKind::Client(error.into()))?;
        let method = Method::parse(WEBSOCKET_TEXT).map_err(|error| ErrorKind::Client(error.into()))?;
        let shown_as = Request::new(method, request.target.clone(), Fields::default(), Framing::None);
        Ok(Some(Box::new(Self {
            rules: rules.map(Arc::new).into(),
            stages,
            secrets,
            subprotocol: Vec::new(),
            offer,
            deflate: false,
            shown_as,
            tls,
        })))
    }

    /// Checks the origin's 101, before the client sees it.
    pub(crate) fn accept(&mut self, request: &Request, response: &mut Response) -> Result<(), ErrorKind> {
        let agreed = self.offer.check_response(&request.fields, &mut response.fields);
        self.deflate = agreed.map_err(|error| ErrorKind::Upstream(error.into()))?;
        let scrubbed = self.secrets.as_ref().and_then(|secrets| secrets.scrubbed(&response.fields));
        let fields = scrubbed.as_ref().unwrap_or(&response.fields);
        self.subprotocol = fields.list("Sec-WebSocket-Protocol").next().unwrap_or_default().into();
        Ok(())
    }
}

/// Carries a session to its end. Without an `upgrade` nothing needs to see its messages, and bytes go untouched.
pub(crate) async fn relay(
    session: &ClientSession,
    mut client: BufferedStream,
    mut upstream: BufferedStream,
    (route, terms): (&Arc<Route>, &Terms),
    upgrade: Option<Box<Upgrade>>,
) {
    let Some(mut upgrade) = upgrade else { return untouched::relay(session, client, upstream, route, terms).await };
    let stages = upgrade.stages.take();
    let silence = IdleTimer::new(&session.shared.limits);
    let (closing, is_mid_message) = (SetOnce::new(), AtomicBool::new(false));
    let socket = Socket { session, route, terms, upgrade: &upgrade, silence, closing, is_mid_message };
    let (mut decoder, mut boundaries) = (ClientDecoder::new(upgrade.deflate), FrameTracker::default());
    let (end, client_in_step) = socket.run((&mut client, &mut upstream), &mut decoder, &mut boundaries, stages).await;

    let (code, upstream_in_step) = match &end {
        End::HungUp => (None, true),
        End::Stopped(refusal) => {
            let code = close_code(refusal.cause);
            let in_step = match refusal.cause {
                // These may have come at any point of a client's frame.
                ErrorKind::Revoked(_) | RESERVED_OPCODE => {
                    upstream.writer.is_write_complete()
                        && decoder.is_between_frames()
                        && !socket.is_mid_message.load(Relaxed)
                }
                ErrorKind::Upstream(_) => false,
                _ => code.is_some(),
            };
            (code, in_step)
        }
    };
    let for_client = code.filter(|_| !boundaries.is_closed());
    let for_upstream = code.filter(|_| !decoder.is_closed());
    tokio::join!(
        Box::pin(close(client, client_in_step, for_client, false)),
        Box::pin(close(upstream, upstream_in_step, for_upstream, true)),
    );
}

impl Socket<'_> {
    /// Also gives whether the client's stream stands between two frames, with no write left half done.
    async fn run(
        &self,
        (client, upstream): (&mut BufferedStream, &mut BufferedStream),
        decoder: &mut ClientDecoder,
        boundaries: &mut FrameTracker,
        mut stages: Option<Stages>,
    ) -> (End, bool) {
        let server_closed = AtomicBool::new(false);
        let mut downward = std::pin::pin!(async {
            let received = self.downward(&mut upstream.reader, &mut client.writer, boundaries).await;
            server_closed.store(boundaries.is_closed(), Relaxed);
            received
        });
        let (subprotocol, limits) = (&self.upgrade.subprotocol, &self.session.shared.limits);
        let still = |now: &Route| {
            *lock(&self.upgrade.rules) = self.terms.renew(&self.session.shared, now)?.map(Arc::new);
            Ok(())
        };
        let first = match stages.as_mut().map(|stages| stages.start(subprotocol, limits)) {
            Some(Err(stop)) => Ok(Err(stop.into())),
            _ => {
                let upward = Upward::new(self, (&mut client.reader, &mut upstream.writer), decoder, stages.as_mut());
                let either = async {
                    tokio::select! {
                        sent = upward.run() => Ok(sent),
                        received = &mut downward => Err(received),
                    }
                };
                tokio::select! {
                    biased;
                    refusal = self.session.revoked(self.route, still) => Ok(Err(refusal.after_reload())),
                    first = either => first,
                }
            }
        };
        if let Some(stages) = &mut stages {
            let cause = first.as_ref().map_or_else(|received| received.err(), |sent| Some(sent.as_ref().err()?.cause));
            stages.end(end_reason(cause, decoder.is_closed() || server_closed.load(Relaxed)));
        }
        let sent = match first {
            Ok(sent) => sent,
            Err(received) => return self.ended_by(received),
        };
        // A client that has only closed its side is still owed the server's close frame.
        let Err(mut refusal) = sent else { return self.ended_by(downward.await) };

        refusal.source.get_or_insert_with(|| self.route.grant.source().clone());
        self.record(&refusal);
        let in_step = match refusal.cause {
            // An origin that has gone has often said why, and the client should hear it.
            ErrorKind::Upstream(StreamError::Wire(TransportError::AsyncTransport(_))) => {
                self.within_close(downward).await
            }
            cause if close_code(cause).is_some() => self.closing.set(()).is_ok() && self.within_close(downward).await,
            _ => false,
        };
        (End::Stopped(refusal), in_step)
    }

    async fn within_close(&self, downward: impl Future<Output = Result<(), ErrorKind>>) -> bool {
        Deadline::total(&self.session.shared.limits, CLOSE).run(downward).await == Ok(Ok(()))
    }

    fn ended_by(&self, received: Result<(), ErrorKind>) -> (End, bool) {
        let Err(cause) = received else { return (End::HungUp, true) };
        let refusal = self.route.refuse(cause);
        self.record(&refusal);
        (End::Stopped(refusal), cause == RESERVED_OPCODE)
    }

    /// Relays the server's frames until it hangs up, or until one ends after `closing` was set.
    async fn downward(
        &self,
        from: &mut BufferedReader,
        to: &mut BufferedWriter,
        boundaries: &mut FrameTracker,
    ) -> Result<(), ErrorKind> {
        let (origin, client) = (ErrorKind::Upstream, |error: TransportError| ErrorKind::Client(error.into()));
        let (secrets, mut scrub) = (self.upgrade.secrets.as_ref().filter(|it| it.scrubs()), FrameRedactor::default());
        loop {
            let closing = self.closing.initialized();
            let length =
                if closing { Ok(boundaries.finish_frame(from.bytes())) } else { boundaries.advance(from.bytes()) };
            let length = length.map_err(|error| origin(error.into()))?;
            let (frames, buffers) = (&from.bytes()[..length], &self.session.shared.buffers);
            match secrets {
                Some(secrets) => secrets.relay((&mut scrub, frames), to, buffers).await.map_err(client)?,
                None => to.write(frames, &[]).await.map_err(client)?,
            }
            from.consume(length);
            to.flush().await.map_err(client)?;
            let between_frames = boundaries.is_between_frames();
            if length > 0 && !from.bytes().is_empty() {
                continue;
            }
            let more = tokio::select! {
                biased;
                _ = self.closing.wait(), if between_frames => return Ok(()),
                more = self.more(from, between_frames) => more.map_err(origin)?,
            };
            if !more {
                return if between_frames { Ok(()) } else { Err(origin(FrameError::Truncated.into())) };
            }
        }
    }

    /// Reads while nothing is held. A session may be quiet for as long as a tunnel, and a frame as long as a body.
    async fn more(&self, from: &mut BufferedReader, between_frames: bool) -> Result<bool, StreamError> {
        let more = self.silence.run(if between_frames { TUNNEL_IDLE } else { STALL }, from.fill()).await??;
        self.silence.reset();
        Ok(more)
    }

    fn message(&self) -> AuditContext<'_> {
        let Upgrade { shown_as, tls, .. } = self.upgrade;
        AuditContext {
            request: Some(shown_as),
            tls: *tls,
            inspected_by: Some("l7-websocket"),
            ..self.session.attempt(Some(&self.route.to))
        }
    }

    fn record(&self, refusal: &ProxyError) {
        let shared = &self.session.shared;
        match close_code(refusal.cause) {
            Some(CloseCode::PolicyViolation) => shared.refused(&self.message(), refusal),
            _ => shared.cut(&self.session.attempt(Some(&self.route.to)), refusal),
        }
    }
}

/// What the peers are told. With no code they are cut off, since a frame may be half written.
fn close_code(cause: ErrorKind) -> Option<CloseCode> {
    let limit = cause.exceeded().map(|exceeded| exceeded.limit());
    Some(match cause {
        ErrorKind::Overloaded(_) | ErrorKind::Middleware(ChainErrorKind::Overloaded(_)) => CloseCode::TryAgainLater,
        ErrorKind::Credentials(CredentialError::Limit(_)) => CloseCode::MessageTooBig,
        ErrorKind::Revoked(_) => CloseCode::ServiceRestart,
        ErrorKind::Policy(_) | ErrorKind::Middleware(_) | ErrorKind::Credentials(_) => CloseCode::PolicyViolation,
        _ if limit == Some(TEXT_BYTES) => CloseCode::MessageTooBig,
        _ if limit == Some(ASSEMBLY_IDLE) || limit == Some(ASSEMBLY_TOTAL) => CloseCode::Protocol,
        ErrorKind::Client(StreamError::Frame(FrameError::Truncated)) => return None,
        ErrorKind::Client(StreamError::Frame(FrameError::Utf8)) => CloseCode::InvalidText,
        ErrorKind::Client(StreamError::Frame(_)) | RESERVED_OPCODE => CloseCode::Protocol,
        _ => return None,
    })
}

/// What middleware is told. `closed` is whether either peer has sent a close frame.
fn end_reason(cause: Option<ErrorKind>, closed: bool) -> EndReason {
    match cause {
        Some(ErrorKind::Middleware(halt)) => halt.into(),
        Some(ErrorKind::Revoked(_)) => EndReason::PolicyReload,
        Some(ErrorKind::Policy(_) | ErrorKind::Credentials(_)) => EndReason::PolicyDenial,
        Some(ErrorKind::Overloaded(_)) => EndReason::MiddlewareFailure,
        Some(cause) if close_code(cause).is_some() => EndReason::ProtocolError,
        _ if closed => EndReason::NormalClose,
        _ => EndReason::PeerDisconnect,
    }
}

async fn close(mut wire: BufferedStream, in_step: bool, code: Option<CloseCode>, is_server: bool) {
    if !in_step {
        return wire.abort();
    }
    if let Some(code) = code {
        code.encode(is_server, wire.writer.staged());
    }
    wire.close(true).await;
}

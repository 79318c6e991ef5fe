//! Why traffic stopped. These types are closed: nothing that a peer wrote can get into one, and so into a log.

#[path = "class.rs"]
mod credentials;

use std::sync::Arc;

use weir_audit::Outcome;
use weir_credentials::CredentialError;
use weir_l7::http::HttpError;
use weir_l7::websocket::{FrameError, HandshakeError};
use weir_l7::{ContentError, TargetError, UrlError};
use weir_limits::credentials::{BODY_BYTES, INFERENCE_REQUEST_BYTES, SIGNED_BYTES};
use weir_limits::http::{CONNECT_HEAD_BYTES, HEAD_FIELDS, REQUEST_HEAD_BYTES};
use weir_limits::http2::HEADER_LIST;
use weir_limits::policy::{GRAPHQL_BODY_BYTES, JSON_RPC_BODY_BYTES, MCP_BODY_BYTES, PATH_BYTES};
use weir_limits::{Exceeded, LimitKind};
use weir_middleware::{ChainError, ChainErrorKind};
use weir_net::{DestinationError, DialError, TlsError, TransportError};
use weir_policy::{DenyReason, RuleSource};

pub(crate) use self::credentials::Unserved;

/// The audit log's name for what middleware decides.
pub(crate) const MIDDLEWARE: &str = "middleware";

/// A cause, and the part of the policy that the traffic fell under.
#[derive(Clone, Debug)]
pub(crate) struct ProxyError {
    pub(crate) cause: ErrorKind,
    pub(crate) source: Option<RuleSource>,
    /// For a refusal by middleware, its stage and `reason_code`.
    pub(crate) stop: Option<Arc<ChainError>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ErrorKind {
    #[error("{0}")]
    Policy(DenyReason),
    #[error(transparent)]
    Middleware(ChainErrorKind),
    #[error("middleware changed it, and then {0}")]
    Rewritten(DenyReason),
    #[error(transparent)]
    Credentials(#[from] CredentialError),
    #[error(transparent)]
    Model(Unserved),
    #[error("this proxy serves only clients that show its token")]
    NoClientToken,
    #[error("the calling program, or one that started it, has changed on disk since it was first seen")]
    ProgramChanged,
    #[error("no rule allows it, and the user said no")]
    Declined,
    #[error("no rule allows it, and the user has not answered: {0}")]
    Unanswered(Exceeded),
    #[error(transparent)]
    Address(DestinationError),
    #[error(transparent)]
    Overloaded(Exceeded),
    #[error("the connection, the TLS server name and the Host header do not all name the same destination")]
    AuthorityMismatch,
    #[error("a request to the proxy needs a whole URL, or CONNECT")]
    NoDestination,
    #[error("this connection is inspected as HTTP, and carries something else")]
    NotHttp,
    #[error("this connection was being relayed as another protocol, and turned out to carry HTTP")]
    LateHttp,
    #[error("TLS with the client failed: {0}")]
    Handshake(TlsError),
    #[error("on the client's side, {0}")]
    Client(StreamError),
    #[error("the client closed its side, and the response was silent: {0}")]
    Departed(Exceeded),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("on the upstream's side, {0}")]
    Upstream(StreamError),
    #[error("the upstream's list of tools cannot be filtered: {0}")]
    ToolList(ContentError),
    #[error("the upstream switched to a protocol that was not asked for")]
    UnaskedSwitch,
    #[error("a reload ended it: {}", .0.map_or("it is no longer allowed as it was opened".into(), |reason| reason.to_string()))]
    Revoked(Option<DenyReason>),
    #[error("the exchange was given up before it ended")]
    Cancelled,
}

/// What went wrong with one peer's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StreamError {
    #[error(transparent)]
    Wire(#[from] TransportError),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    Upgrade(#[from] HandshakeError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the connection ended without a response")]
    Unanswered,
    #[error("the stream was reset")]
    Reset,
    #[error("the rules of HTTP/2 were broken")]
    Http2,
}

/// All that follows from a cause.
pub(crate) struct ErrorClass {
    pub(crate) status: u16,
    /// The `error` of the JSON answer.
    pub(crate) code: &'static str,
    /// The check, as the audit log names it.
    pub(crate) engine: &'static str,
    pub(crate) outcome: Outcome,
}

impl ErrorKind {
    pub(crate) fn class(self) -> ErrorClass {
        use Outcome::{Denied, Failed, Suspicious};
        let timed_out = self.exceeded().is_some_and(|exceeded| exceeded.limit().row().kind == LimitKind::Time);
        let gateway = if timed_out { 504 } else { 502 };
        let (status, code, engine, outcome) = match self {
            Self::Policy(DenyReason::HostNotListed | DenyReason::PortNotListed) => {
                (403, "policy_denied", "opa", Denied)
            }
            Self::Policy(DenyReason::BinaryNotListed | DenyReason::CallerUnknown) => {
                (403, "policy_denied", "opa", Denied)
            }
            Self::Policy(DenyReason::InvalidAllowedIps) => (403, "ssrf_denied", "ssrf", Denied),
            Self::Policy(DenyReason::InvalidContent(ContentError::Limit(exceeded))) => {
                (client_status(exceeded), "limit_exceeded", "limits", Denied)
            }
            Self::Policy(DenyReason::InvalidContent(ContentError::HeaderMismatch)) => {
                (400, "invalid_request", "l7", Suspicious)
            }
            Self::Policy(_) => (403, "policy_denied", "l7", Denied),
            Self::Middleware(ChainErrorKind::Denied) => (403, "middleware_denied", MIDDLEWARE, Denied),
            Self::Middleware(ChainErrorKind::Tunnel) => (403, "middleware_required", MIDDLEWARE, Denied),
            Self::Middleware(ChainErrorKind::Overloaded(_)) => (503, "middleware_failed", MIDDLEWARE, Denied),
            Self::Middleware(ChainErrorKind::Subprotocols(_)) => (502, "middleware_failed", MIDDLEWARE, Denied),
            Self::Middleware(_) | Self::Rewritten(_) => (403, "middleware_failed", MIDDLEWARE, Denied),
            Self::Credentials(fault) => return credentials::class(fault),
            Self::Model(_) => (503, "inference_unavailable", "inference", Failed),
            Self::NoClientToken => (407, "proxy_authentication_required", "credentials", Suspicious),
            Self::Declined | Self::Unanswered(_) => (403, "policy_denied", "ask", Denied),
            Self::Revoked(_) => (403, "policy_denied", "opa", Denied),
            Self::ProgramChanged => (403, "policy_denied", "opa", Suspicious),
            Self::Address(DestinationError::Unresolved | DestinationError::Limit(_)) => {
                (502, "upstream_unreachable", "dns", Failed)
            }
            Self::Address(DestinationError::ResolverFile(..) | DestinationError::StaleFakeIp) => {
                (502, "upstream_unreachable", "dns", Failed)
            }
            Self::Address(_) => (403, "ssrf_denied", "ssrf", Denied),
            Self::Overloaded(_) => (503, "limit_exceeded", "limits", Denied),
            Self::AuthorityMismatch => (403, "request_authority_mismatch", "request-authority", Suspicious),
            Self::NoDestination => (400, "invalid_request_target", "http-parser", Denied),
            Self::NotHttp | Self::LateHttp => (403, "unsupported_l7_protocol", "http-parser", Denied),
            Self::Handshake(_) => (400, "invalid_request", "tls", Failed),
            Self::Client(broken) => match (broken.exceeded(), broken) {
                (Some(exceeded), _) => (client_status(exceeded), "limit_exceeded", "limits", Denied),
                (
                    _,
                    StreamError::Wire(_)
                    | StreamError::Reset
                    | StreamError::Http(HttpError::Truncated)
                    | StreamError::Frame(FrameError::Truncated),
                ) => (400, "invalid_request", "relay", Failed),
                (_, StreamError::Http(HttpError::Target(UrlError::Scheme))) => {
                    (400, "unsupported_proxy_scheme", "http-parser", Denied)
                }
                (_, StreamError::Http(HttpError::Target(_))) => (400, "invalid_request_target", "http-parser", Denied),
                (_, StreamError::Frame(_)) => (400, "invalid_request", "websocket", Denied),
                _ => (400, "invalid_request", "http-parser", Denied),
            },
            Self::Departed(_) => (408, "limit_exceeded", "relay", Failed),
            Self::Dial(DialError::Tls(_)) => (gateway, "upstream_unreachable", "tls", Failed),
            Self::Dial(_) => (gateway, "upstream_unreachable", "relay", Failed),
            Self::ToolList(_) => (502, "upstream_failed", "relay", Failed),
            Self::Upstream(_) | Self::UnaskedSwitch | Self::Cancelled => (gateway, "upstream_failed", "relay", Failed),
        };
        ErrorClass { status, code, engine, outcome }
    }

    /// Whether the traffic can pass only if weir leaves its TLS and its protocol alone.
    pub(crate) fn needs_a_tunnel(self) -> bool {
        match self {
            Self::NotHttp | Self::LateHttp | Self::Handshake(TlsError::Rejected | TlsError::Incompatible) => true,
            Self::Dial(DialError::Tls(error)) | Self::Upstream(StreamError::Wire(TransportError::Tls(error))) => {
                matches!(error, TlsError::ClientCertificate | TlsError::Incompatible)
            }
            _ => false,
        }
    }

    /// The bound that was hit, if that is the cause.
    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Overloaded(exceeded)
            | Self::Departed(exceeded)
            | Self::Unanswered(exceeded)
            | Self::Address(DestinationError::Limit(exceeded))
            | Self::Policy(DenyReason::InvalidContent(ContentError::Limit(exceeded)))
            | Self::Rewritten(DenyReason::InvalidContent(ContentError::Limit(exceeded)))
            | Self::ToolList(ContentError::Limit(exceeded))
            | Self::Handshake(TlsError::Limit(exceeded))
            | Self::Dial(DialError::Limit(exceeded) | DialError::Tls(TlsError::Limit(exceeded))) => Some(exceeded),
            Self::Middleware(halt) => halt.exceeded(),
            Self::Credentials(fault) => credentials::exceeded(fault),
            Self::Model(unserved) => unserved.exceeded(),
            Self::Client(broken) | Self::Upstream(broken) => broken.exceeded(),
            _ => None,
        }
    }
}

impl StreamError {
    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Wire(TransportError::Limit(exceeded))
            | Self::Frame(FrameError::Limit(exceeded))
            | Self::Http(HttpError::Limit(exceeded))
            | Self::Http(HttpError::Target(UrlError::Target(TargetError::TooLong(exceeded)))) => Some(exceeded),
            _ => None,
        }
    }
}

fn client_status(exceeded: Exceeded) -> u16 {
    let limit = exceeded.limit();
    match limit.row().kind {
        LimitKind::Time => 408,
        LimitKind::Budget | LimitKind::Pool | LimitKind::Share => 503,
        _ if [CONNECT_HEAD_BYTES, REQUEST_HEAD_BYTES, HEAD_FIELDS, HEADER_LIST].contains(&limit) => 431,
        _ if [GRAPHQL_BODY_BYTES, JSON_RPC_BODY_BYTES, MCP_BODY_BYTES].contains(&limit) => 413,
        _ if [BODY_BYTES, SIGNED_BYTES, INFERENCE_REQUEST_BYTES].contains(&limit) => 413,
        _ if [weir_limits::rpc::PUSH_COMMANDS, weir_limits::advisor::LOCAL_BODY_BYTES].contains(&limit) => 413,
        _ if limit == PATH_BYTES => 414,
        LimitKind::Size | LimitKind::Count => 400,
    }
}

impl From<Exceeded> for StreamError {
    fn from(exceeded: Exceeded) -> Self {
        Self::Wire(exceeded.into())
    }
}

/// Keeps the kind alone: h2's error may hold a peer's own words.
impl From<h2::Error> for StreamError {
    fn from(error: h2::Error) -> Self {
        match error.get_io() {
            Some(io) => Self::Wire(TransportError::AsyncTransport(io.kind())),
            None if error.is_library() => Self::Http2,
            None => Self::Reset,
        }
    }
}

impl From<ErrorKind> for ProxyError {
    fn from(cause: ErrorKind) -> Self {
        Self::new(cause, None)
    }
}

impl ProxyError {
    /// The same, for what was open when a reload denied it.
    pub(crate) fn after_reload(self) -> Self {
        let reason = if let ErrorKind::Policy(reason) = self.cause { Some(reason) } else { None };
        Self { cause: ErrorKind::Revoked(reason), ..self }
    }

    pub(crate) fn new(cause: ErrorKind, source: Option<RuleSource>) -> Self {
        Self { cause, source, stop: None }
    }
}

impl From<ChainError> for ProxyError {
    fn from(stop: ChainError) -> Self {
        Self { cause: ErrorKind::Middleware(stop.kind), source: None, stop: Some(Arc::new(stop)) }
    }
}

impl ProxyError {
    /// The cause for people, with the stage that gave it.
    pub(crate) fn explained(&self) -> String {
        match self.stop.as_deref() {
            Some(ChainError { entry: Some(entry), reason_code: Some(code), .. }) => {
                format!("{} ({entry}: {code})", self.cause)
            }
            Some(ChainError { entry: Some(entry), .. }) => format!("{} ({entry})", self.cause),
            _ => self.cause.to_string(),
        }
    }
}

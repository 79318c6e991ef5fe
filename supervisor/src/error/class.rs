//! This module maps each [`ErrorKind`] to its HTTP status, its JSON error code and its audit
//! classification.

use weir_audit::Outcome::{self, Denied, Failed, Suspicious};
use weir_credentials::{CredentialError, InferenceError, SigningError};
use weir_l7::http::HttpError;
use weir_l7::websocket::FrameError;
use weir_l7::{ContentError, UrlError};
use weir_limits::advisor::LOCAL_BODY_BYTES;
use weir_limits::credentials::{BODY_BYTES, INFERENCE_REQUEST_BYTES, SIGNED_BYTES};
use weir_limits::http::{CONNECT_HEAD_BYTES, HEAD_FIELDS, REQUEST_HEAD_BYTES};
use weir_limits::http2::HEADER_LIST;
use weir_limits::policy::{GRAPHQL_BODY_BYTES, JSON_RPC_BODY_BYTES, MCP_BODY_BYTES, PATH_BYTES};
use weir_limits::rpc::PUSH_COMMANDS;
use weir_limits::{Exceeded, Limit, LimitKind};
use weir_middleware::ChainErrorKind;
use weir_net::{DestinationError, DialError};
use weir_policy::DenyReason;

use super::kind::ErrorKind;
use super::stream::StreamError;

/// The audit log's engine name for decisions that middleware makes.
pub(crate) const MIDDLEWARE_ENGINE: &str = "middleware";

/// A client that exceeds one of these limits gets 431.
const HEAD_LIMITS: [Limit; 4] = [
    CONNECT_HEAD_BYTES,
    REQUEST_HEAD_BYTES,
    HEAD_FIELDS,
    HEADER_LIST,
];

/// A client that exceeds one of these limits gets 413.
const BODY_LIMITS: [Limit; 8] = [
    GRAPHQL_BODY_BYTES,
    JSON_RPC_BODY_BYTES,
    MCP_BODY_BYTES,
    BODY_BYTES,
    SIGNED_BYTES,
    INFERENCE_REQUEST_BYTES,
    PUSH_COMMANDS,
    LOCAL_BODY_BYTES,
];

/// Describes how an error is reported to the client and in the audit log.
pub(crate) struct ErrorClass {
    /// The HTTP status of the error response.
    pub(crate) status: u16,
    /// The `error` key of the JSON response body.
    pub(crate) code: &'static str,
    /// The audit log's name for the check that failed. The names are those of OpenShell, whose
    /// formats weir is compatible with, so `opa` is the connection policy.
    pub(crate) engine: &'static str,
    pub(crate) outcome: Outcome,
}

impl ErrorClass {
    /// Classifies an error.
    pub(crate) fn of(kind: ErrorKind) -> Self {
        let gateway_status = if kind.timeout().is_some() { 504 } else { 502 };
        match kind {
            ErrorKind::Policy(reason) => classify_denial(reason),
            ErrorKind::Middleware(error) => classify_middleware_error(error),
            ErrorKind::DeniedAfterRewrite(_) => {
                class(403, "middleware_failed", MIDDLEWARE_ENGINE, Denied)
            }
            ErrorKind::Credentials(error) => classify_credential_error(error),
            ErrorKind::Model(_) => class(503, "inference_unavailable", "inference", Failed),
            ErrorKind::NoClientToken => class(
                407,
                "proxy_authentication_required",
                "credentials",
                Suspicious,
            ),
            ErrorKind::UserDenied | ErrorKind::UserUnanswered(_) => {
                class(403, "policy_denied", "ask", Denied)
            }
            ErrorKind::Revoked(_) => class(403, "policy_denied", "opa", Denied),
            ErrorKind::ProgramChanged => class(403, "policy_denied", "opa", Suspicious),
            ErrorKind::Address(
                DestinationError::Unresolved
                | DestinationError::Limit(_)
                | DestinationError::ResolverFile(..)
                | DestinationError::StaleFakeIp,
            ) => class(502, "upstream_unreachable", "dns", Failed),
            ErrorKind::Address(_) => class(403, "ssrf_denied", "ssrf", Denied),
            ErrorKind::Overloaded(_) => class(503, "limit_exceeded", "limits", Denied),
            ErrorKind::AuthorityMismatch => class(
                403,
                "request_authority_mismatch",
                "request-authority",
                Suspicious,
            ),
            ErrorKind::NoDestination => class(400, "invalid_request_target", "http-parser", Denied),
            ErrorKind::NotHttp | ErrorKind::HttpInTunnel => {
                class(403, "unsupported_l7_protocol", "http-parser", Denied)
            }
            ErrorKind::ClientHandshake(_) => class(400, "invalid_request", "tls", Failed),
            ErrorKind::Client(error) => classify_client_error(error),
            ErrorKind::HalfCloseTimeout(_) => class(408, "limit_exceeded", "relay", Failed),
            ErrorKind::Dial(DialError::Tls(_)) => {
                class(gateway_status, "upstream_unreachable", "tls", Failed)
            }
            ErrorKind::Dial(_) => class(gateway_status, "upstream_unreachable", "relay", Failed),
            ErrorKind::ToolList(_) => class(502, "upstream_failed", "relay", Failed),
            ErrorKind::Upstream(_) | ErrorKind::UnexpectedUpgrade | ErrorKind::Cancelled => {
                class(gateway_status, "upstream_failed", "relay", Failed)
            }
        }
    }
}

fn class(status: u16, code: &'static str, engine: &'static str, outcome: Outcome) -> ErrorClass {
    ErrorClass {
        status,
        code,
        engine,
        outcome,
    }
}

fn classify_denial(reason: DenyReason) -> ErrorClass {
    match reason {
        DenyReason::HostNotListed
        | DenyReason::PortNotListed
        | DenyReason::BinaryNotListed
        | DenyReason::CallerUnknown => class(403, "policy_denied", "opa", Denied),
        DenyReason::InvalidAllowedIps => class(403, "ssrf_denied", "ssrf", Denied),
        DenyReason::InvalidContent(ContentError::Limit(exceeded)) => {
            classify_client_limit(exceeded)
        }
        DenyReason::InvalidContent(ContentError::HeaderMismatch) => {
            class(400, "invalid_request", "l7", Suspicious)
        }
        _ => class(403, "policy_denied", "l7", Denied),
    }
}

fn classify_middleware_error(error: ChainErrorKind) -> ErrorClass {
    let (status, code) = match error {
        ChainErrorKind::Denied => (403, "middleware_denied"),
        ChainErrorKind::Tunnel => (403, "middleware_required"),
        ChainErrorKind::Overloaded(_) => (503, "middleware_failed"),
        ChainErrorKind::Subprotocols(_) => (502, "middleware_failed"),
        _ => (403, "middleware_failed"),
    };
    class(status, code, MIDDLEWARE_ENGINE, Denied)
}

fn classify_client_error(error: StreamError) -> ErrorClass {
    if let Some(exceeded) = error.exceeded() {
        return classify_client_limit(exceeded);
    }
    match error {
        StreamError::Transport(_)
        | StreamError::Reset
        | StreamError::Http(HttpError::Truncated)
        | StreamError::Frame(FrameError::Truncated) => {
            class(400, "invalid_request", "relay", Failed)
        }
        StreamError::Http(HttpError::Target(UrlError::Scheme)) => {
            class(400, "unsupported_proxy_scheme", "http-parser", Denied)
        }
        StreamError::Http(HttpError::Target(_)) => {
            class(400, "invalid_request_target", "http-parser", Denied)
        }
        StreamError::Frame(_) => class(400, "invalid_request", "websocket", Denied),
        _ => class(400, "invalid_request", "http-parser", Denied),
    }
}

/// Classifies a limit that the client's own request exceeded.
fn classify_client_limit(exceeded: Exceeded) -> ErrorClass {
    let limit = exceeded.limit();
    let status = match limit.row().kind {
        LimitKind::Time => 408,
        LimitKind::Budget | LimitKind::Pool | LimitKind::Share => 503,
        _ if HEAD_LIMITS.contains(&limit) => 431,
        _ if BODY_LIMITS.contains(&limit) => 413,
        _ if limit == PATH_BYTES => 414,
        LimitKind::Size | LimitKind::Count => 400,
    };
    class(status, "limit_exceeded", "limits", Denied)
}

fn classify_credential_error(error: CredentialError) -> ErrorClass {
    match error {
        CredentialError::NotBound
        | CredentialError::Misplaced
        | CredentialError::SigningKeyOnly
        | CredentialError::Cleartext => class(
            403,
            "credential_endpoint_mismatch",
            "credential-binding",
            Suspicious,
        ),
        CredentialError::UninspectedEndpoint | CredentialError::BinaryMessage => {
            class(403, "uninspected_credentials", "credentials", Suspicious)
        }
        CredentialError::UnknownPlaceholder
        | CredentialError::UnsupportedLocation
        | CredentialError::InvalidSubstitution
        | CredentialError::Signing(SigningError::NoKeys) => {
            class(500, "credential_unavailable", "credentials", Suspicious)
        }
        CredentialError::UnreadableSecret | CredentialError::Signing(SigningError::NoRegion) => {
            class(500, "credential_unavailable", "credentials", Failed)
        }
        CredentialError::Signing(_) => class(400, "invalid_request", "credentials", Denied),
        CredentialError::Limit(_) => class(413, "limit_exceeded", "limits", Denied),
        CredentialError::Token(_) => class(502, "token_grant_failed", "credentials", Failed),
        CredentialError::UnsupportedEncoding | CredentialError::DecodedTooLarge(_) => {
            class(502, "upstream_failed", "credentials", Failed)
        }
        CredentialError::Inference(InferenceError::NoRoutes) => {
            class(503, "inference_unavailable", "inference", Denied)
        }
        CredentialError::Inference(InferenceError::UnsupportedPath) => {
            class(403, "policy_denied", "inference", Denied)
        }
        CredentialError::Inference(_) => class(400, "invalid_request", "inference", Denied),
    }
}

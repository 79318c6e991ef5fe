//! The errors of middleware, from the outside in: [`ChainError`] stops a chain, a [`StageError`] is
//! one stage's failure, and a [`GrpcError`] is one failed call.
//!
//! A stage is one middleware entry of the policy, and a chain is the stages that apply to one host.
//!
//! None of them can contain a service's own text, except for a validated `reason_code`. In their
//! messages, "it" is the request or the WebSocket message.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;

use weir_limits::{Exceeded, Limit, middleware, policy};
use weir_net::TlsError;

/// The reason why a chain has stopped a request, a WebSocket upgrade or a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChainError {
    /// The kind of error.
    pub kind: ChainErrorKind,
    /// The key of the policy's entry, if one stage caused the error.
    pub entry: Option<Arc<str>>,
    /// The `reason_code` of a denial, which has at most 64 lower-case letters, digits and
    /// underscores.
    pub reason_code: Option<Box<str>>,
}

/// The kind of a [`ChainError`]. Only [`ChainErrorKind::Failed`] is ever subject to `on_error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ChainErrorKind {
    #[error("middleware refused it")]
    Denied,
    #[error("middleware could not inspect it: {0}")]
    Failed(#[from] StageError),
    #[error("middleware has no capacity for it: {0}")]
    Overloaded(Exceeded),
    #[error("middleware cannot be told of its subprotocols: {0}")]
    Subprotocols(Exceeded),
    #[error("it has trailers, which middleware cannot inspect")]
    Trailers,
    #[error("middleware must inspect this host, and the endpoint is a tunnel")]
    Tunnel,
}

/// The reason why one stage gave no usable result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum StageError {
    #[error(transparent)]
    Call(#[from] GrpcError),
    #[error("the service has not described itself, as {0}")]
    DescribeFailed(GrpcError),
    #[error("the service's manifest {0}")]
    Manifest(#[from] ManifestError),
    #[error("the service does not accept the entry's `config`")]
    ConfigRejected,
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("{0} is too large for the stage: {1}")]
    TooLarge(PayloadKind, Exceeded),
    #[error("the service's result has no decision")]
    MissingDecision,
    #[error("the service's `reason_code` does not match [a-z][a-z0-9_]*")]
    InvalidReasonCode,
    #[error("the service's header mutation {0}")]
    Mutation(#[from] MutationError),
    #[error("the service's result does not answer the event that it was sent")]
    OutOfSequence,
    #[error("the service replaced a text message with a binary one")]
    BinaryReplacement,
    #[error("the body is not UTF-8")]
    NotUtf8,
    #[error("the body's Content-Encoding is neither gzip nor zstd")]
    UnknownEncoding,
    #[error("the body is not what its Content-Encoding says")]
    BadEncoding,
}

/// The reason why a gRPC call to a service got no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum GrpcError {
    #[error("the service's name does not resolve")]
    Unresolved,
    #[error("the service cannot be reached: {0}")]
    Connect(ErrorKind),
    #[error(
        "the service's certificate is not signed by a trusted root; \
         a private one goes in `tls_ca_cert_path`"
    )]
    UnknownIssuer,
    #[error("TLS with the service failed: {0}")]
    Tls(TlsError),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("the service answered with gRPC status {0}")]
    Status(u8),
    #[error("the service ended the call or the connection without an answer")]
    Disconnected,
    #[error("the service's answer is not the contract's gRPC")]
    Malformed,
}

/// The reason why a service's manifest is rejected. Each message continues "the service's
/// manifest".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum ManifestError {
    #[error("has no binding")]
    NoBindings,
    #[error("binds an unknown operation, or one operation twice")]
    InvalidOperation,
    #[error("has a phase other than PRE_CREDENTIALS")]
    InvalidPhase,
    #[error("has a `max_payload_bytes` that is not between 1 and 4 MiB")]
    InvalidPayloadLimit,
    #[error("has a `max_payload_bytes` of {0}, which is less than the registration's")]
    BelowRegistration(u64),
    #[error("has a `timeout` that is not a whole number of ms or s between 10ms and 30s")]
    InvalidTimeout,
    #[error("has an `expected_audience` other than the registration's `audience`")]
    WrongAudience,
}

/// The reason why a header mutation is rejected. Each message continues "the service's header
/// mutation".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum MutationError {
    #[error("is neither a write nor a removal")]
    MissingOperation,
    #[error("has a name that is not a token, or a value with a control character")]
    InvalidText,
    #[error("names a protected header")]
    Protected,
    #[error("writes a name that does not start with x-openshell-middleware-")]
    WrongPrefix,
    #[error("does not set `on_existing`")]
    MissingAction,
}

/// The payload that a size error is about: one that a stage receives, or the new one that it
/// returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum PayloadKind {
    #[error("the body")]
    Body,
    #[error("the new body")]
    NewBody,
    #[error("the message")]
    Message,
    #[error("the new message")]
    NewMessage,
}

/// The audit log's code for exceeding each limit.
const LIMIT_CODES: [(Limit, &str); 21] = [
    (middleware::STAGE_TIMEOUT, "middleware_timeout"),
    (middleware::PREFLIGHT_TIMEOUT, "middleware_timeout"),
    (middleware::CHAIN_TIMEOUT, "middleware_chain_timeout"),
    (middleware::SESSIONS, "session_capacity_exhausted"),
    (
        policy::MIDDLEWARE_CONFIG_BYTES,
        "request_config_over_capacity",
    ),
    (middleware::CONTEXT_BYTES, "request_context_over_capacity"),
    (middleware::TARGET_BYTES, "request_target_over_capacity"),
    (middleware::HEADERS, "request_header_count_over_capacity"),
    (
        middleware::HEADER_BYTES,
        "request_header_bytes_over_capacity",
    ),
    (middleware::DECODED_BYTES, "request_body_over_capacity"),
    (middleware::ZSTD_WINDOW_BYTES, "request_body_over_capacity"),
    (middleware::RESULT_BYTES, "response_envelope_over_capacity"),
    (middleware::REASON_BYTES, "response_reason_over_capacity"),
    (
        middleware::REASON_CODE_BYTES,
        "response_reason_code_invalid",
    ),
    (middleware::MUTATIONS, "header_mutation_count_over_capacity"),
    (
        middleware::MUTATION_BYTES,
        "header_mutation_bytes_over_capacity",
    ),
    (
        middleware::MUTATION_ENCODED_BYTES,
        "header_mutation_bytes_over_capacity",
    ),
    (middleware::FINDINGS, "response_findings_over_capacity"),
    (middleware::FINDING_BYTES, "response_finding_over_capacity"),
    (
        middleware::METADATA_ENTRIES,
        "response_metadata_count_over_capacity",
    ),
    (
        middleware::METADATA_BYTES,
        "response_metadata_bytes_over_capacity",
    ),
];

impl StageError {
    /// Returns the error's code in the audit log.
    pub fn code(self) -> &'static str {
        match self {
            Self::Limit(exceeded) | Self::Call(GrpcError::Limit(exceeded)) => {
                let known = LIMIT_CODES
                    .iter()
                    .find(|(limit, _)| *limit == exceeded.limit());
                known.map_or("external_service_error", |(_, code)| code)
            }
            Self::Call(_) => "external_service_error",
            Self::DescribeFailed(_) | Self::Manifest(_) => "binding_not_described",
            Self::ConfigRejected => "config_rejected",
            Self::TooLarge(PayloadKind::Body, _) => "request_body_over_capacity",
            Self::TooLarge(PayloadKind::NewBody, _) => "response_body_over_capacity",
            Self::TooLarge(PayloadKind::Message, _) => "request_message_over_capacity",
            Self::TooLarge(PayloadKind::NewMessage, _) => "response_message_over_capacity",
            Self::MissingDecision => "invalid_response_decision",
            Self::InvalidReasonCode => "response_reason_code_invalid",
            Self::Mutation(MutationError::Protected) => "header_mutation_protected_header",
            Self::Mutation(_) => "header_mutation_invalid",
            Self::OutOfSequence => "response_out_of_sequence",
            Self::BinaryReplacement => "response_replacement_binary",
            Self::NotUtf8 => "request_body_not_utf8",
            Self::UnknownEncoding | Self::BadEncoding => "request_body_encoding_unreadable",
        }
    }

    /// Returns the limit that was exceeded, if that is the cause.
    pub fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Call(GrpcError::Limit(exceeded))
            | Self::DescribeFailed(GrpcError::Limit(exceeded))
            | Self::Limit(exceeded)
            | Self::TooLarge(_, exceeded) => Some(exceeded),
            _ => None,
        }
    }
}

impl ChainErrorKind {
    /// Returns the limit that was exceeded, if that is the cause.
    pub fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Failed(error) => error.exceeded(),
            Self::Overloaded(exceeded) | Self::Subprotocols(exceeded) => Some(exceeded),
            Self::Denied | Self::Trailers | Self::Tunnel => None,
        }
    }
}

impl From<GrpcError> for ChainErrorKind {
    fn from(error: GrpcError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<ChainErrorKind> for ChainError {
    fn from(kind: ChainErrorKind) -> Self {
        Self {
            kind,
            entry: None,
            reason_code: None,
        }
    }
}

/// Formats the error as the audit log's `status_detail`: `middleware_denied:KEY:CODE` or
/// `middleware_failed: CAUSE`.
impl fmt::Display for ChainError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.kind {
            ChainErrorKind::Denied => {
                write!(
                    f,
                    "middleware_denied:{}",
                    self.entry.as_deref().unwrap_or_default()
                )?;
                if let Some(code) = &self.reason_code {
                    write!(f, ":{code}")?;
                }
                return Ok(());
            }
            ChainErrorKind::Failed(error) => error.code(),
            ChainErrorKind::Overloaded(_) => "admission_exhausted",
            ChainErrorKind::Subprotocols(_) => "subprotocols_over_capacity",
            ChainErrorKind::Trailers => "request_trailers_unsupported",
            ChainErrorKind::Tunnel => "traffic_uninspectable",
        };
        write!(f, "middleware_failed: {cause}")
    }
}

/// Keeps only the kind of error, because h2's error may contain the service's own text.
impl From<h2::Error> for GrpcError {
    fn from(error: h2::Error) -> Self {
        if error.is_library() {
            Self::Malformed
        } else {
            Self::Disconnected
        }
    }
}

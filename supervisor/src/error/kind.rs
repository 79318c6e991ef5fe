//! This module lists every reason for which the supervisor stops a connection or a request.

use weir_credentials::{CredentialError, TokenError};
use weir_l7::ContentError;
use weir_limits::{Exceeded, LimitKind};
use weir_middleware::ChainErrorKind;
use weir_net::{DestinationError, DialError, TlsError, TransportError};
use weir_policy::DenyReason;

use super::stream::StreamError;

/// The reason why traffic was stopped. Its `Display` text is shown to the client and written to the
/// audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ErrorKind {
    #[error("{0}")]
    Policy(DenyReason),
    #[error(transparent)]
    Middleware(ChainErrorKind),
    #[error("middleware changed it, and then {0}")]
    DeniedAfterRewrite(DenyReason),
    #[error(transparent)]
    Credentials(#[from] CredentialError),
    #[error(transparent)]
    Model(ModelError),
    #[error("this proxy serves only clients that show its token")]
    NoClientToken,
    #[error(
        "the calling program, or one that started it, has changed on disk \
         since it was first seen"
    )]
    ProgramChanged,
    #[error("no rule allows it, and the user said no")]
    UserDenied,
    #[error("no rule allows it, and the user has not answered: {0}")]
    UserUnanswered(Exceeded),
    /// The destination did not resolve, or resolved to an address that is not allowed.
    #[error(transparent)]
    Address(DestinationError),
    /// One of the supervisor's own budgets or memory pools is exhausted.
    #[error(transparent)]
    Overloaded(Exceeded),
    #[error(
        "the connection, the TLS server name and the Host header do not all \
         name the same destination"
    )]
    AuthorityMismatch,
    #[error("a request to the proxy needs a whole URL, or CONNECT")]
    NoDestination,
    #[error("this connection is inspected as HTTP, and carries something else")]
    NotHttp,
    #[error(
        "this connection was being relayed as another protocol, and turned \
         out to carry HTTP"
    )]
    HttpInTunnel,
    #[error("TLS with the client failed: {0}")]
    ClientHandshake(TlsError),
    #[error("on the client's side, {0}")]
    Client(StreamError),
    #[error("the client closed its side, and the response was silent: {0}")]
    HalfCloseTimeout(Exceeded),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("on the upstream's side, {0}")]
    Upstream(StreamError),
    #[error("the upstream's list of tools cannot be filtered: {0}")]
    ToolList(ContentError),
    #[error("the upstream switched to a protocol that was not asked for")]
    UnexpectedUpgrade,
    /// A reload ended open traffic. The reason is `None` if the policy still allows it, but its
    /// handling has changed.
    #[error("a reload ended it: {}", revocation_text(*.0))]
    Revoked(Option<DenyReason>),
    #[error("the exchange was given up before it ended")]
    Cancelled,
}

/// The reason why the model behind inference.local, the built-in host that forwards to the
/// operator's model, gave no response. It is reported as 503, which clients retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ModelError {
    #[error("for the route's endpoint, {0}")]
    Address(DestinationError),
    #[error("for the route's endpoint, {0}")]
    Dial(DialError),
    #[error("the model took too long: {0}")]
    Timeout(Exceeded),
}

impl ErrorKind {
    /// Attributes a stream error or an exceeded limit to the client.
    pub(crate) fn client(error: impl Into<StreamError>) -> Self {
        Self::Client(error.into())
    }

    /// Attributes a stream error or an exceeded limit to the upstream.
    pub(crate) fn upstream(error: impl Into<StreamError>) -> Self {
        Self::Upstream(error.into())
    }

    /// Converts a dial error or an upstream timeout into the error that inference.local reports for
    /// it.
    pub(crate) fn for_model_call(self) -> Self {
        match (self, self.timeout()) {
            (Self::Dial(error), _) => Self::Model(ModelError::Dial(error)),
            (Self::Upstream(_), Some(timeout)) => Self::Model(ModelError::Timeout(timeout)),
            _ => self,
        }
    }

    /// Returns whether the traffic could pass only as a tunnel, with its TLS and its protocol left
    /// alone.
    pub(crate) fn needs_tunnel(self) -> bool {
        match self {
            Self::NotHttp | Self::HttpInTunnel => true,
            Self::ClientHandshake(error) => {
                matches!(error, TlsError::Rejected | TlsError::Incompatible)
            }
            Self::Dial(DialError::Tls(error))
            | Self::Upstream(StreamError::Transport(TransportError::Tls(error))) => {
                matches!(error, TlsError::ClientCertificate | TlsError::Incompatible)
            }
            _ => false,
        }
    }

    /// Returns the timeout that expired, if that is what caused the error.
    pub(crate) fn timeout(self) -> Option<Exceeded> {
        self.exceeded()
            .filter(|exceeded| exceeded.limit().row().kind == LimitKind::Time)
    }

    /// Returns the limit that was exceeded, if that is what caused the error.
    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Overloaded(exceeded)
            | Self::HalfCloseTimeout(exceeded)
            | Self::UserUnanswered(exceeded)
            | Self::Address(DestinationError::Limit(exceeded))
            | Self::Policy(DenyReason::InvalidContent(ContentError::Limit(exceeded)))
            | Self::DeniedAfterRewrite(DenyReason::InvalidContent(ContentError::Limit(exceeded)))
            | Self::ToolList(ContentError::Limit(exceeded))
            | Self::ClientHandshake(TlsError::Limit(exceeded))
            | Self::Dial(DialError::Limit(exceeded) | DialError::Tls(TlsError::Limit(exceeded)))
            | Self::Credentials(
                CredentialError::Limit(exceeded) | CredentialError::DecodedTooLarge(exceeded),
            )
            | Self::Credentials(CredentialError::Token(TokenError::Limit(exceeded)))
            | Self::Model(ModelError::Timeout(exceeded)) => Some(exceeded),
            Self::Credentials(CredentialError::Token(TokenError::Dial(error)))
            | Self::Model(ModelError::Dial(error)) => Self::Dial(error).exceeded(),
            Self::Model(ModelError::Address(error)) => Self::Address(error).exceeded(),
            Self::Middleware(error) => error.exceeded(),
            Self::Client(error) | Self::Upstream(error) => error.exceeded(),
            _ => None,
        }
    }
}

fn revocation_text(reason: Option<DenyReason>) -> String {
    match reason {
        Some(reason) => reason.to_string(),
        None => "it is no longer allowed as it was opened".to_owned(),
    }
}

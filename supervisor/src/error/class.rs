//! What follows from a refusal by credentials or by inference.local.

use weir_audit::Outcome::{Denied, Failed, Suspicious};
use weir_credentials::{CredentialError, InferenceError, SigningError, TokenError};
use weir_limits::{Exceeded, LimitKind};
use weir_net::{DestinationError, DialError};

use super::{ErrorClass, ErrorKind};

/// Why the model behind inference.local gave no answer. Its clients take the 503 as a reason to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unserved {
    #[error("for the route's endpoint, {0}")]
    Address(DestinationError),
    #[error("for the route's endpoint, {0}")]
    Dial(DialError),
    #[error("the model took too long: {0}")]
    Late(Exceeded),
}

impl Unserved {
    /// The cause of a call's failure, as inference.local gives it.
    pub(crate) fn of(cause: ErrorKind) -> ErrorKind {
        match (cause, cause.exceeded()) {
            (ErrorKind::Dial(error), _) => ErrorKind::Model(Self::Dial(error)),
            (ErrorKind::Upstream(_), Some(late)) if late.limit().row().kind == LimitKind::Time => {
                ErrorKind::Model(Self::Late(late))
            }
            _ => cause,
        }
    }

    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Address(error) => ErrorKind::Address(error).exceeded(),
            Self::Dial(error) => ErrorKind::Dial(error).exceeded(),
            Self::Late(exceeded) => Some(exceeded),
        }
    }
}

pub(super) fn class(fault: CredentialError) -> ErrorClass {
    let (status, code, engine, outcome) = match fault {
        CredentialError::NotBound
        | CredentialError::Misplaced
        | CredentialError::SigningKeyOnly
        | CredentialError::Cleartext => (403, "credential_endpoint_mismatch", "credential-binding", Suspicious),
        CredentialError::UninspectedEndpoint | CredentialError::BinaryMessage => {
            (403, "uninspected_credentials", "credentials", Suspicious)
        }
        CredentialError::UnknownPlaceholder
        | CredentialError::UnsupportedLocation
        | CredentialError::InvalidSubstitution
        | CredentialError::Signing(SigningError::NoKeys) => (500, "credential_unavailable", "credentials", Suspicious),
        CredentialError::UnreadableSecret | CredentialError::Signing(SigningError::NoRegion) => {
            (500, "credential_unavailable", "credentials", Failed)
        }
        CredentialError::Signing(_) => (400, "invalid_request", "credentials", Denied),
        CredentialError::Limit(_) => (413, "limit_exceeded", "limits", Denied),
        CredentialError::Token(_) => (502, "token_grant_failed", "credentials", Failed),
        CredentialError::UnsupportedEncoding | CredentialError::DecodedTooLarge(_) => {
            (502, "upstream_failed", "credentials", Failed)
        }
        CredentialError::Inference(InferenceError::NoRoutes) => (503, "inference_unavailable", "inference", Denied),
        CredentialError::Inference(InferenceError::UnsupportedPath) => (403, "policy_denied", "inference", Denied),
        CredentialError::Inference(_) => (400, "invalid_request", "inference", Denied),
    };
    ErrorClass { status, code, engine, outcome }
}

pub(super) fn exceeded(fault: CredentialError) -> Option<Exceeded> {
    match fault {
        CredentialError::Limit(exceeded)
        | CredentialError::DecodedTooLarge(exceeded)
        | CredentialError::Token(TokenError::Limit(exceeded)) => Some(exceeded),
        CredentialError::Token(TokenError::Dial(error)) => ErrorKind::Dial(error).exceeded(),
        _ => None,
    }
}

//! What follows from a refusal by credentials or by inference.local.

use weir_audit::Outcome::{Denied, Failed, Suspicious};
use weir_credentials::{Fault, InferenceError, SigningError, TokenError};
use weir_limits::{Exceeded, Kind};
use weir_net::{DialError, Unreachable};

use super::{Cause, Class};

/// Why the model behind inference.local gave no answer. Its clients take the 503 as a reason to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unserved {
    #[error("for the route's endpoint, {0}")]
    Address(Unreachable),
    #[error("for the route's endpoint, {0}")]
    Dial(DialError),
    #[error("the model took too long: {0}")]
    Late(Exceeded),
}

impl Unserved {
    /// The cause of a call's failure, as inference.local gives it.
    pub(crate) fn of(cause: Cause) -> Cause {
        match (cause, cause.exceeded()) {
            (Cause::Dial(error), _) => Cause::Model(Self::Dial(error)),
            (Cause::Upstream(_), Some(late)) if late.limit().row().kind == Kind::Time => Cause::Model(Self::Late(late)),
            _ => cause,
        }
    }

    pub(crate) fn exceeded(self) -> Option<Exceeded> {
        match self {
            Self::Address(error) => Cause::Address(error).exceeded(),
            Self::Dial(error) => Cause::Dial(error).exceeded(),
            Self::Late(exceeded) => Some(exceeded),
        }
    }
}

pub(super) fn class(fault: Fault) -> Class {
    let (status, code, engine, outcome) = match fault {
        Fault::NotBound | Fault::Misplaced | Fault::OnlySigns | Fault::Cleartext => {
            (403, "credential_endpoint_mismatch", "credential-binding", Suspicious)
        }
        Fault::Unguarded | Fault::BinaryMessage => (403, "uninspected_credentials", "credentials", Suspicious),
        Fault::Unknown | Fault::Embedded | Fault::Unfit | Fault::Signing(SigningError::NoKeys) => {
            (500, "credential_unavailable", "credentials", Suspicious)
        }
        Fault::Unreadable | Fault::Signing(SigningError::Region) => {
            (500, "credential_unavailable", "credentials", Failed)
        }
        Fault::Signing(_) => (400, "invalid_request", "credentials", Denied),
        Fault::Limit(_) => (413, "limit_exceeded", "limits", Denied),
        Fault::Token(_) => (502, "token_grant_failed", "credentials", Failed),
        Fault::Compressed | Fault::Decoded(_) => (502, "upstream_failed", "credentials", Failed),
        Fault::Inference(InferenceError::NoRoutes) => (503, "inference_unavailable", "inference", Denied),
        Fault::Inference(InferenceError::Path) => (403, "policy_denied", "inference", Denied),
        Fault::Inference(_) => (400, "invalid_request", "inference", Denied),
    };
    Class { status, code, engine, outcome }
}

pub(super) fn exceeded(fault: Fault) -> Option<Exceeded> {
    match fault {
        Fault::Limit(exceeded) | Fault::Decoded(exceeded) | Fault::Token(TokenError::Limit(exceeded)) => Some(exceeded),
        Fault::Token(TokenError::Dial(error)) => Cause::Dial(error).exceeded(),
        _ => None,
    }
}

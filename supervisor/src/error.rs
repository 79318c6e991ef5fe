//! This module defines the errors that stop a connection or a request.
//!
//! The types are closed: no variant can carry text that a peer wrote, so such text cannot reach a
//! log through them.

mod class;
mod kind;
mod stream;

use std::sync::Arc;

use weir_middleware::ChainError;
use weir_policy::RuleSource;

pub(crate) use self::class::{ErrorClass, MIDDLEWARE_ENGINE};
pub(crate) use self::kind::{ErrorKind, ModelError};
pub(crate) use self::stream::StreamError;

/// The reason why traffic was stopped, together with the part of the policy that the traffic fell
/// under.
#[derive(Clone, Debug)]
pub(crate) struct ProxyError {
    pub(crate) kind: ErrorKind,
    /// The policy entry that denied the traffic, or that had allowed it before something else
    /// failed.
    pub(crate) rule: Option<RuleSource>,
    /// The stage and its `reason_code`, if middleware stopped the traffic.
    pub(crate) middleware: Option<Arc<ChainError>>,
}

impl ProxyError {
    pub(crate) fn new(kind: ErrorKind, rule: Option<RuleSource>) -> Self {
        Self {
            kind,
            rule,
            middleware: None,
        }
    }

    /// Returns the status, error code and audit outcome that this error is reported with.
    pub(crate) fn class(&self) -> ErrorClass {
        ErrorClass::of(self.kind)
    }

    /// Converts the error into the one for an open connection that a reload has ended.
    pub(crate) fn into_revoked(self) -> Self {
        let reason = match self.kind {
            ErrorKind::Policy(reason) => Some(reason),
            _ => None,
        };
        Self {
            kind: ErrorKind::Revoked(reason),
            ..self
        }
    }

    /// Describes the error for a person, and names the middleware stage that raised it, if any.
    pub(crate) fn description(&self) -> String {
        let kind = self.kind;
        match self.middleware.as_deref() {
            Some(ChainError {
                entry: Some(entry),
                reason_code: Some(code),
                ..
            }) => format!("{kind} ({entry}: {code})"),
            Some(ChainError {
                entry: Some(entry), ..
            }) => format!("{kind} ({entry})"),
            _ => kind.to_string(),
        }
    }
}

impl From<ErrorKind> for ProxyError {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, None)
    }
}

impl From<ChainError> for ProxyError {
    fn from(error: ChainError) -> Self {
        Self {
            kind: ErrorKind::Middleware(error.kind),
            rule: None,
            middleware: Some(Arc::new(error)),
        }
    }
}

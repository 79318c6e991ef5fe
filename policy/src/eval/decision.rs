//! These types are the results of evaluating a connection or a request.

use std::fmt;

use weir_l7::Target;

use super::inspection::BodyInspection;
use super::reason::DenyReason;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::source::RuleSource;

/// The result of evaluating the head of one request.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Says whether the request is allowed.
    pub verdict: Verdict,
    /// Identifies the rule that decided, or the endpoint if no rule did.
    pub source: RuleSource,
    /// Holds the target to send upstream instead, if a path rule applied and the path had `.` or
    /// `..` segments.
    pub rewritten_target: Option<Target>,
    /// Is set if the body must be evaluated too. Nothing may be sent until
    /// [`Grant::evaluate_body`](crate::Grant::evaluate_body) has allowed it.
    pub inspection: Option<BodyInspection>,
}

impl Decision {
    /// Creates a final decision that leaves the request unchanged.
    pub(crate) fn new(verdict: Verdict, source: RuleSource) -> Self {
        Self {
            verdict,
            source,
            rewritten_target: None,
            inspection: None,
        }
    }
}

/// Says whether traffic is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The policy allows the traffic.
    Allow,
    /// The traffic breaks the rules of an endpoint in audit mode. It is forwarded, and logged as a
    /// violation.
    Audit(DenyReason),
    /// The policy denies the traffic.
    Deny(DenyReason),
}

impl Verdict {
    /// Returns the verdict on traffic that breaks the rules of `endpoint`, which depends on its
    /// `enforcement`.
    pub(crate) fn for_violation(endpoint: &Endpoint, reason: DenyReason) -> Self {
        if endpoint.handling.enforce {
            Self::Deny(reason)
        } else {
            Self::Audit(reason)
        }
    }
}

/// The result of evaluating a connection that the policy denies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    /// Says why the connection is denied.
    pub reason: DenyReason,
    /// Identifies the endpoint that came closest to allowing the connection.
    pub source: Option<RuleSource>,
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

impl std::error::Error for Denial {}

//! The result of one stage (a middleware entry of the policy), in the same form for built-ins and
//! for gRPC services.

use weir_audit::Finding;
use weir_proto::middleware::HeaderMutation;

/// One stage's result for a request, a WebSocket upgrade or a message. The default allows it
/// unchanged.
#[derive(Default)]
pub(crate) struct StageResult {
    pub(crate) verdict: StageVerdict,
    /// The body or message to forward instead of the original.
    pub(crate) replacement: Option<Vec<u8>>,
    /// The changes to a request's headers.
    pub(crate) mutations: Vec<HeaderMutation>,
    pub(crate) findings: Vec<Finding>,
}

/// A stage's decision.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum StageVerdict {
    /// The traffic may continue.
    #[default]
    Allow,
    /// The upgrade may continue, and the stage does not want to see the session's messages.
    Skip,
    /// The traffic is denied.
    Deny { reason_code: Option<Box<str>> },
}

//! Findings for the audit log: what a stage (one middleware entry of the policy) detected, and what
//! passed without a stage inspecting it.

use std::sync::Arc;

use weir_audit::{Finding, Severity};

use crate::error::StageError;

/// A finding, with the policy entry whose stage it comes from.
#[derive(Clone, Debug)]
pub struct StageFinding {
    /// The key of the policy's entry.
    pub entry: Arc<str>,
    /// The entry's line in the policy.
    pub line: u32,
    /// What was detected, or what was not inspected.
    pub finding: Finding,
    /// The failure that `fail_open` ignored, if that is what the finding reports.
    pub error: Option<StageError>,
}

/// The reason why traffic passed without a stage inspecting it.
#[derive(Clone, Copy)]
pub(crate) enum Bypass {
    /// The stage failed on a request.
    RequestFailure,
    /// The body is larger than every stage's limit.
    BodyTooLarge,
    /// The connection is not HTTP.
    NotHttp,
    /// Too many WebSockets are under middleware already.
    SessionLimit,
    /// The stage failed on a preflight, or a message is larger than its limit.
    WebSocketFailure,
    /// The stage failed on a message, and has been removed from the session.
    StageDisabled,
    /// The service's manifest says that it does not handle WebSocket messages.
    NoWebSocketBinding,
    /// The message is binary, and no stage inspects binary messages.
    BinaryMessage,
}

impl From<Bypass> for Finding {
    fn from(bypass: Bypass) -> Self {
        let (kind, title) = match bypass {
            Bypass::RequestFailure => ("failure", "A stage failed open"),
            Bypass::BodyTooLarge => (
                "body_unavailable",
                "A body too large for every stage went on unread",
            ),
            Bypass::NotHttp => (
                "traffic_uninspectable",
                "A connection that is not HTTP went on unread",
            ),
            Bypass::SessionLimit => (
                "session_capacity_exhausted",
                "A WebSocket session went on unread",
            ),
            Bypass::WebSocketFailure => ("websocket_failure", "A stage failed open on a WebSocket"),
            Bypass::StageDisabled => (
                "websocket_stage_disabled",
                "A stage failed open, and sees no more of this session",
            ),
            Bypass::NoWebSocketBinding => (
                "binding_not_selected",
                "The stage does not inspect WebSocket messages",
            ),
            Bypass::BinaryMessage => (
                "unsupported_message_type",
                "A binary message went on unread",
            ),
        };
        let is_expected = matches!(bypass, Bypass::NoWebSocketBinding | Bypass::BinaryMessage);
        let severity = if is_expected {
            Severity::Informational
        } else {
            Severity::Medium
        };
        Self::new(format!("openshell.middleware.{kind}"), title, 1, severity)
    }
}

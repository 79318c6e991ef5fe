//! What a chain has to say for the audit log, beside its decision.

use std::sync::Arc;

use weir_audit::{Finding, Severity};

use crate::error::StageError;

/// A finding, and the entry that it comes from.
#[derive(Clone, Debug)]
pub struct StageFinding {
    /// The key of the policy's entry.
    pub entry: Arc<str>,
    /// Its line.
    pub line: u32,
    /// What was found, or not seen.
    pub finding: Finding,
    /// The failure that `fail_open` let pass.
    pub error: Option<StageError>,
}

/// Something that a stage did not see.
#[derive(Clone, Copy)]
pub(crate) enum Gap {
    Request,
    Body,
    Connection,
    Capacity,
    Socket,
    Disabled,
    Unbound,
    Binary,
}

impl From<Gap> for Finding {
    fn from(gap: Gap) -> Self {
        let (kind, title) = match gap {
            Gap::Request => ("failure", "A stage failed open"),
            Gap::Body => ("body_unavailable", "A body too large for every stage went on unread"),
            Gap::Connection => ("traffic_uninspectable", "A connection that is not HTTP went on unread"),
            Gap::Capacity => ("session_capacity_exhausted", "A WebSocket session went on unread"),
            Gap::Socket => ("websocket_failure", "A stage failed open on a WebSocket"),
            Gap::Disabled => ("websocket_stage_disabled", "A stage failed open, and sees no more of this session"),
            Gap::Unbound => ("binding_not_selected", "The stage does not inspect WebSocket messages"),
            Gap::Binary => ("unsupported_message_type", "A binary message went on unread"),
        };
        let expected = matches!(gap, Gap::Unbound | Gap::Binary);
        let severity = if expected { Severity::Informational } else { Severity::Medium };
        Self::new(format!("openshell.middleware.{kind}"), title, 1, severity)
    }
}

//! This module builds the results that a mock middleware service returns.

use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::{
    Decision, ExistingHeaderAction, HeaderMutation, HttpRequestResult, RemoveHeader, WriteHeader,
};

/// A service writes this text in every free-form field. It must never reach a client or a log.
pub(super) const SERVICE_TEXT: &str = "the service's own words";

pub(super) fn allow() -> HttpRequestResult {
    HttpRequestResult {
        decision: Decision::Allow.into(),
        reason: SERVICE_TEXT.into(),
        ..<_>::default()
    }
}

pub(super) fn deny() -> HttpRequestResult {
    HttpRequestResult {
        decision: Decision::Deny.into(),
        reason_code: "not_today".into(),
        ..replace(SERVICE_TEXT)
    }
}

/// Allows the request or message, and replaces its body.
pub(super) fn replace(body: &str) -> HttpRequestResult {
    HttpRequestResult {
        has_body: true,
        body: body.to_owned().into(),
        ..allow()
    }
}

pub(super) fn write_header(name: &str, value: &str) -> HeaderMutation {
    let header = WriteHeader {
        name: name.into(),
        value: value.into(),
        on_existing: ExistingHeaderAction::Append.into(),
    };
    HeaderMutation {
        operation: Some(Operation::Write(header)),
    }
}

pub(super) fn remove_header(name: &str) -> HeaderMutation {
    HeaderMutation {
        operation: Some(Operation::Remove(RemoveHeader { name: name.into() })),
    }
}

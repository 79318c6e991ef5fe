//! A middleware service's manifest, which is its response to `Describe`. It has one binding for
//! each kind of traffic that the service handles, with a size limit and a timeout.
//!
//! The manifest is checked against the registration, which is the service's `[[middleware]]` table
//! in the operator file.

use std::time::Duration;

use weir_proto::middleware::{
    MiddlewareBinding, MiddlewareManifest, SupervisorMiddlewareOperation, SupervisorMiddlewarePhase,
};

use crate::error::ManifestError;
use crate::registration::{Registration, is_valid_payload_limit, parse_timeout};

/// A kind of traffic that a service can have a binding for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Http,
    WebSocket,
}

/// A validated manifest. It has a timeout for each operation that the service has a binding for.
pub(crate) struct Manifest {
    http_timeout: Option<Duration>,
    websocket_timeout: Option<Duration>,
}

impl Operation {
    /// Returns the operation that `binding` is for, or `None` if weir does not know it.
    pub(crate) fn of(binding: &MiddlewareBinding) -> Option<Self> {
        match binding.operation() {
            SupervisorMiddlewareOperation::HttpRequest => Some(Self::Http),
            SupervisorMiddlewareOperation::WebsocketMessage => Some(Self::WebSocket),
            SupervisorMiddlewareOperation::Unspecified => None,
        }
    }
}

impl Manifest {
    /// Checks the response to `Describe`. `max_timeout` is the operator's timeout, which caps that
    /// of each binding.
    pub(super) fn validate(
        described: &MiddlewareManifest,
        registration: &Registration,
        max_timeout: Duration,
    ) -> Result<Self, ManifestError> {
        let mut manifest = Self {
            http_timeout: None,
            websocket_timeout: None,
        };
        for binding in &described.bindings {
            let operation = Operation::of(binding).ok_or(ManifestError::InvalidOperation)?;
            let timeout = validate_binding(binding, registration, max_timeout)?;
            let slot = match operation {
                Operation::Http => &mut manifest.http_timeout,
                Operation::WebSocket => &mut manifest.websocket_timeout,
            };
            if slot.replace(timeout).is_some() {
                return Err(ManifestError::InvalidOperation);
            }
        }

        if let Some(audience) = &registration.audience
            && !described.expected_audience.is_empty()
            && described.expected_audience != *audience
        {
            return Err(ManifestError::WrongAudience);
        }
        if described.bindings.is_empty() {
            return Err(ManifestError::NoBindings);
        }
        Ok(manifest)
    }

    /// Returns the timeout for one evaluation, or `None` if the service has no binding for
    /// `operation`.
    pub(crate) fn timeout(&self, operation: Operation) -> Option<Duration> {
        match operation {
            Operation::Http => self.http_timeout,
            Operation::WebSocket => self.websocket_timeout,
        }
    }
}

/// Checks one binding, and returns the timeout that applies to it.
fn validate_binding(
    binding: &MiddlewareBinding,
    registration: &Registration,
    max_timeout: Duration,
) -> Result<Duration, ManifestError> {
    if binding.phase() != SupervisorMiddlewarePhase::PreCredentials {
        return Err(ManifestError::InvalidPhase);
    }
    if !is_valid_payload_limit(binding.max_payload_bytes) {
        return Err(ManifestError::InvalidPayloadLimit);
    }
    if binding.max_payload_bytes < registration.max_payload_bytes {
        return Err(ManifestError::BelowRegistration(binding.max_payload_bytes));
    }
    if binding.timeout.is_empty() {
        return Ok(max_timeout);
    }
    Ok(parse_timeout(&binding.timeout)
        .ok_or(ManifestError::InvalidTimeout)?
        .min(max_timeout))
}

//! The checks on a request's fields, and how any failure is told to the caller.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use weir_limits::gateway::{NAME_BYTES, PAGE, TEXT_BYTES};
use weir_limits::{Exceeded, Limits};
use weir_store::fleet::FleetError;

use super::GatewayState;
use crate::lock;

const DEFAULT_PAGE_SIZE: u32 = 100;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) type Result<T, E = HandlerError> = std::result::Result<T, E>;

pub(super) enum HandlerError {
    Status(Status),
    Store(FleetError),
}

impl From<Status> for HandlerError {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<FleetError> for HandlerError {
    fn from(error: FleetError) -> Self {
        Self::Store(error)
    }
}

pub(super) fn invalid(cause: impl ToString) -> HandlerError {
    Status::invalid_argument(cause.to_string()).into()
}

/// For `map_err`.
pub(super) fn too_large(what: &str) -> impl FnOnce(Exceeded) -> HandlerError {
    move |exceeded| invalid(format_args!("{what} is too large: {exceeded}"))
}

/// Whether `name` can be that of a workspace, a template or a sandbox. `what` says which, for the error.
pub fn check_name(limits: &Limits, what: &str, name: &str) -> Result<(), String> {
    limits.check(NAME_BYTES, name.len()).map_err(|exceeded| format!("the {what}'s name is too long: {exceeded}"))?;
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    if name.split('-').all(is_word) {
        return Ok(());
    }
    Err(format!("{name:?} cannot name a {what}: use a to z and digits, with single hyphens between them"))
}

impl GatewayState {
    pub(super) fn validate_name(&self, what: &str, name: &str) -> Result<()> {
        check_name(&self.limits, what, name).map_err(invalid)
    }

    /// A sandbox's name, or nothing for the whole workspace.
    pub(super) fn validate_scope(&self, sandbox: &str) -> Result<()> {
        if sandbox.is_empty() { Ok(()) } else { self.validate_name("sandbox", sandbox) }
    }

    pub(super) fn validate_text(&self, what: &str, text: &str) -> Result<()> {
        self.limits.check(TEXT_BYTES, text.len()).map_err(too_large(what))?;
        if text.contains(char::is_control) {
            return Err(invalid(format_args!("{what} must not hold control characters")));
        }
        Ok(())
    }

    /// How many entries a page gets.
    pub(super) fn page_size(&self, after: &str, requested: u32) -> Result<u32> {
        self.validate_text("`after`", after)?;
        let most = self.limits.get(PAGE).try_into().unwrap_or(u32::MAX);
        Ok(if requested == 0 { DEFAULT_PAGE_SIZE } else { requested.min(most) })
    }

    /// The database's own words go to the operator, and never to a caller.
    pub(super) fn error_status(&self, refusal: impl Into<HandlerError>) -> Status {
        match refusal.into() {
            HandlerError::Status(status) => status,
            HandlerError::Store(error @ FleetError::NotFound(..)) => Status::not_found(error.to_string()),
            HandlerError::Store(error @ FleetError::AlreadyExists(..)) => Status::already_exists(error.to_string()),
            HandlerError::Store(error @ FleetError::Conflict(_)) => Status::failed_precondition(error.to_string()),
            HandlerError::Store(error @ FleetError::LimitExceeded(_)) => Status::resource_exhausted(error.to_string()),
            HandlerError::Store(FleetError::Store(error)) => {
                let mut warned = lock(&self.last_warning);
                if warned.is_none_or(|when| when.elapsed() >= WARNING_INTERVAL) {
                    *warned = Some(Instant::now());
                    (self.warn)(&error.to_string());
                }
                Status::unavailable("the gateway cannot use its store just now")
            }
        }
    }
}

/// A page's `next`: the key of its last entry, if it is full.
pub(super) fn next_cursor<T, K: Default>(entries: &[T], size: u32, key: impl Fn(&T) -> K) -> K {
    entries.last().filter(|_| entries.len() >= size as usize).map(key).unwrap_or_default()
}

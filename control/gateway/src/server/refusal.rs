//! The checks on a request's fields, and how any failure is told to the caller.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use weir_limits::gateway::{NAME_BYTES, PAGE, TEXT_BYTES};
use weir_limits::{Exceeded, Limits};
use weir_store::fleet::FleetError;

use super::Shared;
use crate::lock;

const DEFAULT_PAGE: u32 = 100;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) type Result<T, E = Refusal> = std::result::Result<T, E>;

pub(super) enum Refusal {
    Said(Status),
    Fleet(FleetError),
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Said(status)
    }
}

impl From<FleetError> for Refusal {
    fn from(error: FleetError) -> Self {
        Self::Fleet(error)
    }
}

pub(super) fn invalid(cause: impl ToString) -> Refusal {
    Status::invalid_argument(cause.to_string()).into()
}

/// For `map_err`.
pub(super) fn too_large(what: &str) -> impl FnOnce(Exceeded) -> Refusal {
    move |past| invalid(format_args!("{what} is too large: {past}"))
}

/// Whether `name` can be that of a workspace, a template or a sandbox. `what` says which, for the error.
pub fn check_name(limits: &Limits, what: &str, name: &str) -> Result<(), String> {
    limits.check(NAME_BYTES, name.len()).map_err(|past| format!("the {what}'s name is too long: {past}"))?;
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    if name.split('-').all(is_word) {
        return Ok(());
    }
    Err(format!("{name:?} cannot name a {what}: use a to z and digits, with single hyphens between them"))
}

impl Shared {
    pub(super) fn name(&self, what: &str, name: &str) -> Result<()> {
        check_name(&self.limits, what, name).map_err(invalid)
    }

    /// A sandbox's name, or nothing for the whole workspace.
    pub(super) fn scope(&self, sandbox: &str) -> Result<()> {
        if sandbox.is_empty() { Ok(()) } else { self.name("sandbox", sandbox) }
    }

    pub(super) fn text(&self, what: &str, text: &str) -> Result<()> {
        self.limits.check(TEXT_BYTES, text.len()).map_err(too_large(what))?;
        if text.contains(char::is_control) {
            return Err(invalid(format_args!("{what} must not hold control characters")));
        }
        Ok(())
    }

    /// How many entries a page gets.
    pub(super) fn page(&self, after: &str, asked: u32) -> Result<u32> {
        self.text("`after`", after)?;
        let most = self.limits.get(PAGE).try_into().unwrap_or(u32::MAX);
        Ok(if asked == 0 { DEFAULT_PAGE } else { asked.min(most) })
    }

    /// The database's own words go to the operator, and never to a caller.
    pub(super) fn status(&self, refusal: impl Into<Refusal>) -> Status {
        match refusal.into() {
            Refusal::Said(status) => status,
            Refusal::Fleet(error @ FleetError::Missing(..)) => Status::not_found(error.to_string()),
            Refusal::Fleet(error @ FleetError::Exists(..)) => Status::already_exists(error.to_string()),
            Refusal::Fleet(error @ FleetError::Conflict(_)) => Status::failed_precondition(error.to_string()),
            Refusal::Fleet(error @ FleetError::Full(_)) => Status::resource_exhausted(error.to_string()),
            Refusal::Fleet(FleetError::Store(error)) => {
                let mut warned = lock(&self.warned);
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
pub(super) fn next<T, K: Default>(entries: &[T], size: u32, key: impl Fn(&T) -> K) -> K {
    entries.last().filter(|_| entries.len() >= size as usize).map(key).unwrap_or_default()
}

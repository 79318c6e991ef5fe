//! This module has the notions of time that the gateway and its supervisors must agree on.

use std::time::{Duration, SystemTime};

/// A supervisor reports its status at this interval when nothing has changed.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// A running sandbox is listed as unreachable once it has missed this many heartbeats.
const MAX_MISSED_HEARTBEATS: u64 = 3;

/// Returns the current time in milliseconds since the Unix epoch, which is how the API represents
/// times.
pub(crate) fn now_millis() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Returns the time since which a running sandbox must have reported in order to count as
/// reachable.
pub(crate) fn liveness_cutoff() -> u64 {
    now_millis().saturating_sub(MAX_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL.as_secs() * 1000)
}

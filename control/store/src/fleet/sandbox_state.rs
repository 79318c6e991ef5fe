//! This module names the two sandbox states that queries filter on. The numbers are those of
//! `State` in `gateway.proto`.

/// The sandbox's supervisor last reported that it was running.
pub(super) const STATE_RUNNING: i64 = 1;
/// The sandbox has finished, and will not start again.
pub(super) const STATE_ENDED: i64 = 4;

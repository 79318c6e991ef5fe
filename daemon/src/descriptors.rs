//! This module lowers connection limits so that they fit the process's file descriptor limit
//! (`RLIMIT_NOFILE`).

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weir_limits::delegate::STORE_CONNECTIONS;
use weir_limits::egress::{CONNECTION_WAITERS, CONNECTIONS, IDLE_UPSTREAMS};
use weir_limits::{Layer, Settings, gateway, http2};

use crate::error::DaemonError;
use crate::report::Reporter;

/// The descriptors that a supervisor reserves for listeners, files, pipes, look-ups and clients of
/// the admin port.
const SUPERVISOR_RESERVED: u64 = 96;
/// The descriptors that a gateway reserves for everything except connections to clients and to the
/// store.
const GATEWAY_RESERVED: u64 = 64;

/// Returns `settings` with the supervisor's connection limits lowered to fit the hard descriptor
/// limit.
///
/// Each proxied connection needs two descriptors, and an HTTP/2 stream may need one.
pub fn fit_supervisor(settings: &Settings) -> Result<Settings, DaemonError> {
    let mut fitted = settings.clone();
    let Some(hard_limit) = getrlimit(Resource::Nofile).maximum else {
        return Ok(fitted);
    };

    // Each limit in turn gets at most 1/divisor of the descriptors that remain.
    let mut remaining = hard_limit.saturating_sub(SUPERVISOR_RESERVED);
    for (limit, divisor) in [
        (IDLE_UPSTREAMS, 8),
        (CONNECTION_WAITERS, 8),
        (http2::STREAMS, 4),
        (CONNECTIONS, 2),
    ] {
        let share = remaining / divisor;
        if settings.get(limit) > share {
            let action = format!("work with only {hard_limit} descriptors (ulimit -Hn)");
            fitted
                .set_value(Layer::Platform, limit, share)
                .map_err(DaemonError::cannot(action))?;
        }
        remaining -= fitted.get(limit);
    }
    Ok(fitted)
}

/// Raises the descriptor limit, and returns `settings` with the gateway's connection limit lowered
/// to fit it.
pub fn fit_gateway(settings: &Settings, reporter: &Reporter) -> Result<Settings, DaemonError> {
    let hard_limit = raise_soft_limit()?.unwrap_or(u64::MAX);
    let available =
        hard_limit.saturating_sub(GATEWAY_RESERVED + 2 * settings.get(STORE_CONNECTIONS));

    let mut fitted = settings.clone();
    if available < settings.get(gateway::CONNECTIONS) {
        fitted
            .set_value(Layer::Platform, gateway::CONNECTIONS, available)
            .map_err(DaemonError::cannot("work with so few descriptors"))?;
        let id = gateway::CONNECTIONS.id();
        reporter.note(format_args!(
            "{id} is lowered to {available}, to fit the descriptor limit (ulimit -Hn)"
        ));
    }
    Ok(fitted)
}

/// Raises the soft descriptor limit to the hard limit, and returns that limit. `None` means that it
/// is unlimited.
pub(crate) fn raise_soft_limit() -> Result<Option<u64>, DaemonError> {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: hard_limit,
            maximum: hard_limit,
        },
    )
    .map_err(DaemonError::cannot("raise the descriptor limit"))?;
    Ok(hard_limit)
}

//! Fitting the budgets of connections to the descriptors that the process may have.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weir_limits::delegate::STORE_CONNECTIONS;
use weir_limits::egress::{CONNECTION_WAITERS, CONNECTIONS, IDLE_UPSTREAMS};
use weir_limits::{Layer, Settings, gateway, http2};

use crate::{CliError, note};

/// A supervisor's for everything but connections: listeners, files, pipes, look-ups and the admin listener's clients.
const SUPERVISORS_OTHERS: u64 = 96;
/// A gateway's for everything but connections, to clients or to the store.
const GATEWAYS_OTHERS: u64 = 64;

/// Lowers the connection budgets to what the hard descriptor limit can hold: each connection needs two, and
/// an HTTP/2 stream may need one.
pub(crate) fn fit_supervisor(settings: &Settings) -> Result<Settings, CliError> {
    let mut fitted = settings.clone();
    let Some(descriptors) = getrlimit(Resource::Nofile).maximum else { return Ok(fitted) };
    let mut left = descriptors.saturating_sub(SUPERVISORS_OTHERS);
    for (limit, divisor) in [(IDLE_UPSTREAMS, 8), (CONNECTION_WAITERS, 8), (http2::STREAMS, 4), (CONNECTIONS, 2)] {
        if settings.get(limit) > left / divisor {
            let lowered = fitted.set_value(Layer::Platform, limit, left / divisor);
            lowered.map_err(CliError::cannot(format!("work with only {descriptors} descriptors (ulimit -Hn)")))?;
        }
        left -= fitted.get(limit);
    }
    Ok(fitted)
}

/// Raises the descriptor limit, and lowers the connection budget to what that can hold.
pub(crate) fn fit_gateway(settings: &Settings) -> Result<Settings, CliError> {
    let (mut fitted, most) = (settings.clone(), getrlimit(Resource::Nofile).maximum);
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .map_err(CliError::cannot("raise the descriptor limit"))?;
    let room = most.unwrap_or(u64::MAX).saturating_sub(GATEWAYS_OTHERS + 2 * settings.get(STORE_CONNECTIONS));
    if room < settings.get(gateway::CONNECTIONS) {
        fitted
            .set_value(Layer::Platform, gateway::CONNECTIONS, room)
            .map_err(CliError::cannot("work with so few descriptors"))?;
        note(format_args!(
            "{} is lowered to {room}, to fit the descriptor limit (ulimit -Hn)",
            gateway::CONNECTIONS.id()
        ));
    }
    Ok(fitted)
}

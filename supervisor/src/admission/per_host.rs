//! This module keeps any one host from taking more than its share of the connection budget.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use weir_l7::Host;
use weir_limits::egress::{CONNECTIONS, DESTINATION_SHARE};
use weir_limits::{Exceeded, Limits, lock};

/// Counts the open connections to each host. All ports of a host count together.
pub(super) struct PerHostCounter {
    limits: Limits,
    counts: Mutex<HashMap<Host, u64>>,
}

/// Counts one connection against its host until it is dropped.
pub(crate) struct HostPermit {
    counter: Arc<PerHostCounter>,
    host: Host,
}

impl PerHostCounter {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            counts: Mutex::default(),
        }
    }

    /// Counts one more connection to `host`.
    ///
    /// If that exceeds the host's share, `evict_idle` is called. It returns whether it has closed
    /// another connection to the host, in which case the new one is admitted.
    pub(super) fn acquire(
        self: &Arc<Self>,
        host: &Host,
        evict_idle: impl FnOnce() -> bool,
    ) -> Result<HostPermit, Exceeded> {
        let mut counts = lock(&self.counts);
        let count = counts.get(host).map_or(1, |count| count + 1);

        // A host may always have one connection, however small its share is.
        if count > 1 {
            let percent = (count * 100).div_ceil(self.limits.get(CONNECTIONS));
            let max_percent = self.limits.get(DESTINATION_SHARE);
            if let Err(exceeded) = self
                .limits
                .check_within(DESTINATION_SHARE, percent, max_percent)
                && !evict_idle()
            {
                return Err(exceeded);
            }
        }

        counts.insert(host.clone(), count);
        Ok(HostPermit {
            counter: Arc::clone(self),
            host: host.clone(),
        })
    }
}

impl Drop for HostPermit {
    fn drop(&mut self) {
        let mut counts = lock(&self.counter.counts);
        match counts.get_mut(&self.host) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                counts.remove(&self.host);
            }
        }
    }
}

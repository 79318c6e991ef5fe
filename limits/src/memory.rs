//! The memory ceiling, as a sum of pools.

use crate::settings::Settings;
use crate::table::{KIB, Kind, Limit, MIB, egress};

/// Code, an ordinary policy, and every cache at its ceiling.
const BASE: u64 = 24 * MIB;

/// What one side of a connection holds without borrowing: a partial TLS record, an opened one, a small buffer each
/// way, and its own state.
const SIDE: u64 = 48 * KIB;

/// One term of the memory ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// A pool's id, or `base` or `connections`.
    pub name: &'static str,
    /// The most that it holds.
    pub bytes: u64,
}

impl Settings {
    /// The terms whose sum is [`Settings::worst_case_memory_bytes`].
    pub fn memory(&self) -> Vec<Term> {
        let sides = 2 * self.get(egress::CONNECTIONS) + self.get(egress::IDLE_UPSTREAMS);
        let pools = Limit::all().filter(|limit| limit.row().kind == Kind::Pool);
        [Term { name: "base", bytes: BASE }, Term { name: "connections", bytes: sides * SIDE }]
            .into_iter()
            .chain(pools.map(|pool| Term { name: pool.id(), bytes: self.get(pool) }))
            .collect()
    }

    /// What the supervisor holds with every budget full. The kernel's socket buffers come on top.
    pub fn worst_case_memory_bytes(&self) -> u64 {
        self.memory().iter().map(|term| term.bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layer;

    #[test]
    fn the_ceiling_follows_the_settings() {
        let mut settings = Settings::default();
        let before = settings.worst_case_memory_bytes();
        assert!(before <= 768 * MIB);
        settings.set(Layer::Policy, "egress.connections", "1024").unwrap();
        settings.set(Layer::Policy, "memory.streams", "90MiB").unwrap();
        assert_eq!(before - settings.worst_case_memory_bytes(), 96 * MIB + 6 * MIB);
    }
}

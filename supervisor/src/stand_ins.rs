//! The addresses that the sandbox is given for names. They mean nothing outside it, and lead back to the name.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::egress::{ALLOWED_NAMES, DENIED_NAMES};
use weir_limits::{Exceeded, Limits};

use crate::lock;

/// The two halves of 198.18.0.0/15, the range set aside for benchmarks.
const ALLOWED_RANGE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const DENIED_RANGE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

pub(crate) struct StandIns {
    limits: Limits,
    state: Mutex<State>,
}

/// A client may keep an address for as long as it likes, so only a denied name ever loses its own. The name that
/// takes it over is denied too, and a late connection is refused either way.
struct State {
    allowed: HashMap<Host, Ipv4Addr>,
    denied: LruCache<Host, Ipv4Addr>,
    names: HashMap<Ipv4Addr, Host>,
}

impl StandIns {
    pub(crate) fn new(limits: &Limits) -> Self {
        let state = State { allowed: HashMap::new(), denied: LruCache::unbounded(), names: HashMap::new() };
        Self { limits: limits.clone(), state: Mutex::new(state) }
    }

    pub(crate) fn allowed(&self, name: &Host) -> Result<Ipv4Addr, Exceeded> {
        let mut state = lock(&self.state);
        if let Some(address) = state.allowed.get(name) {
            return Ok(*address);
        }
        self.limits.check(ALLOWED_NAMES, state.allowed.len() + 1)?;
        let address = nth(ALLOWED_RANGE, state.allowed.len());
        state.allowed.insert(name.clone(), address);
        state.names.insert(address, name.clone());
        self.limits.level(ALLOWED_NAMES, state.allowed.len());
        Ok(address)
    }

    pub(crate) fn denied(&self, name: &Host) -> Ipv4Addr {
        let mut state = lock(&self.state);
        if let Some(address) = state.denied.get(name) {
            return *address;
        }
        let (fresh, full) =
            (nth(DENIED_RANGE, state.denied.len()), self.limits.check(DENIED_NAMES, state.denied.len() + 1));
        let address = full.err().and_then(|_| state.denied.pop_lru()).map_or(fresh, |(_, recycled)| recycled);
        state.denied.put(name.clone(), address);
        state.names.insert(address, name.clone());
        self.limits.level(DENIED_NAMES, state.denied.len());
        address
    }

    /// Asked for in this order, a new table gives each the address that it has here.
    pub(crate) fn allowed_names(&self) -> Vec<Host> {
        let mut names: Vec<_> =
            lock(&self.state).allowed.iter().map(|(name, address)| (*address, name.clone())).collect();
        names.sort_by_key(|(address, _)| *address);
        names.into_iter().map(|(_, name)| name).collect()
    }

    /// The name that this address stands for.
    pub(crate) fn name(&self, address: IpAddr) -> Option<Host> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        lock(&self.state).names.get(&address).cloned()
    }
}

/// The limits' ceilings keep `n` inside a /16.
fn nth(first: Ipv4Addr, n: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + u32::from(u16::try_from(n).unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(n: u32) -> Host {
        Host::parse(&format!("h{n}.test")).unwrap()
    }

    #[test]
    fn allowed_names_keep_their_stand_ins_until_none_are_left() {
        let stand_ins = StandIns::new(&Limits::default());
        let addresses: Vec<_> = (0..8192).map(|n| stand_ins.allowed(&host(n)).unwrap()).collect();
        assert_eq!(stand_ins.allowed(&host(8192)).unwrap_err().limit(), ALLOWED_NAMES);
        for (n, address) in (0..).zip(addresses) {
            assert_eq!((stand_ins.allowed(&host(n)), stand_ins.name(address.into())), (Ok(address), Some(host(n))));
        }
    }

    #[test]
    fn denied_names_recycle_their_own_range() {
        let stand_ins = StandIns::new(&Limits::default());
        let kept = stand_ins.allowed(&host(9999)).unwrap();
        let first = stand_ins.denied(&host(0));
        assert!((1..1024).all(|n| stand_ins.denied(&host(n)) != first));
        assert_eq!(stand_ins.denied(&host(1024)), first);
        assert_eq!(stand_ins.name(first.into()), Some(host(1024)));
        assert_eq!(stand_ins.name(kept.into()), Some(host(9999)));
    }
}

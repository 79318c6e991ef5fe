//! The addresses of denied names, at which a client reads why it is refused.
//!
//! The sandbox can ask for any number of these, so they go round their half of the range. On the first lap an address
//! has had one name, and works if the policy comes to allow that name. On later laps it never opens a connection.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::DENIED_NAMES;

use super::FakeIpLookup;

pub(super) struct DeniedNames {
    limits: Limits,
    addresses: LruCache<Host, Ipv4Addr>,
    entries: HashMap<Ipv4Addr, DeniedEntry>,
    range: RangeInclusive<u32>,
    next: u32,
    /// Whether the next address may have had another name.
    is_reusing: bool,
}

struct DeniedEntry {
    name: Host,
    is_reused: bool,
}

impl DeniedNames {
    pub(super) fn new(limits: &Limits) -> Self {
        let (addresses, entries) = (LruCache::unbounded(), HashMap::new());
        Self { limits: limits.clone(), addresses, entries, range: 0..=0, next: 0, is_reusing: true }
    }

    /// Takes new addresses from `range`, which may have been used before.
    pub(super) fn set_range(&mut self, range: RangeInclusive<u32>, was_used: bool) {
        self.next = *range.start();
        self.range = range;
        self.is_reusing = was_used;
    }

    /// Gives `name` the address that it has, or else the next that is not `taken` by an allowed name.
    pub(super) fn assign(&mut self, name: &Host, is_taken: impl Fn(Ipv4Addr) -> bool) -> Option<Ipv4Addr> {
        if let Some(address) = self.addresses.get(name) {
            return Some(*address);
        }
        let address = self.range.clone().map(|_| self.advance()).find(|address| !is_taken(*address))?;
        let entry = DeniedEntry { name: name.clone(), is_reused: self.is_reusing };
        if let Some(previous) = self.entries.insert(address, entry) {
            self.addresses.pop(&previous.name);
        }
        self.addresses.put(name.clone(), address);
        while self.limits.check(DENIED_NAMES, self.addresses.len()).is_err() {
            let (_, oldest) = self.addresses.pop_lru()?;
            self.entries.remove(&oldest);
        }
        self.limits.level(DENIED_NAMES, self.addresses.len());
        Some(address)
    }

    pub(super) fn lookup(&self, address: Ipv4Addr) -> Option<FakeIpLookup> {
        let DeniedEntry { name, is_reused } = self.entries.get(&address)?;
        Some(if *is_reused { FakeIpLookup::Ambiguous(name.clone()) } else { FakeIpLookup::Name(name.clone()) })
    }

    fn advance(&mut self) -> Ipv4Addr {
        if self.next > *self.range.end() {
            self.next = *self.range.start();
            self.is_reusing = true;
        }
        self.next += 1;
        Ipv4Addr::from_bits(self.next - 1)
    }
}

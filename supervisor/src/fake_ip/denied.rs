//! This module assigns fake IPs to the names that the policy denies, so that a client can connect
//! and be told why.
//!
//! The sandbox can ask for any number of such names, so their addresses wrap around their half of
//! the range. Until the first wrap, an address has had only one name, and works if the policy comes
//! to allow that name. After it, an address never opens a connection.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::DENIED_NAMES;

use super::types::FakeIpLookup;

/// The most recently denied names, and their addresses.
pub(super) struct DeniedNames {
    limits: Limits,
    addresses: LruCache<Host, Ipv4Addr>,
    entries: HashMap<Ipv4Addr, DeniedEntry>,
    range: RangeInclusive<u32>,
    /// The address to hand out next.
    next: u32,
    /// Whether that address may have belonged to another name.
    is_reusing: bool,
}

struct DeniedEntry {
    name: Host,
    /// Whether the address may have belonged to another name before this one.
    is_reused: bool,
}

impl DeniedNames {
    /// Creates an empty set of names. [`DeniedNames::set_range`] must be called before any address
    /// is assigned.
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            addresses: LruCache::unbounded(),
            entries: HashMap::new(),
            range: 0..=0,
            next: 0,
            is_reusing: true,
        }
    }

    /// Makes new addresses come from `range`. `was_used` says whether any of them may have been
    /// handed out before.
    pub(super) fn set_range(&mut self, range: RangeInclusive<u32>, was_used: bool) {
        self.next = *range.start();
        self.range = range;
        self.is_reusing = was_used;
    }

    /// Returns the address of `name`, and assigns a new one if it has none.
    ///
    /// `is_taken` says whether an allowed name has an address, which can happen after the range has
    /// changed.
    pub(super) fn assign(
        &mut self,
        name: &Host,
        is_taken: impl Fn(Ipv4Addr) -> bool,
    ) -> Option<Ipv4Addr> {
        if let Some(address) = self.addresses.get(name) {
            return Some(*address);
        }

        let address = self.next_free(is_taken)?;
        let entry = DeniedEntry {
            name: name.clone(),
            is_reused: self.is_reusing,
        };
        if let Some(previous) = self.entries.insert(address, entry) {
            self.addresses.pop(&previous.name);
        }
        self.addresses.put(name.clone(), address);

        while self
            .limits
            .check(DENIED_NAMES, self.addresses.len())
            .is_err()
        {
            let (_name, oldest_address) = self.addresses.pop_lru()?;
            self.entries.remove(&oldest_address);
        }
        self.limits.level(DENIED_NAMES, self.addresses.len());
        Some(address)
    }

    /// Returns what `address` stands for, or `None` if no denied name has it now.
    pub(super) fn lookup(&self, address: Ipv4Addr) -> Option<FakeIpLookup> {
        let entry = self.entries.get(&address)?;
        let name = entry.name.clone();
        Some(if entry.is_reused {
            FakeIpLookup::Ambiguous(name)
        } else {
            FakeIpLookup::Name(name)
        })
    }

    /// Advances to the next address that is not taken. It gives up after one whole pass over the
    /// range.
    fn next_free(&mut self, is_taken: impl Fn(Ipv4Addr) -> bool) -> Option<Ipv4Addr> {
        for _ in self.range.clone() {
            if self.next > *self.range.end() {
                self.next = *self.range.start();
                self.is_reusing = true;
            }
            let address = Ipv4Addr::from_bits(self.next);
            self.next += 1;
            if !is_taken(address) {
                return Some(address);
            }
        }
        None
    }
}

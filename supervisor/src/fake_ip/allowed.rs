//! This module assigns fake IPs to the names that the policy allows. Each address is handed out
//! only once.
//!
//! A fake IP is the address that the sandbox's name server answers with, and that maps back to the
//! name when a client connects.
//!
//! A wildcard lets the sandbox ask for any number of names. So names are grouped by the pattern
//! that allows them, and a full table evicts from the largest group. A pattern that floods the
//! table thus ends up evicting its own names, and no wildcard can use up the range.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::ALLOWED_NAMES;
use weir_net::FakeIpRange;

use super::format::JournalLine;
use super::range_set::RangeSet;
use super::types::WildcardPattern;

/// The allowed names that have an address now.
pub(super) struct AllowedNames {
    limits: Limits,
    /// Every address that a client may ever have been given, whether for an allowed name or a
    /// denied one.
    pub(super) used: RangeSet,
    addresses: HashMap<Host, Ipv4Addr>,
    entries: HashMap<Ipv4Addr, AllowedEntry>,
    /// The key is `None` for the names that the policy lists exactly, which form one group.
    groups: HashMap<WildcardPattern, PatternGroup>,
}

struct AllowedEntry {
    name: Host,
    pattern: WildcardPattern,
}

/// The addresses of the names that one pattern allows.
struct PatternGroup {
    by_last_use: LruCache<Ipv4Addr, ()>,
    /// The number of addresses that the pattern has been assigned, including those that were
    /// evicted since.
    assigned_count: u32,
}

impl AllowedNames {
    /// Creates an empty set of names.
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            used: RangeSet::default(),
            addresses: HashMap::new(),
            entries: HashMap::new(),
            groups: HashMap::new(),
        }
    }

    /// Returns the address of `name`, and assigns a new one if it has none. Calls `on_change` for
    /// each change.
    ///
    /// Returns `None` if the range, or the pattern's share of it, is used up.
    pub(super) fn assign(
        &mut self,
        name: &Host,
        pattern: &WildcardPattern,
        range: FakeIpRange,
        mut on_change: impl FnMut(JournalLine),
    ) -> Option<Ipv4Addr> {
        if let Some(&address) = self.addresses.get(name) {
            if self
                .entries
                .get(&address)
                .is_some_and(|entry| entry.pattern != *pattern)
            {
                // A reload has moved the name to another pattern.
                self.remove(address);
                self.insert(address, name, pattern);
            }
            self.touch(address);
            return Some(address);
        }

        // The lower half of the range is for allowed names, and the upper half for denied ones.
        let half = range.lower_half();
        let next = self.used.first_missing(&half)?;
        // A wildcard never takes more addresses than it leaves, so it cannot use up the range.
        let assigned_count = self
            .groups
            .get(pattern)
            .map_or(0, |group| group.assigned_count);
        let remaining = half.end() - next;
        if pattern.is_some() && assigned_count >= remaining {
            return None;
        }

        let address = Ipv4Addr::from_bits(next);
        while let Some(evicted) = self.evict_if_full() {
            on_change(JournalLine::Free(evicted));
        }
        self.insert(address, name, pattern);
        on_change(JournalLine::Name {
            address,
            name: name.clone(),
            pattern: pattern.clone(),
        });
        Some(address)
    }

    /// Returns the name that has `address`, and marks it as the most recently used of its pattern.
    pub(super) fn touch(&mut self, address: Ipv4Addr) -> Option<Host> {
        let entry = self.entries.get(&address)?;
        self.groups
            .get_mut(&entry.pattern)?
            .by_last_use
            .promote(&address);
        Some(entry.name.clone())
    }

    /// Returns whether an allowed name has `address` now.
    pub(super) fn contains(&self, address: Ipv4Addr) -> bool {
        self.entries.contains_key(&address)
    }

    /// Returns the lines that rebuild this table when they are replayed.
    pub(super) fn snapshot(&self) -> Vec<JournalLine> {
        let mut lines: Vec<_> = self.used.iter().map(JournalLine::Used).collect();
        // The least recently used names come first, so that replaying them restores their order.
        for (&address, ()) in self
            .groups
            .values()
            .flat_map(|group| group.by_last_use.iter().rev())
        {
            if let Some(AllowedEntry { name, pattern }) = self.entries.get(&address) {
                lines.push(JournalLine::Name {
                    address,
                    name: name.clone(),
                    pattern: pattern.clone(),
                });
            }
        }
        lines
    }

    /// Applies one saved line, or returns `false` if it contradicts the lines before it.
    pub(super) fn replay(&mut self, line: JournalLine) -> bool {
        match line {
            JournalLine::Used(range) => self.used.insert(range),
            JournalLine::Free(address) => self.remove(address),
            JournalLine::Name { address, name, .. }
                if self.contains(address) || self.addresses.contains_key(&name) =>
            {
                return false;
            }
            JournalLine::Name {
                address,
                name,
                pattern,
            } => {
                while self.evict_if_full().is_some() {}
                self.insert(address, &name, &pattern);
            }
        }
        true
    }

    /// If the table is full, evicts the least recently used name of the largest group, and returns
    /// its address.
    fn evict_if_full(&mut self) -> Option<Ipv4Addr> {
        if self
            .limits
            .check(ALLOWED_NAMES, self.entries.len() + 1)
            .is_ok()
        {
            return None;
        }
        // In a tie, a wildcard loses a name before the exactly listed names do.
        let (_, largest) = self
            .groups
            .iter()
            .max_by_key(|(pattern, group)| (group.by_last_use.len(), pattern.is_some()))?;
        let (&address, ()) = largest.by_last_use.peek_lru()?;
        self.remove(address);
        Some(address)
    }

    fn insert(&mut self, address: Ipv4Addr, name: &Host, pattern: &WildcardPattern) {
        // All entries of a group share one allocation for their pattern.
        let pattern = match self.groups.get_key_value(pattern) {
            Some((shared, _group)) => shared.clone(),
            None => pattern.clone(),
        };
        let new_group = || PatternGroup {
            by_last_use: LruCache::unbounded(),
            assigned_count: 0,
        };
        let group = self.groups.entry(pattern.clone()).or_insert_with(new_group);
        group.by_last_use.put(address, ());
        group.assigned_count = group.assigned_count.saturating_add(1);

        self.used.insert(address.to_bits()..=address.to_bits());
        self.addresses.insert(name.clone(), address);
        self.entries.insert(
            address,
            AllowedEntry {
                name: name.clone(),
                pattern,
            },
        );
        self.limits.level(ALLOWED_NAMES, self.entries.len());
    }

    fn remove(&mut self, address: Ipv4Addr) {
        let Some(AllowedEntry { name, pattern }) = self.entries.remove(&address) else {
            return;
        };
        self.addresses.remove(&name);
        if let Some(group) = self.groups.get_mut(&pattern) {
            group.by_last_use.pop(&address);
            if group.by_last_use.is_empty() {
                self.groups.remove(&pattern);
            }
        }
    }
}

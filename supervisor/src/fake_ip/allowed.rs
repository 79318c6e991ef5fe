//! The addresses of allowed names, each of which is handed out only once.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::ALLOWED_NAMES;
use weir_net::FakeIpRange;

use super::journal::JournalLine;
use super::spans::RangeSet;

/// The wildcard that allows a name, or `None` for all the names that the policy lists exactly.
pub(crate) type WildcardPattern = Option<Arc<str>>;

pub(super) struct AllowedNames {
    limits: Limits,
    /// Every address that a client may ever have been given, for an allowed name or a denied one.
    pub(super) used: RangeSet,
    addresses: HashMap<Host, Ipv4Addr>,
    entries: HashMap<Ipv4Addr, AllowedEntry>,
    groups: HashMap<WildcardPattern, PatternGroup>,
}

struct AllowedEntry {
    name: Host,
    pattern: WildcardPattern,
}

/// The names of one pattern.
struct PatternGroup {
    by_use: LruCache<Ipv4Addr, ()>,
    /// How many addresses the pattern has taken, those that it has lost included.
    taken: u32,
}

impl AllowedNames {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            used: RangeSet::default(),
            addresses: HashMap::new(),
            entries: HashMap::new(),
            groups: HashMap::new(),
        }
    }

    /// Gives `name` the address that it has, or else a new one. `changed` hears of each change to the table.
    pub(super) fn assign(
        &mut self,
        name: &Host,
        pattern: &WildcardPattern,
        range: FakeIpRange,
        mut on_change: impl FnMut(JournalLine),
    ) -> Option<Ipv4Addr> {
        if let Some(&address) = self.addresses.get(name) {
            if self.entries.get(&address).is_some_and(|entry| entry.pattern != *pattern) {
                // A reload has moved it to another pattern.
                self.remove(address);
                self.insert(address, name, pattern);
            }
            self.touch(address);
            return Some(address);
        }

        let half = range.lower_half();
        let next = self.used.first_gap(&half)?;
        // A wildcard never takes more than it leaves, so it can't use up the range.
        let taken = self.groups.get(pattern).map_or(0, |group| group.taken);
        if pattern.is_some() && taken >= half.end() - next {
            return None;
        }
        let address = Ipv4Addr::from_bits(next);
        while let Some(evicted) = self.evict_if_full() {
            on_change(JournalLine::Free(evicted));
        }
        self.insert(address, name, pattern);
        on_change(JournalLine::Name { address, name: name.clone(), pattern: pattern.clone() });
        Some(address)
    }

    /// The name that has `address`, which thereby becomes the most recently used of its pattern.
    pub(super) fn touch(&mut self, address: Ipv4Addr) -> Option<Host> {
        let entry = self.entries.get(&address)?;
        self.groups.get_mut(&entry.pattern)?.by_use.promote(&address);
        Some(entry.name.clone())
    }

    pub(super) fn contains(&self, address: Ipv4Addr) -> bool {
        self.entries.contains_key(&address)
    }

    /// The lines that rebuild the table when they are replayed.
    pub(super) fn snapshot(&self) -> Vec<JournalLine> {
        let mut lines: Vec<_> = self.used.iter().map(JournalLine::Used).collect();
        for (&address, ()) in self.groups.values().flat_map(|group| group.by_use.iter().rev()) {
            if let Some(AllowedEntry { name, pattern }) = self.entries.get(&address) {
                lines.push(JournalLine::Name { address, name: name.clone(), pattern: pattern.clone() });
            }
        }
        lines
    }

    /// Applies one saved line. It is `false` if the line contradicts those before it.
    pub(super) fn replay(&mut self, line: JournalLine) -> bool {
        match line {
            JournalLine::Used(span) => self.used.insert(span),
            JournalLine::Free(address) => self.remove(address),
            JournalLine::Name { address, name, .. } if self.contains(address) || self.addresses.contains_key(&name) => {
                return false;
            }
            JournalLine::Name { address, name, pattern } => {
                while self.evict_if_full().is_some() {}
                self.insert(address, &name, &pattern);
            }
        }
        true
    }

    /// If the table is full, drops the least recently used name of the pattern that has the most.
    fn evict_if_full(&mut self) -> Option<Ipv4Addr> {
        self.limits.check(ALLOWED_NAMES, self.entries.len() + 1).err()?;
        let (_, largest) = self.groups.iter().max_by_key(|(pattern, group)| (group.by_use.len(), pattern.is_some()))?;
        let (&address, ()) = largest.by_use.peek_lru()?;
        self.remove(address);
        Some(address)
    }

    fn insert(&mut self, address: Ipv4Addr, name: &Host, pattern: &WildcardPattern) {
        // Entries share their group's copy of the pattern.
        let pattern = self.groups.get_key_value(pattern).map_or(pattern, |(shared, _)| shared).clone();
        let group = self
            .groups
            .entry(pattern.clone())
            .or_insert_with(|| PatternGroup { by_use: LruCache::unbounded(), taken: 0 });
        group.by_use.put(address, ());
        group.taken = group.taken.saturating_add(1);
        self.used.insert(address.to_bits()..=address.to_bits());
        self.addresses.insert(name.clone(), address);
        self.entries.insert(address, AllowedEntry { name: name.clone(), pattern });
        self.limits.level(ALLOWED_NAMES, self.entries.len());
    }

    fn remove(&mut self, address: Ipv4Addr) {
        let Some(AllowedEntry { name, pattern }) = self.entries.remove(&address) else { return };
        self.addresses.remove(&name);
        if let Some(group) = self.groups.get_mut(&pattern) {
            group.by_use.pop(&address);
            if group.by_use.is_empty() {
                self.groups.remove(&pattern);
            }
        }
    }
}

//! This module keeps the table of fake IPs.
//!
//! The sandbox's name server answers each name with an address from `fake_ip_range`, which means
//! nothing outside the sandbox. When a client connects to that address, the table maps it back to
//! the name.
//!
//! A client may cache an address for as long as it likes, and a tunnel carries no name that could
//! reveal a mix-up. So an address that has been assigned to one name never opens a connection to
//! another.

mod allowed;
mod denied;
mod format;
mod journal;
mod range_set;
#[cfg(test)]
mod tests;
mod types;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::{Arc, Mutex};

use weir_l7::Host;
use weir_limits::{Limits, lock};
use weir_net::FakeIpRange;

use self::allowed::AllowedNames;
use self::denied::DeniedNames;
use self::format::JournalLine;
use self::journal::Journal;
pub(crate) use self::types::{AssignedIp, FakeIpLookup, WildcardPattern};

/// The mapping between names and their fake IPs. Clones share one table.
#[derive(Clone)]
pub(crate) struct FakeIpTable {
    limits: Limits,
    state: Arc<Mutex<TableState>>,
}

struct TableState {
    /// The range that new addresses come from, or `None` until the first one is needed.
    range: Option<FakeIpRange>,
    allowed: AllowedNames,
    denied: DeniedNames,
    /// The file that the allowed names are saved in, if the table is persistent.
    journal: Option<Journal>,
}

impl FakeIpTable {
    /// Creates an empty table that is not saved anywhere.
    pub(crate) fn new(limits: &Limits) -> Self {
        let state = TableState {
            range: None,
            allowed: AllowedNames::new(limits),
            denied: DeniedNames::new(limits),
            journal: None,
        };
        Self {
            limits: limits.clone(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// Returns the address of a name that `pattern` allows, or `None` if the pattern has used up
    /// its share of `range`.
    pub(crate) fn assign_allowed(
        &self,
        name: &Host,
        pattern: &WildcardPattern,
        range: FakeIpRange,
    ) -> Option<AssignedIp> {
        let mut state = lock(&self.state);
        state.set_range(range);

        let TableState {
            allowed, journal, ..
        } = &mut *state;
        let address = allowed.assign(name, pattern, range, |change| {
            if let Some(journal) = journal {
                journal.record(change);
            }
        })?;
        let is_unsaved = journal
            .as_ref()
            .is_some_and(|journal| journal.is_unsaved(address));
        Some(AssignedIp {
            address,
            is_unsaved,
        })
    }

    /// Returns the address of a name that the policy denies. A client that connects to it is told
    /// why it is denied.
    pub(crate) fn assign_denied(&self, name: &Host, range: FakeIpRange) -> Option<Ipv4Addr> {
        let mut state = lock(&self.state);
        state.set_range(range);
        let TableState {
            allowed, denied, ..
        } = &mut *state;
        denied.assign(name, |address| allowed.contains(address))
    }

    /// Returns what `address` stands for. This counts as a use of its name, which delays the name's
    /// eviction.
    pub(crate) fn lookup(&self, address: IpAddr, range: FakeIpRange) -> FakeIpLookup {
        let IpAddr::V4(address) = address.to_canonical() else {
            return FakeIpLookup::Literal;
        };
        let mut state = lock(&self.state);
        if let Some(name) = state.allowed.touch(address) {
            return FakeIpLookup::Name(name);
        }
        if let Some(denied) = state.denied.lookup(address) {
            return denied;
        }
        // An address of an earlier range is still a fake IP.
        let is_fake = range.contains(address) || state.allowed.used.contains(address.to_bits());
        if is_fake {
            FakeIpLookup::Stale
        } else {
            FakeIpLookup::Literal
        }
    }

    /// Returns the table as lines of text, for [`FakeIpTable::restore`].
    pub(crate) fn snapshot(&self) -> Vec<String> {
        let lines = lock(&self.state).allowed.snapshot();
        format::encode(&lines).collect()
    }

    /// Fills a new table from a snapshot.
    pub(crate) fn restore<'a>(&self, lines: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let mut state = lock(&self.state);
        format::parse(lines, |line| state.allowed.replay(line)).map_err(io::Error::other)
    }

    /// Fills a new table from the journal at `path`, if there is one, and saves it there from now
    /// on.
    pub(crate) fn persist_to(&self, path: &Path, range: FakeIpRange) -> io::Result<()> {
        let saved = journal::read(path)?;
        if let Some(text) = &saved {
            self.restore(text.lines())?;
        }

        let mut state = lock(&self.state);
        state.set_range(range);
        state.journal = Some(Journal::new(path, &self.limits));
        drop(state);

        match self.write_journal() {
            // On a full disk, the names that were loaded keep working, and the next new name
            // retries the write.
            Err(_) if saved.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Writes every address that has been assigned so far to the journal, on a file worker.
    pub(crate) async fn save(&self) -> io::Result<()> {
        let table = self.clone();
        // Jobs with the same key run one at a time, so two writes never overlap.
        let job = self
            .limits
            .file_workers()
            .run("fake IPs", move || table.write_journal());
        job.await.map_err(io::Error::other)?
    }

    /// Brings the journal's file up to date. The table is not locked while the file is written.
    fn write_journal(&self) -> io::Result<()> {
        let Some(write) = lock(&self.state).next_journal_write() else {
            return Ok(());
        };
        let outcome = write.run();
        if let Some(journal) = &mut lock(&self.state).journal {
            journal.finish(&write, outcome.is_ok());
        }
        outcome
    }
}

impl TableState {
    /// Makes new addresses come from `range`. Names keep the addresses that they already have.
    fn set_range(&mut self, range: FakeIpRange) {
        if self.range == Some(range) {
            return;
        }
        self.range = Some(range);

        // Denied names are not saved, so their whole half is marked as used: after a restart, any
        // address in it may have belonged to some name.
        let denied_half = range.upper_half();
        let was_used = self.allowed.used.overlaps(&denied_half);
        self.denied.set_range(denied_half.clone(), was_used);
        self.allowed.used.insert(denied_half.clone());
        if let Some(journal) = &mut self.journal {
            journal.record(JournalLine::Used(denied_half));
        }
    }

    fn next_journal_write(&mut self) -> Option<journal::JournalWrite> {
        self.journal
            .as_mut()?
            .next_write(|| self.allowed.snapshot())
    }
}

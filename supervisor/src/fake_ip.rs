//! The fake addresses that the sandbox is given for names. They mean nothing outside it, and lead back to the name.
//!
//! A client may keep an address for as long as it likes, and a tunnel carries no name that could show a mix-up. So
//! an address that has been given to one name never opens a connection to another.

mod allowed;
mod denied;
mod journal;
mod spans;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::{Arc, Mutex};

use weir_l7::Host;
use weir_limits::Limits;
use weir_net::FakeIpRange;

use self::allowed::AllowedNames;
pub(crate) use self::allowed::WildcardPattern;
use self::denied::DeniedNames;
use self::journal::{Journal, JournalLine};
use weir_limits::lock;

/// The table of fake addresses. Clones are the same table.
#[derive(Clone)]
pub(crate) struct FakeIpTable {
    limits: Limits,
    state: Arc<Mutex<TableState>>,
}

struct TableState {
    /// The range that new addresses come from, once one has been needed.
    range: Option<FakeIpRange>,
    allowed: AllowedNames,
    denied: DeniedNames,
    journal: Option<Journal>,
}

/// An allowed name's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AssignedIp {
    pub(crate) address: Ipv4Addr,
    /// Whether [`FakeIpTable::save`] must succeed before a client is told.
    pub(crate) is_unsaved: bool,
}

/// What a client meant by the address that it dialled.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum FakeIpLookup {
    /// The one name that has ever had the address.
    Name(Host),
    /// A denied name that was not the first to have the address. It serves only to explain the refusal.
    Ambiguous(Host),
    /// A fake address that no name has now.
    Stale,
    /// The address is not fake.
    Literal,
}

impl FakeIpTable {
    pub(crate) fn new(limits: &Limits) -> Self {
        let state = TableState {
            range: None,
            allowed: AllowedNames::new(limits),
            denied: DeniedNames::new(limits),
            journal: None,
        };
        Self { limits: limits.clone(), state: Arc::new(Mutex::new(state)) }
    }

    /// The address of a name that `pattern` allows, or `None` if the pattern has used up its part of the range.
    pub(crate) fn assign_allowed(
        &self,
        name: &Host,
        pattern: &WildcardPattern,
        range: FakeIpRange,
    ) -> Option<AssignedIp> {
        let mut state = lock(&self.state);
        state.set_range(range);
        let TableState { allowed, journal, .. } = &mut *state;
        let address = allowed.assign(name, pattern, range, |change| {
            if let Some(journal) = journal {
                journal.record(change);
            }
        })?;
        Some(AssignedIp { address, is_unsaved: journal.as_ref().is_some_and(|journal| journal.is_unsaved(address)) })
    }

    /// The address of a name that the policy does not allow, at which its client can be told so.
    pub(crate) fn assign_denied(&self, name: &Host, range: FakeIpRange) -> Option<Ipv4Addr> {
        let mut state = lock(&self.state);
        state.set_range(range);
        let TableState { allowed, denied, .. } = &mut *state;
        denied.assign(name, |address| allowed.contains(address))
    }

    /// What `address` stands for. Asking counts as a use of its name.
    pub(crate) fn lookup(&self, address: IpAddr, range: FakeIpRange) -> FakeIpLookup {
        let IpAddr::V4(address) = address.to_canonical() else { return FakeIpLookup::Literal };
        let mut state = lock(&self.state);
        if let Some(name) = state.allowed.touch(address) {
            return FakeIpLookup::Name(name);
        }
        match state.denied.lookup(address) {
            Some(lookup) => lookup,
            None if range.contains(address) || state.allowed.used.contains(address.to_bits()) => FakeIpLookup::Stale,
            None => FakeIpLookup::Literal,
        }
    }

    /// The table as lines of text, for [`FakeIpTable::restore`].
    pub(crate) fn snapshot(&self) -> Vec<String> {
        let lines = lock(&self.state).allowed.snapshot();
        journal::format(&lines).collect()
    }

    /// Fills a new table from a snapshot.
    pub(crate) fn restore<'a>(&self, lines: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let mut state = lock(&self.state);
        journal::parse(lines, |line| state.allowed.replay(line))
    }

    /// Fills a new table from the journal at `path`, if there is one, and keeps it there from now on.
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
            // The names that were read keep working on a full disk, and the next new one tries again.
            Err(_) if saved.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Writes every address that has been assigned so far to the journal, off the reactor.
    pub(crate) async fn save(&self) -> io::Result<()> {
        let table = self.clone();
        self.limits.file_workers().run("stand-ins", move || table.write_journal()).await.map_err(io::Error::other)?
    }

    /// Jobs with one key run one at a time, so two writes never overlap. The table is not locked during one.
    fn write_journal(&self) -> io::Result<()> {
        let write = {
            let TableState { allowed, journal: Some(journal), .. } = &mut *lock(&self.state) else { return Ok(()) };
            journal.next_write(|| allowed.snapshot())
        };
        let Some(write) = write else { return Ok(()) };
        let outcome = write.run();
        if let Some(journal) = &mut lock(&self.state).journal {
            journal.finish(&write, outcome.is_ok());
        }
        outcome
    }
}

impl TableState {
    /// Takes new addresses from `range`. Names keep the ones that they have.
    fn set_range(&mut self, range: FakeIpRange) {
        if self.range.replace(range) == Some(range) {
            return;
        }
        // Denied names are not saved, so after a restart any address of their half may have had an owner.
        let half = range.upper_half();
        self.denied.set_range(half.clone(), self.allowed.used.overlaps(&half));
        self.allowed.used.insert(half.clone());
        if let Some(journal) = &mut self.journal {
            journal.record(JournalLine::Used(half));
        }
    }
}

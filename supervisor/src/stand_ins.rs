//! The addresses that the sandbox is given for names. They mean nothing outside it, and lead back to the name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use lru::LruCache;
use weir_l7::Host;
use weir_limits::egress::{ALLOWED_NAMES, DENIED_NAMES};
use weir_limits::{Exceeded, Limits};

use crate::lock;

/// The two halves of 198.18.0.0/15, the range set aside for benchmarks.
const ALLOWED_RANGE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const DENIED_RANGE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const JOURNAL_HEAD: &str = "weir stand-ins 1\n";
/// More than the longest name on each address of the range.
const JOURNAL_BYTES: u64 = 256 << 16;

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
    journal: Option<Journal>,
}

/// The allowed names, a line each, in the order of their addresses.
struct Journal {
    file: File,
    lines: usize,
    /// Where the last whole line ends. The next is written over whatever a crash or a full disk left there.
    end: u64,
}

impl StandIns {
    pub(crate) fn new(limits: &Limits) -> Self {
        let state =
            State { allowed: HashMap::new(), denied: LruCache::unbounded(), names: HashMap::new(), journal: None };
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

    /// As [`Self::allowed`], but only once the journal, if there is one, has the name.
    pub(crate) fn kept(&self, name: &Host) -> Option<Ipv4Addr> {
        let address = self.allowed(name).ok()?;
        let mut state = lock(&self.state);
        let State { names, journal: Some(journal), .. } = &mut *state else { return Some(address) };
        while nth(ALLOWED_RANGE, journal.lines) <= address {
            let line = format!("{}\n", names.get(&nth(ALLOWED_RANGE, journal.lines))?.as_str());
            journal.file.write_all_at(line.as_bytes(), journal.end).ok()?;
            (journal.lines, journal.end) = (journal.lines + 1, journal.end + line.len() as u64);
        }
        Some(address)
    }

    pub(crate) fn keep_in(&self, path: &Path) -> io::Result<()> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut text = String::new();
        (&file).take(JOURNAL_BYTES).read_to_string(&mut text)?;
        if JOURNAL_HEAD.starts_with(&text) {
            file.write_all_at(JOURNAL_HEAD.as_bytes(), 0)?;
            text = JOURNAL_HEAD.into();
        }
        let whole = &text[..text.rfind('\n').map_or(0, |last| last + 1)];
        let names = whole.strip_prefix(JOURNAL_HEAD).ok_or_else(|| io::Error::other("its format is unknown"))?;
        let mut lines = 0;
        for name in names.lines() {
            let damaged = || io::Error::other(format!("line {} is damaged", lines + 2));
            let address = self.allowed(&Host::parse(name).map_err(|_| damaged())?).map_err(io::Error::other)?;
            if address != nth(ALLOWED_RANGE, lines) {
                return Err(damaged());
            }
            lines += 1;
        }
        lock(&self.state).journal = Some(Journal { file, lines, end: whole.len() as u64 });
        Ok(())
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
    fn a_journal_carries_stand_ins_over_a_restart_and_a_torn_line() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("names");
        let start = || {
            let stand_ins = StandIns::new(&Limits::default());
            stand_ins.keep_in(&path).map(|()| stand_ins).map_err(|error| error.to_string())
        };
        let first = start().unwrap();
        let mut given = vec![first.kept(&host(0)), first.kept(&host(1))];
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + "half.of.a.long.na").unwrap();
        given.push(start().unwrap().kept(&host(2)));
        let last = start().unwrap();
        assert!((0..).zip(given).all(|(n, address)| last.name(address.unwrap().into()) == Some(host(n))));

        for (text, cause) in [("weir stand-ins 2\n", "unknown"), ("weir stand-ins 1\na.test\na.test\n", "line 3")] {
            std::fs::write(&path, text).unwrap();
            assert!(start().err().unwrap().contains(cause));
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

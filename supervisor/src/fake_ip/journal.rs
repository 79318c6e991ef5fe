//! The saved form of the table of fake addresses, and the file in which a sidecar keeps it.
//!
//! After the header, each line of version 2 is `used FIRST LAST`, `name ADDRESS NAME [PATTERN]` or `free ADDRESS`.
//! Version 1 is a list of names, whose addresses count up from 198.18.0.1. In a VM's snapshot it has no header.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Write as _};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use weir_l7::Host;
use weir_limits::Limits;
use weir_limits::egress::ALLOWED_NAMES;

use super::WildcardPattern;

const HEADER: &str = "weir stand-ins 2";
const V1_HEADER: &str = "weir stand-ins 1";
const V1_FIRST_ALLOWED: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const V1_DENIED_RANGE: RangeInclusive<u32> =
    Ipv4Addr::new(198, 19, 0, 1).to_bits()..=Ipv4Addr::new(198, 19, 255, 254).to_bits();
/// More than a full table of the longest names and patterns, with as many changes appended.
const MAX_FILE_BYTES: u64 = 80 << 20;

/// One fact about the table, or one change to it.
pub(super) enum JournalLine {
    /// These addresses may have been handed out.
    Used(RangeInclusive<u32>),
    Name {
        address: Ipv4Addr,
        name: Host,
        pattern: WildcardPattern,
    },
    /// The name at this address has lost it.
    Free(Ipv4Addr),
}

/// What a sidecar's file lacks. Changes are appended, until there are so many that it is written afresh.
pub(super) struct Journal {
    path: PathBuf,
    limits: Limits,
    pending: Vec<JournalLine>,
    /// The addresses that are in use and not yet in the file.
    unsaved: HashSet<Ipv4Addr>,
    appended: usize,
    needs_rewrite: bool,
}

/// One write to the file, which needs no lock.
pub(super) struct JournalWrite {
    path: PathBuf,
    lines: Vec<JournalLine>,
    is_rewrite: bool,
}

impl Journal {
    pub(super) fn new(path: &Path, limits: &Limits) -> Self {
        let (pending, unsaved) = (Vec::new(), HashSet::new());
        Self { path: path.into(), limits: limits.clone(), pending, unsaved, appended: 0, needs_rewrite: true }
    }

    pub(super) fn record(&mut self, change: JournalLine) {
        match &change {
            JournalLine::Name { address, .. } => drop(self.unsaved.insert(*address)),
            JournalLine::Free(address) => drop(self.unsaved.remove(address)),
            JournalLine::Used(_) => {}
        }
        self.needs_rewrite |= self.appended + self.pending.len() >= self.limits.size(ALLOWED_NAMES);
        if self.needs_rewrite {
            self.pending.clear();
        } else {
            self.pending.push(change);
        }
    }

    pub(super) fn is_unsaved(&self, address: Ipv4Addr) -> bool {
        self.unsaved.contains(&address)
    }

    /// What must be written to bring the file up to date, if anything.
    pub(super) fn next_write(&mut self, snapshot: impl FnOnce() -> Vec<JournalLine>) -> Option<JournalWrite> {
        let is_rewrite = std::mem::take(&mut self.needs_rewrite);
        let pending = std::mem::take(&mut self.pending);
        if !is_rewrite && pending.is_empty() {
            return None;
        }
        self.appended = if is_rewrite { 0 } else { self.appended + pending.len() };
        Some(JournalWrite { path: self.path.clone(), lines: if is_rewrite { snapshot() } else { pending }, is_rewrite })
    }

    /// Takes note of how a write went. One that failed may have left half a line, which nothing may follow.
    pub(super) fn finish(&mut self, write: &JournalWrite, succeeded: bool) {
        if !succeeded {
            self.needs_rewrite = true;
            return;
        }
        for line in &write.lines {
            if let JournalLine::Name { address, .. } = line {
                self.unsaved.remove(address);
            }
        }
    }
}

impl JournalWrite {
    pub(super) fn run(&self) -> io::Result<()> {
        if self.is_rewrite {
            let text: String = format(&self.lines).map(|line| line + "\n").collect();
            return weir_files::replace(&self.path, text.as_bytes(), 0o600);
        }
        // There is no sync, since a crash of the machine also ends every client that holds an address.
        let text: String = self.lines.iter().map(|line| line.to_text() + "\n").collect();
        File::options().append(true).open(&self.path)?.write_all(text.as_bytes())
    }
}

impl JournalLine {
    fn to_text(&self) -> String {
        match self {
            Self::Used(span) => format!("used {} {}", Ipv4Addr::from(*span.start()), Ipv4Addr::from(*span.end())),
            Self::Name { address, name, pattern: None } => format!("name {address} {name}"),
            Self::Name { address, name, pattern: Some(pattern) } => format!("name {address} {name} {pattern}"),
            Self::Free(address) => format!("free {address}"),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let words: Vec<_> = text.split(' ').collect();
        let address: Ipv4Addr = words.get(1)?.parse().ok()?;
        match words[..] {
            ["used", _, last] => {
                let span = address.to_bits()..=last.parse::<Ipv4Addr>().ok()?.to_bits();
                (!span.is_empty()).then_some(Self::Used(span))
            }
            ["name", _, name] | ["name", _, name, _] => {
                Some(Self::Name { address, name: Host::parse(name).ok()?, pattern: words.get(3).map(|&it| it.into()) })
            }
            ["free", _] => Some(Self::Free(address)),
            _ => None,
        }
    }
}

/// The header, and then each of `lines`.
pub(super) fn format(lines: &[JournalLine]) -> impl Iterator<Item = String> {
    std::iter::once(HEADER.to_owned()).chain(lines.iter().map(JournalLine::to_text))
}

/// Reads either version, and hands each line to `apply`, which says whether it made sense.
pub(super) fn parse<'a>(
    lines: impl Iterator<Item = &'a str>,
    mut apply: impl FnMut(JournalLine) -> bool,
) -> io::Result<()> {
    let mut lines = lines.peekable();
    if lines.peek().is_none() {
        return Ok(());
    }
    // No name has a space in it.
    let is_version_1 = match lines.next_if(|first| first.contains(' ')) {
        Some(HEADER) => false,
        Some(V1_HEADER) | None => true,
        Some(_) => return Err(io::Error::other("its format is unknown")),
    };
    if is_version_1 {
        apply(JournalLine::Used(V1_DENIED_RANGE));
    }
    for (index, text) in (0..).zip(lines) {
        let line = if is_version_1 {
            let address = Ipv4Addr::from_bits(V1_FIRST_ALLOWED + index);
            Host::parse(text).ok().map(|name| JournalLine::Name { address, name, pattern: None })
        } else {
            JournalLine::parse(text)
        };
        if !line.is_some_and(&mut apply) {
            return Err(io::Error::other(format!("line {} is damaged", index + 2)));
        }
    }
    Ok(())
}

/// The whole lines of the file at `path`, if it has any. A crash or a full disk may have left half of another.
pub(super) fn read(path: &Path) -> io::Result<Option<String>> {
    let mut text = match weir_files::read_to_string(path, MAX_FILE_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text?,
    };
    let Some(end) = text.rfind('\n') else { return Ok(None) };
    text.truncate(end);
    Ok(Some(text))
}

//! This module saves the table of fake IPs in a file, so that the addresses that clients have
//! cached still work after the supervisor restarts. That happens when it runs as a sidecar, beside
//! a workload that keeps running.
//!
//! Changes are appended to the file. Once there are too many, or after a failed write, it is
//! rewritten as a whole.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::egress::ALLOWED_NAMES;

use super::format::{self, JournalLine};

/// This is more than a full table of the longest names and patterns, with as many changes appended.
const MAX_FILE_BYTES: u64 = 80 << 20;
const FILE_MODE: u32 = 0o600;

/// Tracks the changes to the table that the file does not have yet.
pub(super) struct Journal {
    path: PathBuf,
    limits: Limits,
    /// The lines that the next write will append.
    pending: Vec<JournalLine>,
    /// The addresses that are assigned, but are not in the file yet.
    unsaved: HashSet<Ipv4Addr>,
    /// The number of lines that have been appended since the last rewrite.
    appended: usize,
    needs_rewrite: bool,
}

/// One write to the file. It owns its data, so that it can run while the table is unlocked.
pub(super) struct JournalWrite {
    path: PathBuf,
    lines: Vec<JournalLine>,
    is_rewrite: bool,
}

impl Journal {
    /// Creates a journal whose first write replaces the file at `path`.
    pub(super) fn new(path: &Path, limits: &Limits) -> Self {
        Self {
            path: path.into(),
            limits: limits.clone(),
            pending: Vec::new(),
            unsaved: HashSet::new(),
            appended: 0,
            needs_rewrite: true,
        }
    }

    /// Records a change to the table, for the next write.
    pub(super) fn record(&mut self, change: JournalLine) {
        match &change {
            JournalLine::Name { address, .. } => {
                self.unsaved.insert(*address);
            }
            JournalLine::Free(address) => {
                self.unsaved.remove(address);
            }
            JournalLine::Used(_) => {}
        }

        // The file is rewritten once the appended lines would outnumber the names of a full table.
        self.needs_rewrite |= self.appended + self.pending.len() >= self.limits.size(ALLOWED_NAMES);
        if self.needs_rewrite {
            self.pending.clear();
        } else {
            self.pending.push(change);
        }
    }

    /// Returns whether `address` has been assigned, but not written to the file yet.
    pub(super) fn is_unsaved(&self, address: Ipv4Addr) -> bool {
        self.unsaved.contains(&address)
    }

    /// Returns the write that brings the file up to date, or `None` if it already is.
    ///
    /// `snapshot` returns the whole table, and is called only for a rewrite.
    pub(super) fn next_write(
        &mut self,
        snapshot: impl FnOnce() -> Vec<JournalLine>,
    ) -> Option<JournalWrite> {
        let pending = std::mem::take(&mut self.pending);
        if self.needs_rewrite {
            self.needs_rewrite = false;
            self.appended = 0;
            return Some(JournalWrite {
                path: self.path.clone(),
                lines: snapshot(),
                is_rewrite: true,
            });
        }
        if pending.is_empty() {
            return None;
        }
        self.appended += pending.len();
        Some(JournalWrite {
            path: self.path.clone(),
            lines: pending,
            is_rewrite: false,
        })
    }

    /// Records the outcome of a write.
    pub(super) fn finish(&mut self, write: &JournalWrite, succeeded: bool) {
        if !succeeded {
            // The write may have left half a line, to which nothing may be appended.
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
    /// Performs the write. This blocks.
    pub(super) fn run(&self) -> io::Result<()> {
        if self.is_rewrite {
            let text: String = format::encode(&self.lines)
                .map(|line| line + "\n")
                .collect();
            return weir_files::replace(&self.path, text.as_bytes(), FILE_MODE);
        }
        // An append is not synced, because a crash of the host also ends every client that has
        // cached an address.
        let text: String = self.lines.iter().map(|line| format!("{line}\n")).collect();
        File::options()
            .append(true)
            .open(&self.path)?
            .write_all(text.as_bytes())
    }
}

/// Returns the complete lines of the file at `path`, or `None` if it is missing or has none.
///
/// A crash or a full disk may have left half a line at the end, which is dropped.
pub(super) fn read(path: &Path) -> io::Result<Option<String>> {
    let mut text = match weir_files::read_to_string(path, MAX_FILE_BYTES) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error),
    };
    let Some(last_newline) = text.rfind('\n') else {
        return Ok(None);
    };
    text.truncate(last_newline);
    Ok(Some(text))
}

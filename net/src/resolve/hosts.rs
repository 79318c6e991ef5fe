//! This module parses hosts(5).
//!
//! hickory has a parser too, but it keeps about a kilobyte for each name, and block lists have
//! 100,000 of them.

use std::net::IpAddr;

use weir_l7::Host;

/// The entries of a hosts file.
pub(super) struct HostsFile {
    /// The entries, sorted by name. Those with the same name stay in the order of the file.
    entries: Vec<HostsEntry>,
}

struct HostsEntry {
    name: Box<str>,
    address: IpAddr,
}

impl HostsFile {
    /// Parses the contents of a hosts file, and skips any line that does not start with an address.
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let mut entries = Vec::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let without_comment = line.split('#').next().unwrap_or_default();
            let mut words = without_comment.split_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse) else {
                continue;
            };
            for name in words {
                let name = name.trim_end_matches('.').to_ascii_lowercase().into();
                entries.push(HostsEntry { name, address });
            }
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Self { entries }
    }

    /// Returns the addresses that the file lists for `host`.
    pub(super) fn addresses(&self, host: &Host) -> Vec<IpAddr> {
        let first = self
            .entries
            .partition_point(|entry| &*entry.name < host.as_str());
        let matching = self.entries[first..]
            .iter()
            .take_while(|entry| &*entry.name == host.as_str());
        matching.map(|entry| entry.address).collect()
    }
}

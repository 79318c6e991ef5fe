//! This module remembers the user's own versions of git's files. The monitor process, which undoes
//! a sandbox's changes to those files, uses them to recognise and restore the user's work.

use std::collections::HashMap;

use super::git_file::{FileKey, FileVersion};

/// How a newly trusted version relates to the file's earlier ones.
#[derive(Clone, Copy)]
pub(crate) enum TrustedAs {
    /// The version becomes both the first and the latest.
    Baseline,
    /// The version becomes the latest, and the first is kept.
    Update,
}

/// The versions of one file that the user is known to have written.
pub(crate) struct TrustedVersions {
    /// The file as the run found it, or `None` if the user created it later.
    pub(crate) first: Option<FileVersion>,
    pub(crate) latest: FileVersion,
}

impl TrustedVersions {
    /// Returns whether `version` is one of these.
    pub(crate) fn contains(&self, version: &FileVersion) -> bool {
        self.first
            .iter()
            .chain([&self.latest])
            .any(|trusted| trusted.matches(version))
    }
}

/// A bounded map from git's files to their trusted versions.
pub(crate) struct TrustedFiles {
    files: HashMap<FileKey, TrustedVersions>,
    /// The total length of the latest versions' texts.
    bytes: usize,
    max_files: usize,
    max_bytes: usize,
}

impl TrustedFiles {
    /// Creates an empty map that holds at most `max_files`, and `max_bytes` of their latest texts.
    pub(crate) fn new(max_files: usize, max_bytes: usize) -> TrustedFiles {
        TrustedFiles {
            files: HashMap::new(),
            bytes: 0,
            max_files,
            max_bytes,
        }
    }

    /// Returns the trusted versions of a file, if it has any.
    pub(crate) fn get(&self, key: &FileKey) -> Option<&TrustedVersions> {
        self.files.get(key)
    }

    /// Makes `version` the file's latest trusted version. Returns `false` if the map is full.
    ///
    /// A version whose text does not fit is remembered by its stamp alone.
    pub(crate) fn insert(
        &mut self,
        key: &FileKey,
        mut version: FileVersion,
        trusted_as: TrustedAs,
    ) -> bool {
        let known = self.files.remove(key);
        if known.is_none() && self.files.len() >= self.max_files {
            return false;
        }

        let length = |version: &FileVersion| version.text.as_ref().map_or(0, Vec::len);
        self.bytes -= known.as_ref().map_or(0, |known| length(&known.latest));
        if self.bytes + length(&version) > self.max_bytes {
            version.text = None;
        }
        self.bytes += length(&version);

        let first = match trusted_as {
            TrustedAs::Baseline => Some(version.clone()),
            TrustedAs::Update => known.and_then(|known| known.first),
        };
        self.files.insert(
            key.clone(),
            TrustedVersions {
                first,
                latest: version,
            },
        );
        true
    }
}

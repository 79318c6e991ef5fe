//! This module detects changes to files by polling their metadata.
//!
//! Polling by path follows renames and swapped symbolic links alike, works on every file system,
//! and uses none of the few inotify instances that a user has.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_files::FileStamp;

/// The stamps (identity, size and change time) of a set of files at one moment.
///
/// A stamp is `None` if the path did not lead to a regular file. Taking a stamp blocks on the file
/// system.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct FileSnapshot(BTreeMap<Arc<Path>, Option<FileStamp>>);

/// The files that have changed since the last attempt to reload the configuration.
#[derive(Clone, Default)]
pub(crate) struct FileChanges {
    /// The files that have stopped changing, and are ready to be read.
    pub(crate) settled: Vec<Arc<Path>>,
    /// The files that have changed since the previous poll, or are open for writing. They must not
    /// be read yet: the first half of a policy may well load, without the deny rules at its end.
    pub(crate) unsettled: Vec<Arc<Path>>,
}

impl FileSnapshot {
    /// Stamps each of `paths`.
    pub(crate) fn of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(
            paths
                .into_iter()
                .map(|path| (path.into(), stamp(path)))
                .collect(),
        )
    }

    /// Stamps a file, unless the snapshot already has a stamp for it.
    pub(crate) fn add(&mut self, path: &Path) {
        self.0.entry(path.into()).or_insert_with(|| stamp(path));
    }

    /// Makes `paths` the set of files. A file that was already in the snapshot keeps its stamp.
    pub(crate) fn set_paths(&mut self, paths: Vec<PathBuf>) {
        let with_stamp = |path: PathBuf| {
            let stamp = self.0.get(&*path).copied().unwrap_or_else(|| stamp(&path));
            (path.into(), stamp)
        };
        self.0 = paths.into_iter().map(with_stamp).collect();
    }

    /// Copies the stamps that `other` has for this snapshot's files, except for the files in
    /// `except`.
    pub(crate) fn update(&mut self, other: &Self, except: &[Arc<Path>]) {
        for (path, stamp) in &mut self.0 {
            if let Some(newer) = other.0.get(path)
                && !except.contains(path)
            {
                *stamp = *newer;
            }
        }
    }

    /// Adds the files of `other`, with their stamps.
    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// Returns a new snapshot of the same files.
    pub(crate) fn retake(&self) -> Self {
        Self(
            self.0
                .keys()
                .map(|path| (Arc::clone(path), stamp(path)))
                .collect(),
        )
    }

    /// Returns whether a file has changed since it was stamped.
    pub(crate) fn is_stale(&self, path: &Path) -> bool {
        self.0
            .get(path)
            .is_some_and(|stamped| *stamped != stamp(path))
    }

    /// Returns the files that differ from `baseline`.
    ///
    /// If `previous_poll` is given, a file counts as settled only if it has not changed since that
    /// poll.
    pub(crate) fn changes_since(
        &self,
        baseline: &Self,
        previous_poll: Option<&Self>,
    ) -> FileChanges {
        let mut changes = FileChanges::default();
        for (path, stamp) in &self.0 {
            if baseline.0.get(path) == Some(stamp) {
                continue;
            }
            let is_stable =
                previous_poll.is_none_or(|previous| previous.0.get(path) == Some(stamp));
            if is_stable && !is_open_for_writing(path) {
                changes.settled.push(Arc::clone(path));
            } else {
                changes.unsettled.push(Arc::clone(path));
            }
        }
        changes
    }
}

fn stamp(path: &Path) -> Option<FileStamp> {
    let metadata = path.metadata().ok().filter(Metadata::is_file)?;
    Some(FileStamp::from(&metadata))
}

fn is_open_for_writing(path: &Path) -> bool {
    weir_files::open(path).is_ok_and(|file| weir_sys::file::is_being_written(&file))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_change_counts_once_it_is_stable_for_one_poll() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let baseline = FileSnapshot::of([file.path()]);
        let poll = |previous: &FileSnapshot| {
            let changes = baseline.retake().changes_since(&baseline, Some(previous));
            match (&changes.settled[..], &changes.unsettled[..]) {
                ([], []) => "unchanged",
                ([], [_]) => "unsettled",
                ([_], []) => "settled",
                _ => panic!("the one file is listed twice"),
            }
        };
        assert_eq!(poll(&baseline), "unchanged");

        file.write_all(b"version").unwrap();
        let after_write = baseline.retake();
        assert_eq!(poll(&after_write), "unsettled", "it is open for writing");

        // This closes the file.
        let path = file.into_temp_path();
        assert_eq!(poll(&baseline), "unsettled");
        assert_eq!(poll(&after_write), "settled");

        fs::remove_file(&path).unwrap();
        assert_eq!(poll(&after_write), "unsettled");
    }
}

//! Noticing that files have changed. Looking at them by path follows renames and swapped links alike, works on every
//! file system, and takes none of the few inotify instances that a user has.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Which file a path led to, its size, and when it last changed. `None` if it led nowhere.
type Stamp = Option<(u64, u64, u64, (i64, i64))>;

/// Some files, as they were at one moment. Taking a stamp blocks on the file system.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Stamps(BTreeMap<Arc<Path>, Stamp>);

/// The files that differ from what a reload last tried.
#[derive(Clone, Default)]
pub(super) struct Changes {
    /// Those that are ready to be read.
    pub(super) settled: Vec<Arc<Path>>,
    /// Those that have changed since the look before, or are open for writing. Half a policy may well load, without
    /// the deny rules at its end.
    pub(super) unsettled: Vec<Arc<Path>>,
}

impl Stamps {
    pub(super) fn of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(paths.into_iter().map(|path| (path.into(), stamp(path))).collect())
    }

    /// Stamps a file, unless it has a stamp already.
    pub(super) fn add(&mut self, path: &Path) {
        self.0.entry(path.into()).or_insert_with(|| stamp(path));
    }

    /// Moves on to `paths`, keeping the stamps of those that it has.
    pub(super) fn follow(&mut self, paths: Vec<PathBuf>) {
        let kept = |path: PathBuf| {
            let stamp = self.0.get(&*path).copied().unwrap_or_else(|| stamp(&path));
            (path.into(), stamp)
        };
        self.0 = paths.into_iter().map(kept).collect();
    }

    /// Takes over the stamps that `other` has of these files, but for those in `except`.
    pub(super) fn update(&mut self, other: &Self, except: &[Arc<Path>]) {
        for (path, stamp) in self.0.iter_mut().filter(|(path, _)| !except.contains(path)) {
            *stamp = other.0.get(path).copied().unwrap_or(*stamp);
        }
    }

    /// Adds the files of `other`.
    pub(super) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub(super) fn again(&self) -> Self {
        Self(self.0.keys().map(|path| (Arc::clone(path), stamp(path))).collect())
    }

    /// Whether a file is no longer as it was stamped.
    pub(super) fn is_stale(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|stamped| *stamped != stamp(path))
    }

    /// How these differ from those that were `tried`. Given the look `before`, a file must have been still since.
    pub(super) fn changes(&self, tried: &Self, before: Option<&Self>) -> Changes {
        let mut changes = Changes::default();
        for (path, stamp) in self.0.iter().filter(|(path, stamp)| tried.0.get(*path) != Some(stamp)) {
            let is_still = before.is_none_or(|before| before.0.get(path) == Some(stamp));
            if is_still && !weir_files::open(path).is_ok_and(|file| weir_sandbox::is_being_written(&file)) {
                changes.settled.push(Arc::clone(path));
            } else {
                changes.unsettled.push(Arc::clone(path));
            }
        }
        changes
    }
}

fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok().filter(std::fs::Metadata::is_file)?;
    Some((found.dev(), found.ino(), found.size(), (found.ctime(), found.ctime_nsec())))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_change_counts_once_it_is_stable_for_one_poll() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let tried = Stamps::of([file.path()]);
        let look = |before: &Stamps| {
            let changes = tried.again().changes(&tried, Some(before));
            (changes.settled.len(), changes.unsettled.len())
        };
        assert_eq!(look(&tried), (0, 0));
        file.write_all(b"version").unwrap();
        let first = tried.again();
        assert_eq!(look(&first), (0, 1), "it is open for writing");
        let path = file.into_temp_path();
        assert_eq!((look(&tried), look(&first)), ((0, 1), (1, 0)));
        fs::remove_file(&path).unwrap();
        assert_eq!(look(&first), (0, 1));
    }
}

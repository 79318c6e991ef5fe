//! Noticing that files have changed. Looking at them by path follows renames and swapped links alike, works on every
//! file system, and takes none of the few inotify instances that a user has.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::trusted;

/// Which file a path led to, its size, and when it last changed. `None` if it led nowhere.
type Stamp = Option<(u64, u64, u64, (i64, i64))>;

/// Every file that a generation was read from, as it was at one moment.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Stamps(BTreeMap<Arc<Path>, Stamp>);

impl Stamps {
    pub(super) fn of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        Self(paths.into_iter().map(|path| (path.into(), stamp(path))).collect())
    }

    /// Moves on to `paths`, keeping the stamps of those that it has.
    pub(super) fn follow(&mut self, paths: Vec<PathBuf>) {
        let kept = |path: PathBuf| {
            let stamp = self.0.get(&*path).copied().unwrap_or_else(|| stamp(&path));
            (path.into(), stamp)
        };
        self.0 = paths.into_iter().map(kept).collect();
    }

    /// Takes note of a change that is in force already.
    pub(super) fn refresh(&mut self, changed: &Path) {
        self.0.insert(changed.into(), stamp(changed));
    }

    pub(super) fn again(&self) -> Self {
        Self(self.0.keys().map(|path| (Arc::clone(path), stamp(path))).collect())
    }

    /// Whether the files differ from those that were `tried`, and have been still since the look `before`.
    pub(super) fn is_due(&self, before: &Self, tried: &Self) -> bool {
        self != tried && self == before
    }

    /// Half a file may well load, without the deny rules at its end.
    pub(super) fn being_written(&self) -> Option<&Path> {
        let open = |path| trusted::regular(path, OpenOptions::new().read(true));
        self.0
            .keys()
            .map(|path| &**path)
            .find(|path| open(path).is_ok_and(|file| weir_sandbox::is_being_written(&file)))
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
    fn a_change_is_taken_once_it_has_stood_for_one_poll() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let tried = Stamps::of([file.path()]);
        assert!(!tried.again().is_due(&tried, &tried));
        file.write_all(b"version").unwrap();
        let first = tried.again();
        assert!(!first.is_due(&tried, &tried) && first.again().is_due(&first, &tried));
        assert_eq!(first.being_written(), Some(file.path()));
        let path = file.into_temp_path();
        assert_eq!(first.being_written(), None);
        fs::remove_file(&path).unwrap();
        assert!(!first.again().is_due(&first, &tried));
    }
}

//! Noticing that files have changed. Looking at them by path follows renames and swapped links alike, works on every
//! file system, and takes none of the few inotify instances that a user has.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::Config;
use crate::inputs::Inputs;
use crate::trusted;

/// Which file a path led to, its size, and when it last changed. `None` if it led nowhere.
type Stamp = Option<(u64, u64, u64, (i64, i64))>;

/// Every file that a generation was read from, as it was at one moment.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Stamps(BTreeMap<Arc<Path>, Stamp>);

impl Stamps {
    /// Of the two files that are known before anything is read.
    pub(crate) fn before(inputs: &Inputs) -> Self {
        let known = inputs.policy_file().into_iter().chain(inputs.config.as_deref());
        Self(known.map(|path| (path.into(), stamp(path))).collect())
    }

    /// Moves on to the files that `inputs` and `config` name, keeping the stamps of those that it has.
    pub(crate) fn follow(&mut self, inputs: &Inputs, config: &Config) {
        let trusted: Vec<_> =
            inputs.guarded_policy().map(PathBuf::from).into_iter().chain(config.trusted_files().cloned()).collect();
        // A confirmation is a reason to try again.
        let confirmations: Vec<_> = trusted.iter().filter_map(|path| trusted::confirmation(path)).collect();
        // A gateway's store is hidden too, and is being written for as long as the gateway runs.
        let unread: Vec<_> = inputs.membership.iter().flat_map(|membership| membership.secret_files()).collect();
        let secrets = config.hidden_files().filter(|path| !unread.contains(path)).cloned();
        let all = trusted.into_iter().chain(confirmations).chain(secrets);
        let kept = |path: PathBuf| {
            let stamp = self.0.get(&*path).copied().unwrap_or_else(|| stamp(&path));
            (path.into(), stamp)
        };
        self.0 = all.map(kept).collect();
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
    use crate::inputs::Origin;

    #[test]
    fn a_change_is_taken_once_it_has_stood_for_one_poll() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let tried = Stamps::before(&Inputs { policy: Origin::File(file.path().into()), ..Inputs::default() });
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

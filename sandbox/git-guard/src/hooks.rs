//! Giving the sandbox its own copy of a directory of hooks in the work tree, such as `.husky`.
//!
//! The host's git runs what is in that directory, so the sandbox must not write to it. But the files are usually
//! tracked, and if they were read-only, `git switch` would fail halfway and the next commit would undo their changes.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::sandbox::{REVIEW_BYTES, REVIEW_ENTRIES};
use weir_text::Escaped;

use super::record::RunRecord;
use super::report::Report;
use super::tree::FileTree;

/// A directory of hooks that the sandbox has a copy of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HookCopy {
    /// The user's own directory.
    pub(super) path: PathBuf,
    /// The fingerprint of the copy as the sandbox was given it.
    pub(super) given: u64,
}

/// Fails for a directory that is too large to copy.
pub(super) fn list(directory: &Path, limits: &Limits) -> io::Result<FileTree> {
    FileTree::list(directory, limits.size(REVIEW_ENTRIES), limits.get(REVIEW_BYTES))
}

/// Makes the copies that `record` lists.
pub(super) fn make_copies(record: &mut RunRecord, limits: &Limits) -> io::Result<()> {
    for index in 0..record.hooks.len() {
        let copy = record.hooks_copy(index);
        list(&record.hooks[index].path, limits)?.copy_to(&copy)?;
        record.hooks[index].given = list(&copy, limits)?.fingerprint()?;
    }
    Ok(())
}

/// Keeps each copy that the command has changed, and says where. False if one could not be kept.
pub(super) fn save_changed(record: &RunRecord, limits: &Limits, report: &mut Report) -> bool {
    let fingerprint = |directory: &Path| list(directory, limits).and_then(|tree| tree.fingerprint()).ok();
    let mut is_done = true;
    for (index, HookCopy { path, given }) in record.hooks.iter().enumerate() {
        let copy = record.hooks_copy(index);
        let is_modified = |current: Option<u64>| {
            current.is_none_or(|current| current != *given && Some(current) != fingerprint(path))
        };
        if !copy.exists() || !is_modified(fingerprint(&copy)) {
            continue;
        }
        let saved = record.saved_dir().join(format!("hooks-{index}"));
        let moved = DirBuilder::new().recursive(true).mode(0o700).create(record.saved_dir());
        match moved.and_then(|()| fs::rename(&copy, &saved)) {
            Ok(()) => {
                let advice = format!(
                    "was not changed, since your git runs what is in it. The command's version is in {}. Review it, and \
                     copy it over if you want it",
                    Escaped(&saved.to_string_lossy())
                );
                report.add(path, advice, []);
            }
            Err(error) => {
                report.add(
                    path,
                    format_args!("was not changed, and the command's version is not saved yet: {error}"),
                    [],
                );
                is_done = false;
            }
        }
    }
    is_done
}

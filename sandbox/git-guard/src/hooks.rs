//! This module gives the sandbox its own copy of a hooks directory in the work tree, such as
//! `.husky`.
//!
//! The host's git runs what is in that directory, so the sandbox must not write to it. But the
//! files are usually tracked, and if they were read-only, `git switch` would fail halfway and the
//! next commit would undo their changes.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use weir_limits::Limits;
use weir_limits::sandbox::{REVIEW_BYTES, REVIEW_ENTRIES};
use weir_text::Escaped;

use crate::record::{HookCopy, RunRecord};
use crate::report::Report;
use crate::tree::FileTree;

/// Lists a hooks directory. Fails if the directory is too large to copy.
pub(crate) fn list(directory: &Path, limits: &Limits) -> io::Result<FileTree> {
    FileTree::list(
        directory,
        limits.size(REVIEW_ENTRIES),
        limits.get(REVIEW_BYTES),
    )
}

/// Creates the copies that `record` lists, and stores their fingerprints in it.
pub(crate) fn make_copies(record: &mut RunRecord, limits: &Limits) -> io::Result<()> {
    for index in 0..record.hooks.len() {
        let copy = record.hooks_copy(index);
        list(&record.hooks[index].path, limits)?.copy_to(&copy)?;
        record.hooks[index].initial_fingerprint = list(&copy, limits)?.fingerprint()?;
    }
    Ok(())
}

/// Saves each copy that the command has changed, and reports where. Returns `false` if one could
/// not be saved.
pub(crate) fn save_changed(record: &RunRecord, limits: &Limits, report: &mut Report) -> bool {
    let fingerprint = |directory: &Path| {
        list(directory, limits)
            .and_then(|tree| tree.fingerprint())
            .ok()
    };
    let mut is_done = true;
    for (
        index,
        HookCopy {
            path,
            initial_fingerprint,
        },
    ) in record.hooks.iter().enumerate()
    {
        let copy = record.hooks_copy(index);
        if !copy.exists() {
            continue;
        }
        // There is nothing to save if the copy is unchanged, or if the user's directory now has the
        // same content.
        if let Some(current) = fingerprint(&copy)
            && (current == *initial_fingerprint || Some(current) == fingerprint(path))
        {
            continue;
        }

        let saved = record.saved_dir().join(format!("hooks-{index}"));
        let moved = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(record.saved_dir());
        match moved.and_then(|()| fs::rename(&copy, &saved)) {
            Ok(()) => {
                let advice = format!(
                    "was not changed, since your git runs what is in it. \
                     The command's version is in {}. \
                     Review it, and copy it over if you want it",
                    Escaped(&saved.to_string_lossy())
                );
                report.add(path, advice, []);
            }
            Err(error) => {
                report.add(
                    path,
                    format_args!(
                        "was not changed, and the command's version is not saved yet: {error}"
                    ),
                    [],
                );
                is_done = false;
            }
        }
    }
    is_done
}

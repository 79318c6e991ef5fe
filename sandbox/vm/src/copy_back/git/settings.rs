//! Merges the guest's changes to a git configuration into the host's, one setting at a time.
//!
//! Only settings that are known to be harmless are taken, and the host's own changes to other
//! settings are kept.

use std::io::{self, Write};
use std::path::Path;

use weir_git_guard::config::{Config, Key, Settings};
use weir_git_guard::{ConfigChanges, edit_config, harmless_changes, restore_logins};
use weir_limits::vm::LISTED_CONFLICTS;

use super::files::read_host_text;
use crate::copy_back::attempt::Phase;
use crate::copy_back::host_files::is_transient;
use crate::copy_back::report::Conflict;
use crate::copy_back::transaction::{RejectedChange, Transaction};
use crate::copy_back::version::GuestVersion;
use crate::tree::{EntryMetadata, with_path};

/// The number of characters of a setting's name that the report shows.
const MAX_KEY_CHARS: usize = 100;

impl Transaction<'_> {
    /// Replaces the guest's change to the configuration file at `path` with a merge of its harmless
    /// settings.
    ///
    /// Returns `false` if one of the file's versions cannot be read or parsed, in which case
    /// nothing is merged.
    pub(super) fn merge_config(
        &mut self,
        path: &Path,
        git_dir: &Path,
        mode: u32,
    ) -> io::Result<bool> {
        // There are four versions: the host's original, the sanitized one that was sent to the
        // guest, and each side's current one. A file that does not exist counts as empty.
        let current = EntryMetadata::read(path);
        let existed = self.manifest.entries.contains_key(path);
        let original_text = match self.manifest.originals.get(path) {
            Some(text) => Some(text.clone()),
            None if existed => None,
            None => Some(Vec::new()),
        };
        let sent_text = self
            .manifest
            .substitutes
            .get(path)
            .or(original_text.as_ref())
            .cloned();
        let guest_text = self.text_after_changes(path);
        let host_text = if current.is_some() {
            read_host_text(path, self.attempt.limits)
        } else {
            Some(Vec::new())
        };
        let configs = [&original_text, &sent_text, &guest_text, &host_text]
            .map(|text| Config::parse(text.as_ref()?));
        let [Some(original), Some(sent), Some(guest), Some(host)] = configs else {
            return Ok(false);
        };

        let original_settings = original.settings();
        let host_settings = host.settings();
        let ConfigChanges {
            mut harmless,
            other: unsafe_settings,
        } = self.classify_settings(&sent.settings(), &guest.settings(), git_dir);
        // A setting that the host already has needs no merge.
        harmless.retain(|key, values| {
            host_settings.get(key).map_or(&[][..], Vec::as_slice) != &values[..]
        });

        let Some(version) = self.changes.remove(path) else {
            return Ok(true);
        };
        let both_changed_a_setting = harmless
            .keys()
            .any(|key| host_settings.get(key) != original_settings.get(key));
        let host_removed_file = existed && current.is_none();
        if both_changed_a_setting || host_removed_file {
            // This conflict later keeps all of the guest's changes to the repository from being
            // applied.
            self.rejected.push(RejectedChange {
                path: path.into(),
                version,
                conflict: Conflict::ChangedOnHost,
            });
            return Ok(true);
        }
        if !unsafe_settings.is_empty() {
            let listed_keys = unsafe_settings
                .keys()
                .take(self.attempt.limits.size(LISTED_CONFLICTS));
            let names = listed_keys
                .map(|key| key.to_string().chars().take(MAX_KEY_CHARS).collect())
                .collect();
            self.rejected.push(RejectedChange {
                path: path.into(),
                version,
                conflict: Conflict::UnsafeSettings(names),
            });
        }
        if harmless.is_empty() {
            return Ok(true);
        }

        if current.is_some() && path == git_dir.join("config") {
            // An existing `config` is edited later, under git's own lock.
            self.settings.insert(git_dir.into(), harmless);
        } else {
            let tree_root = self
                .manifest
                .tree_of(path)
                .map_or(git_dir, |tree| &tree.root);
            let (staged, mut file) = self.staging.create_file(tree_root)?;
            file.write_all(&host.with_changes(&harmless))?;
            let mode = current.map_or(mode, |current| current.mode);
            self.changes
                .insert(path.into(), GuestVersion::File { staged, mode });
            if current.is_some() {
                self.manifest.update(path, current);
            }
        }
        Ok(true)
    }

    /// Writes the merged settings into each existing `config`, under git's own lock.
    pub(in crate::copy_back) fn apply_settings(&mut self) -> io::Result<()> {
        while let Some((git_dir, settings)) = self.settings.pop_first() {
            (self.attempt.checkpoint)(Phase::Apply)?;
            // The guest saw URLs without their logins, so those are put back.
            let merge = |text: &[u8]| match Config::parse(text) {
                Some(config) => config.with_changes(&restore_logins(&settings, &config.settings())),
                None => text.into(),
            };
            match edit_config(&git_dir, self.attempt.limits, merge) {
                Ok(()) => {}
                Err(error) if is_transient(&error) => {
                    return Err(with_path(&git_dir.join("config"))(error));
                }
                Err(error) => self.abandon_repository(&git_dir, Conflict::Io(error))?,
            }
        }
        Ok(())
    }

    /// Divides the differences between two sets of settings into those that are harmless and the
    /// rest.
    pub(super) fn classify_settings(
        &self,
        before: &Settings,
        after: &Settings,
        git_dir: &Path,
    ) -> ConfigChanges {
        let mut changes = harmless_changes(before, after);

        // `core.worktree` is harmless in a submodule whose work tree points back at it. With any
        // other value, a checkout would overwrite the user's files.
        let worktree_key = Key {
            section: "core".into(),
            subsection: None,
            name: "worktree".into(),
        };
        let is_own_work_tree = |value: &Option<Vec<u8>>| {
            let Some(work_tree) = value
                .as_deref()
                .and_then(|value| self.resolve_directory(git_dir, value))
            else {
                return false;
            };
            self.git_dirs.innermost(&work_tree).is_none()
                && self.gitfile_target(&work_tree.join(".git")).as_deref() == Some(git_dir)
        };
        if changes
            .other
            .get(&worktree_key)
            .is_some_and(|values| values.iter().all(is_own_work_tree))
        {
            changes
                .harmless
                .extend(changes.other.remove_entry(&worktree_key));
        }
        changes
    }
}

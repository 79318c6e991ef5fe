//! This module merges harmless settings from the sandbox's copy of a repository's configuration
//! into the user's real file.
//!
//! A sandbox edits a copy of `.git/config`, which is kept in the run's record on disk. A change is
//! harmless if it cannot make the host run a program. The merge happens when the command has ended.

use std::io;
use std::path::Path;

use weir_limits::Limits;
use weir_limits::sandbox::{GIT_LOCK_TIMEOUT, REVIEW_BYTES};

use crate::config::{Config, Key, Settings, Value};
use crate::exclusion::without_login;
use crate::harmless::ConfigChanges;
use crate::project::Project;
use crate::record::{ConfigCopy, RunRecord};
use crate::relocation::ConfigRelocation;
use crate::report::{Report, format_settings};

/// Returns the size of the largest configuration file that weir reads, which is an eighth of the
/// git guard's memory limit.
pub fn max_config_bytes(limits: &Limits) -> usize {
    limits.size(REVIEW_BYTES) / 8
}

/// Replaces the configuration of the git directory `git` with the result of `change`, atomically
/// and under git's own lock.
pub fn edit_config(
    git: &Path,
    limits: &Limits,
    change: impl FnOnce(&[u8]) -> Vec<u8>,
) -> io::Result<()> {
    ConfigRelocation::acquire(git, limits.time(GIT_LOCK_TIMEOUT))?
        .edit(max_config_bytes(limits), change)
}

/// Merges each configuration copy in `record`. Returns `false` if one could not be written, and
/// must be kept for another try.
pub(crate) fn merge_configs(
    record: &RunRecord,
    project: &Project,
    limits: &Limits,
    report: &mut Report,
) -> bool {
    let mut is_done = true;
    for (index, git) in record.configs.iter().enumerate() {
        let Some(copy) = record.read_config_copy(index, max_config_bytes(limits)) else {
            continue;
        };
        if !record.is_same_repository(index) {
            if git.is_dir() && copy.modified.as_ref() != Some(&copy.original) {
                let message = "has been replaced, and so was not given the settings \
                               that a command made in the old one";
                report.add(git, message, []);
            }
            record.discard_config_copy(index);
        } else if merge_config(git, &copy, project, limits, report) {
            record.discard_config_copy(index);
        } else {
            is_done = false;
        }
    }
    is_done
}

/// Returns `changes` with the user's log-in put back into each URL that the sandbox was given
/// without it.
///
/// Without this, `git remote rename` in the sandbox would delete the log-in from the user's file.
pub fn restore_logins(changes: &Settings, current: &Settings) -> Settings {
    let mut restored = changes.clone();
    let is_url = |key: &Key| key.name.ends_with("url");
    let current_urls = || {
        current
            .iter()
            .filter(|(key, _)| is_url(key))
            .flat_map(|(_, values)| values)
            .flatten()
    };
    for url in restored
        .iter_mut()
        .filter(|(key, _)| is_url(key))
        .flat_map(|(_, values)| values)
        .flatten()
    {
        // If the user also has the URL without a log-in, the command meant that one.
        if !current_urls().any(|original| original == url)
            && let Some(original) = current_urls().find(|original| without_login(original) == *url)
        {
            url.clone_from(original);
        }
    }
    restored
}

/// Merges one copy into the git directory `git`. Returns `false` if the file could not be written.
fn merge_config(
    git: &Path,
    copy: &ConfigCopy,
    project: &Project,
    limits: &Limits,
    report: &mut Report,
) -> bool {
    let path = git.join("config");
    if copy.modified.as_ref() == Some(&copy.original) {
        return true;
    }
    let modified = copy.modified.as_deref().and_then(Config::parse);
    let (Some(original), Some(modified)) = (Config::parse(&copy.original), modified) else {
        report.add(
            &path,
            "is as it was: the command left its copy unreadable",
            [],
        );
        return true;
    };

    let original = original.settings();
    let ConfigChanges {
        mut harmless,
        other,
    } = ConfigChanges::between(&original, &modified.settings(), git, project);
    let has_changes = !harmless.is_empty();
    let mut conflicting = Settings::new();
    let merge = |text: &[u8]| {
        let Some(config) = Config::parse(text) else {
            conflicting = std::mem::take(&mut harmless);
            return text.to_vec();
        };
        let current = config.settings();
        conflicting.extend(harmless.extract_if(.., |key, values| {
            is_conflict(key, values, &original, &current)
        }));
        config.with_changes(&restore_logins(&harmless, &current))
    };
    if has_changes && let Err(error) = edit_config(git, limits, merge) {
        let message = format_args!(
            "could not be given these ({error}). \
             The project's next run will try again:"
        );
        report.add(&path, message, format_settings(&harmless));
        return false;
    }

    report.add_merged_settings(&path, &harmless);
    if !conflicting.is_empty() {
        report.add(
            &path,
            "was not given these, which were also changed outside:",
            format_settings(&conflicting),
        );
    }
    if !other.is_empty() {
        let message = "was not given these, which could run a program. \
                       Set any that you want with `git config`:";
        report.add(&path, message, format_settings(&other));
    }
    true
}

/// Returns whether the user has changed `key` during the run too, to something other than the
/// command's `values`. The user's change then wins.
fn is_conflict(key: &Key, values: &[Value], original: &Settings, current: &Settings) -> bool {
    let original = original.get(key).map_or(&[][..], Vec::as_slice);
    let current = current.get(key).map_or(&[][..], Vec::as_slice);
    // The sandbox's copy never had log-ins, so the comparison ignores them.
    let strip_login = |value: &Value| value.as_deref().map(without_login);
    let is_changed_by_user = !current
        .iter()
        .map(strip_login)
        .eq(original.iter().map(strip_login));
    is_changed_by_user && current != values
}

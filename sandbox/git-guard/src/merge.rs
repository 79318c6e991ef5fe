//! Carrying harmless settings from the sandbox's copy of a configuration to the user's own.

use std::io;
use std::path::Path;

use weir_l7::git::config::{Config, Key, Settings};
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_LOCK_TIMEOUT, REVIEW_BYTES};

use super::harmless::ConfigChanges;
use super::record::{ConfigCopy, RunRecord};
use super::report::{Report, format_settings};
use super::shelter::ConfigRelocation;
use super::survey::GuardScope;
use crate::plan::git::without_login;

/// The largest configuration file that is read.
pub(crate) fn max_config_bytes(limits: &Limits) -> usize {
    limits.size(REVIEW_BYTES) / 8
}

/// Replaces the configuration of the git directory `git` atomically, under git's own lock.
pub(crate) fn edit_config(git: &Path, limits: &Limits, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
    ConfigRelocation::acquire(git, limits.time(GIT_LOCK_TIMEOUT))?.edit(max_config_bytes(limits), change)
}

/// Carries over each copy in `record`. False if one could not be written, and must stay for another try.
pub(super) fn merge_configs(record: &RunRecord, scope: &GuardScope, limits: &Limits, report: &mut Report) -> bool {
    let mut is_done = true;
    for (index, git) in record.configs.iter().enumerate() {
        let Some(copy) = record.read_config_copy(index, max_config_bytes(limits)) else { continue };
        if !record.is_same_repository(index) {
            if git.is_dir() && copy.modified.as_ref() != Some(&copy.original) {
                report.add(
                    git,
                    "has been replaced, and so was not given the settings that a command made in the old one",
                    [],
                );
            }
            record.discard_config_copy(index);
        } else if merge_config(git, &copy, scope, limits, report) {
            record.discard_config_copy(index);
        } else {
            is_done = false;
        }
    }
    is_done
}

/// `changes`, with the user's log-in put back into each address that the sandbox was given without it. Otherwise
/// `git remote rename` would delete the log-in.
pub(crate) fn restore_logins(changes: &Settings, current: &Settings) -> Settings {
    let mut restored = changes.clone();
    let is_address = |key: &Key| key.name.ends_with("url");
    let addresses = || current.iter().filter(|(key, _)| is_address(key)).flat_map(|(_, values)| values).flatten();
    for value in restored.iter_mut().filter(|(key, _)| is_address(key)).flat_map(|(_, values)| values).flatten() {
        // If the user has the address without a log-in too, that is the one that was meant.
        if !addresses().any(|original| original == value)
            && let Some(original) = addresses().find(|original| without_login(original) == *value)
        {
            value.clone_from(original);
        }
    }
    restored
}

fn merge_config(git: &Path, copy: &ConfigCopy, scope: &GuardScope, limits: &Limits, report: &mut Report) -> bool {
    let path = git.join("config");
    if copy.modified.as_ref() == Some(&copy.original) {
        return true;
    }
    let Some((given, left)) = Config::parse(&copy.original).zip(copy.modified.as_deref().and_then(Config::parse))
    else {
        report.add(&path, "is as it was: the command left its copy unreadable", []);
        return true;
    };
    let given = given.settings();
    let ConfigChanges { mut harmless, other } = ConfigChanges::between(&given, &left.settings(), git, scope);
    let has_changes = !harmless.is_empty();
    let mut conflicting = Settings::new();
    let merge = |text: &[u8]| {
        let Some(config) = Config::parse(text) else {
            conflicting = std::mem::take(&mut harmless);
            return text.to_vec();
        };
        // Where the user has changed a setting too, theirs stands.
        let current = config.settings();
        let as_given = |value: &Option<Vec<u8>>| value.as_deref().map(without_login);
        conflicting.extend(harmless.extract_if(.., |key, values| {
            let (current, given) = (current.get(key).into_iter().flatten(), given.get(key).into_iter().flatten());
            !current.clone().map(as_given).eq(given.map(as_given)) && !current.eq(values.iter())
        }));
        config.with(&restore_logins(&harmless, &current))
    };
    if has_changes && let Err(error) = edit_config(git, limits, merge) {
        let message = format_args!("could not be given these ({error}). The project's next run will try again:");
        report.add(&path, message, format_settings(&harmless));
        return false;
    }
    report.add_merged_settings(&path, &harmless);
    if !conflicting.is_empty() {
        report.add(&path, "was not given these, which were also changed outside:", format_settings(&conflicting));
    }
    if !other.is_empty() {
        let message = "was not given these, which could run a program. Set any that you want with `git config`:";
        report.add(&path, message, format_settings(&other));
    }
    true
}

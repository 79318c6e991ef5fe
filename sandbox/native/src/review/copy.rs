//! Carrying harmless settings from the sandbox's copy of a configuration to the user's own.

use std::io;
use std::path::Path;

use weir_l7::git::config::{Config, Key, Settings};
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_LOCK_TIMEOUT, REVIEW_BYTES};

use super::harmless::Changes;
use super::record::{Copy, Record};
use super::report::{Report, listed};
use super::shelter::Shelter;
use super::survey::Scope;
use crate::plan::git::without_login;

/// The largest configuration file that is read.
pub(crate) fn max_config_bytes(limits: &Limits) -> usize {
    limits.size(REVIEW_BYTES) / 8
}

/// Replaces the configuration of the git directory `git` atomically, under git's own lock.
pub(crate) fn edit_config(git: &Path, limits: &Limits, change: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
    Shelter::enter(git, limits.time(GIT_LOCK_TIMEOUT))?.edit(max_config_bytes(limits), change)
}

/// Carries over each copy in `record`. False if one could not be written, and must stay for another try.
pub(super) fn carry_over(record: &Record, scope: &Scope, limits: &Limits, report: &mut Report) -> bool {
    let mut is_done = true;
    for (index, git) in record.configs.iter().enumerate() {
        let Some(copy) = record.copy(index, max_config_bytes(limits)) else { continue };
        if !record.is_same_repository(index) {
            if git.is_dir() && copy.left.as_ref() != Some(&copy.given) {
                report.say(
                    git,
                    "has been replaced, and so was not given the settings that a command made in the old one",
                    [],
                );
            }
            record.forget_copy(index);
        } else if carry_one(git, &copy, scope, limits, report) {
            record.forget_copy(index);
        } else {
            is_done = false;
        }
    }
    is_done
}

/// `changes`, with the user's log-in put back into each address that the sandbox was given without it. Otherwise
/// `git remote rename` would delete the log-in.
pub(crate) fn with_logins(changes: &Settings, current: &Settings) -> Settings {
    let mut restored = changes.clone();
    let is_address = |key: &Key| key.name.ends_with("url");
    let addresses = || current.iter().filter(|(key, _)| is_address(key)).flat_map(|(_, values)| values).flatten();
    for value in restored.iter_mut().filter(|(key, _)| is_address(key)).flat_map(|(_, values)| values).flatten() {
        // If the user has the address without a log-in too, that is the one that was meant.
        if !addresses().any(|users| users == value)
            && let Some(users) = addresses().find(|users| without_login(users) == *value)
        {
            value.clone_from(users);
        }
    }
    restored
}

fn carry_one(git: &Path, copy: &Copy, scope: &Scope, limits: &Limits, report: &mut Report) -> bool {
    let path = git.join("config");
    if copy.left.as_ref() == Some(&copy.given) {
        return true;
    }
    let Some((given, left)) = Config::parse(&copy.given).zip(copy.left.as_deref().and_then(Config::parse)) else {
        report.say(&path, "is as it was: the command left its copy unreadable", []);
        return true;
    };
    let given = given.settings();
    let Changes { mut harmless, other } = Changes::between(&given, &left.settings(), git, scope);
    let has_changes = !harmless.is_empty();
    let mut overruled = Settings::new();
    let merge = |text: &[u8]| {
        let Some(config) = Config::parse(text) else {
            overruled = std::mem::take(&mut harmless);
            return text.to_vec();
        };
        // Where the user has changed a setting too, theirs stands.
        let current = config.settings();
        let as_given = |value: &Option<Vec<u8>>| value.as_deref().map(without_login);
        overruled.extend(harmless.extract_if(.., |key, values| {
            let (current, given) = (current.get(key).into_iter().flatten(), given.get(key).into_iter().flatten());
            !current.clone().map(as_given).eq(given.map(as_given)) && !current.eq(values.iter())
        }));
        config.with(&with_logins(&harmless, &current))
    };
    if has_changes && let Err(error) = edit_config(git, limits, merge) {
        let what = format_args!("could not be given these ({error}). The project's next run will try again:");
        report.say(&path, what, listed(&harmless));
        return false;
    }
    report.kept(&path, &harmless);
    if !overruled.is_empty() {
        report.say(&path, "was not given these, which were also changed outside:", listed(&overruled));
    }
    if !other.is_empty() {
        let what = "was not given these, which could run a program. Set any that you want with `git config`:";
        report.say(&path, what, listed(&other));
    }
    true
}

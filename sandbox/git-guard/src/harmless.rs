//! This module decides which changes to git's configuration and hooks are harmless, meaning that
//! they cannot make the host run a program.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use weir_sys::path::resolve_path;

use crate::config::{Key, Settings, Value};
use crate::project::Project;

/// A list of settings. Each row has a section, whether the section has a subsection, and the names
/// in it.
type SettingTable = [(&'static str, bool, &'static [&'static str])];
/// The row's settings have the form `section.SUBSECTION.name`.
const SUBSECTION: bool = true;
/// The row's settings have the form `section.name`.
const NO_SUBSECTION: bool = false;

/// The settings that everyday work writes, which are merged into the user's own configuration.
///
/// This is an allowlist, because git and its extensions keep adding settings that name programs.
const MERGEABLE: &SettingTable = &[
    (
        "branch",
        SUBSECTION,
        &[
            "merge",
            "rebase",
            "description",
            "gh-merge-base",
            "vscode-merge-base",
        ],
    ),
    (
        "core",
        NO_SUBSECTION,
        &[
            "repositoryformatversion",
            "filemode",
            "bare",
            "logallrefupdates",
            "ignorecase",
            "symlinks",
        ],
    ),
    (
        "core",
        NO_SUBSECTION,
        &["autocrlf", "eol", "sparsecheckout", "sparsecheckoutcone"],
    ),
    (
        "extensions",
        NO_SUBSECTION,
        &[
            "objectformat",
            "refstorage",
            "worktreeconfig",
            "relativeworktrees",
        ],
    ),
    ("index", NO_SUBSECTION, &["sparse"]),
    ("init", NO_SUBSECTION, &["defaultbranch"]),
    ("lfs", NO_SUBSECTION, &["repositoryformatversion"]),
    ("lfs", SUBSECTION, &["access", "locksverify"]),
    ("pull", NO_SUBSECTION, &["rebase", "ff"]),
    ("push", NO_SUBSECTION, &["autosetupremote"]),
    (
        "remote",
        SUBSECTION,
        &[
            "fetch",
            "tagopt",
            "prune",
            "promisor",
            "partialclonefilter",
            "gh-resolved",
        ],
    ),
    ("submodule", SUBSECTION, &["active"]),
    ("submodule", NO_SUBSECTION, &["active"]),
    ("user", NO_SUBSECTION, &["name", "email"]),
];
/// Preferences that run nothing. They are not merged, but they may stay in a file that either the
/// user or the sandbox could have written.
const PREFERENCES: &SettingTable = &[
    ("advice", NO_SUBSECTION, &["detachedhead"]),
    (
        "branch",
        NO_SUBSECTION,
        &["autosetupmerge", "autosetuprebase", "sort"],
    ),
    ("color", NO_SUBSECTION, &["ui"]),
    ("commit", NO_SUBSECTION, &["gpgsign", "verbose"]),
    (
        "core",
        NO_SUBSECTION,
        &[
            "precomposeunicode",
            "quotepath",
            "safecrlf",
            "longpaths",
            "untrackedcache",
            "whitespace",
        ],
    ),
    (
        "diff",
        NO_SUBSECTION,
        &["algorithm", "renames", "colormoved"],
    ),
    ("fetch", NO_SUBSECTION, &["prune", "prunetags"]),
    ("gc", NO_SUBSECTION, &["auto", "autodetach"]),
    ("maintenance", NO_SUBSECTION, &["auto"]),
    ("merge", NO_SUBSECTION, &["ff", "conflictstyle"]),
    ("push", NO_SUBSECTION, &["default", "followtags"]),
    (
        "rebase",
        NO_SUBSECTION,
        &["autosquash", "autostash", "updaterefs"],
    ),
    (
        "receive",
        NO_SUBSECTION,
        &["denynonfastforwards", "denydeletes", "denycurrentbranch"],
    ),
    ("remote", SUBSECTION, &["mirror"]),
    ("rerere", NO_SUBSECTION, &["enabled", "autoupdate"]),
    ("tag", NO_SUBSECTION, &["gpgsign", "sort"]),
    ("user", NO_SUBSECTION, &["signingkey", "useconfigonly"]),
];
/// The settings whose value is a repository's URL.
const URL_SETTINGS: [(&str, &str); 3] = [
    ("remote", "url"),
    ("remote", "pushurl"),
    ("submodule", "url"),
];
/// The settings whose value is a remote's name. git treats the value as a URL if no remote has that
/// name.
const REMOTE_NAME_SETTINGS: [(&str, &str); 2] = [("branch", "remote"), ("branch", "pushremote")];
/// The filter that `git lfs install` sets up.
const LFS_FILTER: [(&str, &str); 4] = [
    ("clean", "git-lfs clean -- %f"),
    ("smudge", "git-lfs smudge -- %f"),
    ("process", "git-lfs filter-process"),
    ("required", "true"),
];

/// The settings that differ between two versions of a configuration file. A removed setting has no
/// values.
#[derive(Default)]
pub struct ConfigChanges {
    /// The changes that may be applied to the user's own configuration.
    pub harmless: Settings,
    /// The changes that are not known to be harmless.
    pub other: Settings,
}

impl ConfigChanges {
    /// Refines [`harmless_changes`] with checks on the file system. `git` is the directory that the
    /// file is in.
    pub(crate) fn between(
        before: &Settings,
        after: &Settings,
        git: &Path,
        project: &Project,
    ) -> ConfigChanges {
        let ConfigChanges {
            mut harmless,
            mut other,
        } = harmless_changes(before, after);

        let is_work_tree = |key: &Key, values: &mut Vec<Value>| {
            (
                key.section.as_str(),
                key.subsection.is_some(),
                key.name.as_str(),
            ) == ("core", false, "worktree")
                && values.iter().all(|tree| {
                    is_safe_work_tree(git, tree.as_deref().unwrap_or_default(), project)
                })
        };
        harmless.extend(other.extract_if(.., is_work_tree));

        // The sandbox's home is in the state directory, and nothing watches the hooks of a
        // repository there.
        let leads_to_state = |key: &Key, values: &mut Vec<Value>| {
            let is_in_state = |address: &Vec<u8>| {
                let path = OsStr::from_bytes(address.strip_prefix(b"file://").unwrap_or(address));
                resolve_path(&project.root.join(path)).starts_with(&project.state_dir)
            };
            key.name.ends_with("url") && values.iter().flatten().any(is_in_state)
        };
        other.extend(harmless.extract_if(.., leads_to_state));
        ConfigChanges { harmless, other }
    }
}

/// Sorts the changes from `before` to `after` into the harmless ones and the rest.
///
/// `core.worktree` is always among the rest, because only the files around it can show that it is
/// safe.
pub fn harmless_changes(before: &Settings, after: &Settings) -> ConfigChanges {
    let removed = before
        .keys()
        .filter(|key| !after.contains_key(key))
        .map(|key| (key.clone(), Vec::new()));
    let set = after
        .iter()
        .filter(|(key, values)| before.get(key) != Some(values));
    let changes = removed.chain(set.map(|(key, values)| (key.clone(), values.clone())));
    let (harmless, other) =
        changes.partition(|(key, values)| is_harmless_change(key, values, before, after));
    ConfigChanges { harmless, other }
}

fn is_harmless_change(key: &Key, values: &[Value], before: &Settings, after: &Settings) -> bool {
    let is_removed = values.is_empty();
    let mut values = values
        .iter()
        .map(|value| value.as_deref().unwrap_or_default());
    let named = (key.section.as_str(), key.name.as_str());
    match key.subsection.as_deref() {
        // Removing a remote or a branch removes all its settings, and one that stayed would keep
        // its name taken.
        Some(_)
            if is_removed
                && ["remote", "branch"].contains(&named.0)
                && !has_section(after, key) =>
        {
            true
        }
        Some(_) if URL_SETTINGS.contains(&named) => values.all(is_plain_url),
        Some(_) if REMOTE_NAME_SETTINGS.contains(&named) => {
            values.all(|name| is_remote(name, before, after))
        }
        Some(b"lfs") if key.section == "filter" => {
            let standard = LFS_FILTER.iter().find(|(name, _)| *name == key.name);
            standard.is_some_and(|(_, standard)| values.eq([standard.as_bytes()]))
        }
        _ => is_listed(MERGEABLE, key),
    }
}

fn has_section(settings: &Settings, like: &Key) -> bool {
    settings
        .keys()
        .any(|key| key.section == like.section && key.subsection == like.subsection)
}

/// Returns whether `key` is a preference that runs nothing.
pub(crate) fn is_preference(key: &Key) -> bool {
    is_listed(PREFERENCES, key)
}

/// Returns whether `text` is a hook that git-lfs installs in every clone. Without those hooks, a
/// push leaves the large files behind.
pub fn is_lfs_hook(text: &[u8]) -> bool {
    let lines: Vec<&str> = str::from_utf8(text)
        .unwrap_or_default()
        .split_terminator('\n')
        .collect();
    let ["#!/bin/sh", check, call] = lines[..] else {
        return false;
    };
    let hook = call
        .strip_prefix("git lfs ")
        .and_then(|rest| rest.strip_suffix(" \"$@\""));

    // The check's message differs between versions of git-lfs, so any text that the shell does not
    // expand is accepted.
    let complaint = check.strip_prefix("command -v git-lfs >/dev/null 2>&1 || { ");
    let complaint = complaint
        .and_then(|rest| rest.strip_suffix("\"; exit 2; }"))
        .unwrap_or_default();
    let message = ["echo >&2 \"", r#"printf >&2 "\n%s\n\n" ""#]
        .iter()
        .find_map(|start| complaint.strip_prefix(start));
    let is_text = |message: &str| {
        !message
            .replace("\\n", "")
            .contains(['"', '$', '`', '\\', '\0'])
    };
    matches!(
        hook,
        Some("pre-push" | "post-checkout" | "post-commit" | "post-merge")
    ) && message.is_some_and(is_text)
}

fn is_listed(table: &SettingTable, key: &Key) -> bool {
    let has_subsection = key.subsection.is_some();
    table.iter().any(|(section, form, names)| {
        *section == key.section && *form == has_subsection && names.contains(&&*key.name)
    })
}

/// Returns whether `address` is an ordinary URL or path. `ext::` or a custom scheme would make git
/// start a program, and so might an option in the place of a host name.
fn is_plain_url(address: &[u8]) -> bool {
    let Ok(address) = str::from_utf8(address) else {
        return false;
    };
    let (scheme, rest) = address.split_once("://").unwrap_or(("file", address));
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !rest.starts_with('-')
        && !rest.contains("::")
        && rest
            .chars()
            .all(|c| c.is_alphanumeric() || "-._~/:@+%= ".contains(c))
}

/// Returns whether `name` is a remote that stays defined, or a plain URL. git treats any other name
/// as a directory, and a push there runs that directory's hooks.
fn is_remote(name: &[u8], before: &Settings, after: &Settings) -> bool {
    let stays_defined = |(key, urls): (&Key, &Vec<Value>)| {
        (
            key.section.as_str(),
            key.subsection.as_deref(),
            key.name.as_str(),
        ) == ("remote", Some(name), "url")
            && (before.contains_key(key) || urls.iter().flatten().all(|url| is_plain_url(url)))
    };
    name == b"." || (name.contains(&b':') && is_plain_url(name)) || after.iter().any(stays_defined)
}

/// Returns whether `tree` is a safe value for a submodule's `core.worktree`.
///
/// Outside the project, a checkout would overwrite the user's files. In a git directory, it would
/// overwrite git's own.
fn is_safe_work_tree(git: &Path, tree: &[u8], project: &Project) -> bool {
    let tree = resolve_path(&git.join(OsStr::from_bytes(tree)));
    project.git_dir.as_deref() != Some(git)
        && !git.starts_with(&tree)
        && !tree.starts_with(git)
        && tree
            .strip_prefix(&project.root)
            .is_ok_and(|relative| relative.iter().all(|part| part != ".git"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn is_harmless(before: &str, after: &str) -> bool {
        let [before, after] =
            [before, after].map(|text| Config::parse(text.as_bytes()).unwrap().settings());
        let project = Project {
            root: "/usr/bin".into(),
            state_dir: "/state".into(),
            ..Project::default()
        };
        ConfigChanges::between(&before, &after, Path::new("/usr/bin"), &project)
            .other
            .is_empty()
    }

    #[test]
    fn only_allowlisted_settings_are_harmless() {
        for text in [
            "[remote \"a\"]\nurl = git@a.test:b/c.git\nfetch = +refs/heads/*:refs/remotes/a/*",
            "[branch \"b\"]\nremote = https://a.test/b\nmerge = refs/heads/b",
            "[remote \"a\"]\nurl = https://a.test/b\n[branch \"b\"]\nremote = a",
        ] {
            assert!(is_harmless("", text) && is_harmless(text, ""), "{text}");
        }
        for text in [
            "[core]\nfsmonitor = x",
            "[core]\nworktree = ..",
            "[core]\nworktree = .",
            "[branch \"b\"]\npushRemote = target",
            "[include]\npath = x",
            "[remote \"a\"]\nuploadpack = x",
            "[remote \"a\"]\nurl = https://a.test\nurl = ext::x",
            "[remote \"a\"]\nurl = helper://x",
            "[remote \"a\"]\nurl = ssh://-oProxyCommand=x/a",
            "[branch \"b\"]\nremote = ext::x",
            "[user \"a\"]\nname = b",
            "[remote \"a\"]\nurl = /state/homes/a/home/b",
            "[filter \"lfs\"]\nclean = ./x",
        ] {
            assert!(!is_harmless("", text), "{text}");
        }
        assert!(!is_harmless("[transfer]\nfsckObjects", ""));
    }

    #[test]
    fn imitations_of_the_lfs_hook_are_rejected() {
        let hook = |message: &str, hook: &str| {
            let check = format!(
                "command -v git-lfs >/dev/null 2>&1 || {{ echo >&2 \"{message}\"; exit 2; }}"
            );
            is_lfs_hook(format!("#!/bin/sh\n{check}\ngit lfs {hook} \"$@\"\n").as_bytes())
        };
        assert!(hook("\\nInstall it.\\n", "pre-push"));
        assert!(
            !hook("$(x)", "pre-push")
                && !hook("\"; }; x; { \"", "pre-push")
                && !hook("", "pre-push; x")
        );
    }
}

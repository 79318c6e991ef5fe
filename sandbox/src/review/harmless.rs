//! Which changes to git's configuration can make the host run nothing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use weir_l7::git::config::{Key, Settings};

use super::survey::Scope;
use crate::plan::repository::pointed_to;

/// By section, and whether it has a subsection. This is a list of what is known to be safe, since git and its
/// extensions keep adding settings that name programs.
const PLAIN: [(&str, bool, &[&str]); 13] = [
    ("branch", true, &["merge", "rebase", "description", "gh-merge-base", "vscode-merge-base"]),
    ("core", false, &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "symlinks"]),
    ("core", false, &["autocrlf", "eol", "sparsecheckout", "sparsecheckoutcone"]),
    ("extensions", false, &["objectformat", "refstorage", "worktreeconfig"]),
    ("index", false, &["sparse"]),
    ("init", false, &["defaultbranch"]),
    ("lfs", false, &["repositoryformatversion"]),
    ("lfs", true, &["access", "locksverify"]),
    ("pull", false, &["rebase", "ff"]),
    ("push", false, &["autosetupremote"]),
    ("remote", true, &["fetch", "tagopt", "prune", "promisor", "partialclonefilter", "gh-resolved"]),
    ("submodule", true, &["active"]),
    ("user", false, &["name", "email"]),
];
/// Those whose value is a repository's address.
const ADDRESSES: [(&str, &str); 3] = [("remote", "url"), ("remote", "pushurl"), ("submodule", "url")];
/// Those whose value is a remote's name, or else is taken for an address.
const REMOTES: [(&str, &str); 2] = [("branch", "remote"), ("branch", "pushremote")];

/// What differs between two versions of a file. A setting that is gone has no values.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) harmless: Settings,
    pub(super) other: Settings,
}

impl Changes {
    /// `git` is the directory that the file is in.
    pub(super) fn between(before: &Settings, after: &Settings, git: &Path, scope: &Scope) -> Changes {
        let gone = before.keys().filter(|key| !after.contains_key(key)).map(|key| (key.clone(), Vec::new()));
        let set = after.iter().filter(|(key, values)| before.get(key) != Some(values));
        let (harmless, other) = gone.chain(set.map(|(key, values)| (key.clone(), values.clone()))).partition(
            |(key, values): &(Key, Vec<Option<Vec<u8>>>)| {
                let values = || values.iter().map(|value| value.as_deref().unwrap_or_default());
                let named = (key.section.as_str(), key.name.as_str());
                match key.subsection {
                    Some(_) if ADDRESSES.contains(&named) => values().all(is_plain_address),
                    Some(_) if REMOTES.contains(&named) => values().all(|name| is_remote(name, before, after)),
                    None if named == ("core", "worktree") => values().all(|tree| leads_into(git, tree, scope)),
                    _ => is_plain(key),
                }
            },
        );
        Changes { harmless, other }
    }
}

fn is_plain(key: &Key) -> bool {
    let ours = (key.section.as_str(), key.subsection.is_some());
    PLAIN
        .iter()
        .any(|(section, has_subsection, names)| (*section, *has_subsection) == ours && names.contains(&&*key.name))
}

/// `ext::`, or a scheme of its own, would have git start a program. So might an option in a host's place.
fn is_plain_address(address: &[u8]) -> bool {
    let Ok(address) = str::from_utf8(address) else { return false };
    let (scheme, rest) = address.split_once("://").unwrap_or(("file", address));
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !rest.starts_with('-')
        && !rest.contains("::")
        && rest.chars().all(|c| c.is_alphanumeric() || "-._~/:@+%= ".contains(c))
}

/// git takes a name that no remote has for a directory, and a push there runs that directory's hooks.
fn is_remote(name: &[u8], before: &Settings, after: &Settings) -> bool {
    let stays_defined = |(key, urls): (&Key, &Vec<Option<Vec<u8>>>)| {
        (key.section.as_str(), key.subsection.as_deref(), key.name.as_str()) == ("remote", Some(name), "url")
            && (before.contains_key(key) || urls.iter().flatten().all(|url| is_plain_address(url)))
    };
    name == b"." || (name.contains(&b':') && is_plain_address(name)) || after.iter().any(stays_defined)
}

/// A submodule names its work tree, which names it in turn. Anywhere else, a checkout would write over the user's
/// files, or over git's own.
fn leads_into(git: &Path, tree: &[u8], scope: &Scope) -> bool {
    let Ok(tree) = git.join(OsStr::from_bytes(tree)).canonicalize() else { return false };
    scope.git.as_deref() != Some(git)
        && tree.strip_prefix(&scope.root).is_ok_and(|within| within.iter().all(|part| part != ".git"))
        && pointed_to(&tree).is_some_and(|back| back == git)
}

#[cfg(test)]
mod tests {
    use weir_l7::git::config::Config;

    use super::*;

    fn is_harmless(before: &str, after: &str) -> bool {
        let [before, after] = [before, after].map(|text| Config::parse(text.as_bytes()).unwrap().settings());
        let scope = Scope { root: "/usr/bin".into(), ..Scope::default() };
        Changes::between(&before, &after, Path::new("/usr/bin"), &scope).other.is_empty()
    }

    #[test]
    fn only_what_is_known_to_run_nothing_is_harmless() {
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
        ] {
            assert!(!is_harmless("", text), "{text}");
        }
        assert!(!is_harmless("[transfer]\nfsckObjects", ""));
    }
}

//! Finding the files outside a git directory that git runs or reads as settings.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_l7::git::config::{Config, Entry};
use weir_limits::sandbox::GIT_SETTINGS_FILES;

use super::survey::GuardScope;
use super::{directory, shelter};
use crate::plan::git::{UserGitSettings, expand_home};
use crate::plan::resolve_path;

/// What git does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum GitRole {
    /// It reads settings from it.
    Config,
    /// It runs it, or what is in it if it is a directory.
    Hook,
    /// It follows it to a git directory, as it does a `.git` file or a `commondir`.
    Pointer,
}

/// A path that git obeys, which may not exist yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct SensitivePath {
    pub(super) path: PathBuf,
    pub(super) role: GitRole,
}

/// What the git directory `git` leads to in the project: `core.hooksPath`, includes, the programs that its
/// settings name, and the targets of its links. `worktrees` are its linked ones.
pub(super) fn find(
    git: &Path,
    worktrees: &[PathBuf],
    scope: &GuardScope,
    user_settings: &UserGitSettings,
    max_bytes: usize,
) -> Vec<SensitivePath> {
    let mut found = Vec::new();
    let mut add = |path: &Path, role| {
        // A link on the way is obeyed as much as the file at its end.
        let followed = crate::plan::ResolvedPath::new(path);
        let links = followed.links.into_iter().map(|(link, _)| SensitivePath { path: link, role: GitRole::Hook });
        found.extend(links.chain([SensitivePath { path: followed.path, role }]));
    };
    let (mut hooks, mut programs) = (user_settings.relative_hooks.clone(), Vec::new());
    let mut tree = match git.parent() {
        _ if scope.git_dir.as_deref() == Some(git) => scope.root.clone(),
        Some(parent) if git.ends_with(".git") => parent.to_owned(),
        _ => git.to_owned(),
    };

    let mut files = vec![git.join("config"), git.join("config.worktree")];
    for index in 0..GIT_SETTINGS_FILES.row().default {
        let Some(file) = usize::try_from(index).ok().and_then(|index| files.get(index)).cloned() else { break };
        let mut text = if index == 0 { shelter::read_config(git, max_bytes) } else { None };
        if text.is_none() && (index > 1 || file.is_symlink()) {
            add(&file, GitRole::Config);
        }
        text = text.or_else(|| directory::read_no_follow(&resolve_path(&file), max_bytes));
        for Entry { key, value } in text.as_deref().and_then(Config::parse).map(|it| it.entries()).unwrap_or_default() {
            let Some(value) = value else { continue };
            let path = expand_home(&value, &user_settings.home);
            match (key.section.as_str(), key.name.as_str()) {
                ("core", "hookspath") => hooks.push(path),
                ("core", "worktree") if tree == git => tree = git.join(OsStr::from_bytes(&value)),
                ("include" | "includeif", "path") => files.push(file.with_file_name("").join(path)),
                (_, name) if COMMAND_SETTINGS.contains(&name) => {
                    programs.extend(
                        value.split(u8::is_ascii_whitespace).map(|word| expand_home(word, &user_settings.home)),
                    );
                }
                _ => {}
            }
        }
    }

    let own = git.join("hooks");
    let in_each_tree = |path: &PathBuf| Vec::from_iter(worktrees.iter().chain([&tree]).map(|tree| tree.join(path)));
    for program in programs.iter().flat_map(in_each_tree).filter(|path| path.is_file()) {
        add(&program, GitRole::Hook);
    }
    for directory in hooks.iter().flat_map(in_each_tree).chain([own.clone()]) {
        if directory != own || own.is_symlink() {
            add(&directory, GitRole::Hook);
        }
        // husky's hooks are stubs in `.husky/_`, which run the scripts one level up.
        if directory.ends_with(".husky/_") {
            add(&directory.join(".."), GitRole::Hook);
        }
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten().take(MAX_HOOKS) {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                add(&entry.path(), GitRole::Hook);
            }
        }
    }
    let tree = resolve_path(&tree);
    let is_elsewhere = |path: &Path| {
        !worktrees.iter().chain([&tree]).any(|tree| tree.starts_with(path))
            && !git.starts_with(path)
            && !path.starts_with(&own)
    };
    found.retain(|SensitivePath { path, .. }| scope.contains(path) && is_elsewhere(path) && path.to_str().is_some());
    found
}

/// The settings whose value is a command line that git runs unasked.
const COMMAND_SETTINGS: [&str; 10] =
    ["clean", "smudge", "process", "fsmonitor", "textconv", "command", "external", "driver", "sshcommand", "helper"];
/// git knows about thirty hooks, so a directory that has many more entries is not one of hooks.
const MAX_HOOKS: usize = 256;

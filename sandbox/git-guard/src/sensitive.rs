//! This module finds sensitive paths: the files outside a git directory that git runs, or reads as
//! settings.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::sandbox::GIT_SETTINGS_FILES;
use weir_sys::path::{ResolvedPath, resolve_path};

use crate::config::{Config, Entry};
use crate::project::Project;
use crate::user_settings::{UserGitSettings, expand_home};
use crate::{directory, relocation};

/// The settings whose value is a command line that git runs automatically.
const COMMAND_SETTINGS: [&str; 10] = [
    "clean",
    "smudge",
    "process",
    "fsmonitor",
    "textconv",
    "command",
    "external",
    "driver",
    "sshcommand",
    "helper",
];
/// The number of a hooks directory's entries that are examined. git knows about thirty hooks.
const MAX_HOOKS: usize = 256;

/// What git does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum GitRole {
    /// git reads settings from the file.
    Config,
    /// git runs the file, or the files in it if it is a directory.
    Hook,
    /// git follows the file to a git directory, as it does a `.git` file or a `commondir`.
    Pointer,
}

/// A path that git runs or reads. It may not exist yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SensitivePath {
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) path: PathBuf,
    pub(crate) role: GitRole,
}

/// A sensitive path that a mount keeps the sandbox from changing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProtectedPath {
    pub(crate) sensitive: SensitivePath,
    /// For a configuration that the sandbox has a writable copy of, the path inside the sandbox of
    /// a symlink to that copy. It is mounted over the file if the first mount is lost. This is
    /// `None` for any other path.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) remount_symlink: Option<PathBuf>,
}

/// What a repository's configuration files refer to.
struct References {
    /// The repository's main work tree.
    work_tree: PathBuf,
    /// The included files, and any configuration file that is a symbolic link.
    config_files: Vec<PathBuf>,
    /// The values of `core.hooksPath`, which may be relative to a work tree.
    hooks_directories: Vec<PathBuf>,
    /// The words of the command lines that git runs, any of which may name a program in a work
    /// tree.
    command_words: Vec<PathBuf>,
}

/// Returns the sensitive paths that the git directory `git` refers to in the project.
///
/// They are `core.hooksPath`, included files, the programs that settings name, and the targets of
/// links. `worktrees` are the repository's linked worktrees.
pub(crate) fn find(
    git: &Path,
    worktrees: &[PathBuf],
    project: &Project,
    user_settings: &UserGitSettings,
    max_bytes: usize,
) -> Vec<SensitivePath> {
    let references = read_references(git, project, user_settings, max_bytes);
    let work_trees = || worktrees.iter().chain([&references.work_tree]);
    let in_each_tree = |path: &PathBuf| Vec::from_iter(work_trees().map(|tree| tree.join(path)));

    let mut paths = Vec::new();
    let mut add = |path: &Path, role| {
        // Changing a link on the way is as dangerous as changing the file at its end.
        let resolved = ResolvedPath::new(path);
        paths.extend(resolved.links.into_iter().map(|link| SensitivePath {
            path: link.path,
            role: GitRole::Hook,
        }));
        paths.push(SensitivePath {
            path: resolved.path,
            role,
        });
    };
    for file in &references.config_files {
        add(file, GitRole::Config);
    }
    for program in references
        .command_words
        .iter()
        .flat_map(in_each_tree)
        .filter(|path| path.is_file())
    {
        add(&program, GitRole::Hook);
    }

    let default_hooks = git.join("hooks");
    for directory in references
        .hooks_directories
        .iter()
        .flat_map(in_each_tree)
        .chain([default_hooks.clone()])
    {
        if directory != default_hooks || default_hooks.is_symlink() {
            add(&directory, GitRole::Hook);
        }
        // husky's hooks are stubs in `.husky/_`, which run the scripts one level up.
        if directory.ends_with(".husky/_") {
            add(&directory.join(".."), GitRole::Hook);
        }
        for entry in fs::read_dir(&directory)
            .into_iter()
            .flatten()
            .flatten()
            .take(MAX_HOOKS)
        {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                add(&entry.path(), GitRole::Hook);
            }
        }
    }

    // A whole work tree cannot be made read-only, and the git directory and its hooks are protected
    // separately.
    let main_tree = resolve_path(&references.work_tree);
    let is_protectable = |path: &Path| {
        !worktrees
            .iter()
            .chain([&main_tree])
            .any(|tree| tree.starts_with(path))
            && !git.starts_with(path)
            && !path.starts_with(&default_hooks)
    };
    paths.retain(|SensitivePath { path, .. }| project.contains(path) && is_protectable(path));
    paths
}

/// Reads the configuration of the git directory `git`, following its includes.
fn read_references(
    git: &Path,
    project: &Project,
    user_settings: &UserGitSettings,
    max_bytes: usize,
) -> References {
    let work_tree = match git.parent() {
        _ if project.git_dir.as_deref() == Some(git) => project.root.clone(),
        Some(parent) if git.ends_with(".git") => parent.to_owned(),
        _ => git.to_owned(),
    };
    let mut references = References {
        work_tree,
        config_files: Vec::new(),
        hooks_directories: user_settings.relative_hooks.clone(),
        command_words: Vec::new(),
    };

    // Included files are appended to this list as they are found.
    let mut files = vec![git.join("config"), git.join("config.worktree")];
    let first_included = files.len();
    let max_files = usize::try_from(GIT_SETTINGS_FILES.row().default).unwrap_or(usize::MAX);
    for index in 0..max_files {
        let Some(file) = files.get(index).cloned() else {
            break;
        };
        // The first file is `config` itself, which another run may have moved behind a symlink of
        // weir's.
        let mut text = if index == 0 {
            relocation::read_config(git, max_bytes)
        } else {
            None
        };
        if text.is_none() {
            if index >= first_included || file.is_symlink() {
                references.config_files.push(file.clone());
            }
            text = directory::read_no_follow(&resolve_path(&file), max_bytes);
        }
        let Some(config) = text.as_deref().and_then(Config::parse) else {
            continue;
        };

        for Entry { key, value } in config.entries() {
            let Some(value) = value else { continue };
            let path = expand_home(&value, &user_settings.home);
            match (key.section.as_str(), key.name.as_str()) {
                ("core", "hookspath") => references.hooks_directories.push(path),
                ("core", "worktree") if references.work_tree == git => {
                    references.work_tree = git.join(OsStr::from_bytes(&value));
                }
                ("include" | "includeif", "path") => files.push(file.with_file_name("").join(path)),
                (_, name) if COMMAND_SETTINGS.contains(&name) => {
                    let words = value.split(u8::is_ascii_whitespace);
                    references
                        .command_words
                        .extend(words.map(|word| expand_home(word, &user_settings.home)));
                }
                _ => {}
            }
        }
    }
    references
}

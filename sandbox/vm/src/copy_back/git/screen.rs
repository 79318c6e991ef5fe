//! Taking out of a guest's changes whatever could make the host's git run a program, before any of it is in place.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use weir_git_guard::config::{Config, Key, Settings};
use weir_limits::vm::LISTED_CONFLICTS;

use super::{
    CONFIG_FILES, GitDirectories, WEIR_GIT_SUBDIR, exists, fold_case, has_git_markers, index, is_named, read_host_text,
    read_text,
};
use crate::copy_back::apply::is_disk_failure;
use crate::copy_back::check::host_metadata;
use crate::copy_back::{Conflict, GuestVersion, Phase, RejectedChange, Transaction, with_path};
use crate::tree;
use weir_git_guard::{ConfigChanges, edit_config, harmless_changes, is_lfs_hook, restore_logins};

/// How much of a setting's name is shown.
const MAX_KEY_CHARS: usize = 100;

/// What a file is to the git directory that holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GitFileRole {
    /// A hook, or a file that sends git to another repository.
    HookOrRedirect,
    Config,
    CommonDir,
    /// The steps that `git rebase --continue` takes next, of which `exec` runs a command.
    RebaseTodo,
    Index,
    /// A lock that a killed process left, which would stop the host's git.
    Lock,
    Data,
}

impl GitFileRole {
    fn of(path: &Path, git: &Path) -> GitFileRole {
        let parts: Vec<String> = path.strip_prefix(git).unwrap_or(path).iter().map(fold_case).collect();
        match Vec::from_iter(parts.iter().map(String::as_str))[..] {
            ["hooks", name] if name.ends_with(".sample") => GitFileRole::Data,
            ["hooks" | "remotes" | "branches" | WEIR_GIT_SUBDIR, ..]
            | ["objects", "info", "alternates" | "http-alternates"] => GitFileRole::HookOrRedirect,
            [name] if CONFIG_FILES.contains(&name) => GitFileRole::Config,
            ["commondir"] => GitFileRole::CommonDir,
            ["rebase-merge", "git-rebase-todo"] => GitFileRole::RebaseTodo,
            ["index"] => GitFileRole::Index,
            [name] | ["refs" | "logs" | "objects" | "reftable", .., name] if name.ends_with(".lock") => {
                GitFileRole::Lock
            }
            _ => GitFileRole::Data,
        }
    }
}

impl Transaction<'_> {
    pub(in crate::copy_back) fn screen_git_files(&mut self) -> io::Result<()> {
        let refused = self.rejected.iter().map(|refusal| (&refusal.path, &refusal.version));
        self.git_dirs = GitDirectories::find(self.changes.iter().chain(refused), &self.manifest);
        for git in self.git_dirs.0.clone() {
            self.accept_refreshed_index(&git.join("index"));
        }
        for (path, version) in self.changes.clone() {
            let is_gitfile =
                is_named(&path, ".git") && matches!(version, GuestVersion::File { .. } | GuestVersion::Link { .. });
            let roles = self.git_dirs.enclosing(&path).map(|git| (git, GitFileRole::of(&path, git)));
            let (git, role) = roles.min_by_key(|(_, role)| *role as u8).unwrap_or((&path, GitFileRole::Data));
            let is_safe = match (&version, role) {
                (GuestVersion::File { .. }, GitFileRole::Lock) => {
                    self.changes.remove(&path);
                    continue;
                }
                _ if self.manifest.unscreened.iter().any(|named| path.starts_with(named)) => true,
                _ if is_gitfile => self.gitfile_target(&path).is_some(),
                (GuestVersion::Link { .. }, _) => self.git_dirs.innermost(&path).is_none(),
                // The host's file has settings that the guest was not given, and so cannot have moved elsewhere.
                (GuestVersion::Absent, GitFileRole::Config) if self.manifest.was_edited_for_the_guest(&path) => false,
                (GuestVersion::Absent, GitFileRole::HookOrRedirect | GitFileRole::Config | GitFileRole::CommonDir) => {
                    self.removes_repository(git)
                        || self.manifest.known.get(&path).is_none_or(|known| known.is_directory())
                }
                (
                    GuestVersion::Directory { .. },
                    GitFileRole::HookOrRedirect | GitFileRole::Config | GitFileRole::CommonDir,
                ) => self.manifest.known.get(&path).is_none_or(|known| known.is_directory()),
                (GuestVersion::File { .. }, GitFileRole::HookOrRedirect) => {
                    path.parent() == Some(&git.join("hooks"))
                        && self.text_after_changes(&path).is_some_and(|text| is_lfs_hook(&text))
                }
                (GuestVersion::File { .. }, GitFileRole::CommonDir) => self.is_usual_commondir(&path),
                (GuestVersion::File { .. }, GitFileRole::RebaseTodo) => {
                    self.text_after_changes(&path).is_some_and(|text| !has_exec(&text))
                }
                (GuestVersion::File { mode, .. }, GitFileRole::Config) => self.merge_config(&path, git, *mode)?,
                _ => true,
            };
            if !is_safe {
                self.reject(&path, Conflict::CouldRunProgram);
            }
        }
        Ok(())
    }

    /// Whether the changes would make a git directory of one that already holds hooks or settings. An earlier run could
    /// have left those while they meant nothing.
    pub(super) fn activates_planted_files(&self, git: &Path) -> bool {
        let is_removed = matches!(self.changes.get(&git.join("HEAD")), Some(GuestVersion::Absent));
        if is_removed || is_named(git, ".git") || has_git_markers(|name| exists(git, name)) {
            return false;
        }
        let is_harmless_config = |name: &&str| {
            let text = self.host_text(&git.join(name));
            let settings = text.as_deref().and_then(Config::parse).map(|config| config.settings());
            !exists(git, name)
                || settings.is_some_and(|it| self.classify_settings(&Settings::new(), &it, git).1.is_empty())
        };
        let is_sample = |entry: std::fs::DirEntry| entry.file_name().as_bytes().ends_with(b".sample");
        let has_only_samples = match host_metadata(&git.join("hooks")) {
            Some(hooks) if hooks.is_directory() => {
                git.join("hooks").read_dir().is_ok_and(|mut hooks| hooks.all(|hook| hook.is_ok_and(is_sample)))
            }
            other => other.is_none(),
        };
        let commondir = git.join("commondir");
        let leads_nowhere_else = !exists(git, "commondir")
            || (!self.changes.contains_key(&commondir) && self.is_usual_commondir(&commondir));
        !(CONFIG_FILES.iter().all(is_harmless_config)
            && has_only_samples
            && leads_nowhere_else
            && !exists(git, "rebase-merge/git-rebase-todo"))
    }

    pub(in crate::copy_back) fn removes_repository(&self, git: &Path) -> bool {
        match self.changes.get(&git.join("HEAD")) {
            Some(version) => matches!(version, GuestVersion::Absent),
            None => !exists(git, "HEAD"),
        }
    }

    /// An index that one side has only refreshed gives way to the other side's.
    fn accept_refreshed_index(&mut self, path: &Path) {
        let original = self.manifest.originals.get(path);
        let current = host_metadata(path);
        if !self.changes.contains_key(path) && self.manifest.known.get(path) == current.as_ref() {
            return;
        }
        let hosts = tree::open_file(path).ok().and_then(|file| index::digest(&file));
        let guests = match self.changes.get(path) {
            Some(GuestVersion::File { staged, .. }) => staged.open().ok().and_then(|file| index::digest(&file)),
            _ => None,
        };
        let are_alike = guests.is_some() && guests == hosts;
        if are_alike || (guests.is_some() && guests.as_ref() == original) {
            self.changes.remove(path);
        }
        if are_alike || (hosts.is_some() && hosts.as_ref() == original) {
            self.manifest.known.extend(current.map(|current| (path.into(), current)));
        }
    }

    /// Gives each existing configuration its new settings, under git's own lock.
    pub(in crate::copy_back) fn apply_settings(&mut self) -> io::Result<()> {
        while let Some((git, settings)) = self.settings.pop_first() {
            (self.attempt.checkpoint)(Phase::Apply)?;
            let edit = |text: &[u8]| {
                Config::parse(text).map_or_else(
                    || text.into(),
                    |config| config.with_changes(&restore_logins(&settings, &config.settings())),
                )
            };
            match edit_config(&git, self.attempt.limits, edit) {
                Ok(()) => {}
                Err(error) if is_disk_failure(&error) => return Err(with_path(&git.join("config"))(error)),
                Err(error) => self.abandon_repository(&git, Conflict::Io(error))?,
            }
        }
        Ok(())
    }

    /// Takes from the guest's file only the settings that it changed and that are harmless, so that the host's own
    /// changes stay. Returns false if one of the versions cannot be read.
    fn merge_config(&mut self, path: &Path, git: &Path, mode: u32) -> io::Result<bool> {
        let current = host_metadata(path);
        let original = match self.manifest.originals.get(path) {
            Some(original) => Some(original.clone()),
            None => (!self.manifest.known.contains_key(path)).then(Vec::new),
        };
        let given = self.manifest.substitutes.get(path).or(original.as_ref()).cloned();
        let hosts = if current.is_some() { self.host_text(path) } else { Some(Vec::new()) };
        let texts = [original, given, self.text_after_changes(path), hosts];
        let [Some(original), Some(given), Some(guests), Some(hosts)] =
            texts.each_ref().map(|text| Config::parse(text.as_ref()?))
        else {
            return Ok(false);
        };
        let (before, on_host) = (original.settings(), hosts.settings());
        let (mut harmless, other) = self.classify_settings(&given.settings(), &guests.settings(), git);
        harmless.retain(|key, values| on_host.get(key).map_or(&[][..], Vec::as_slice) != &values[..]);
        let wanted = harmless.len();
        harmless.retain(|key, _| on_host.get(key) == before.get(key));

        let Some(version) = self.changes.remove(path) else { return Ok(true) };
        let is_contested = harmless.len() < wanted || (current.is_none() && self.manifest.known.contains_key(path));
        if is_contested {
            // This sets the whole repository aside.
            self.rejected.push(RejectedChange { path: path.into(), version, conflict: Conflict::ChangedOnHost });
            return Ok(true);
        }
        if !other.is_empty() {
            let keys = other.keys().take(self.attempt.limits.size(LISTED_CONFLICTS));
            let keys = keys.map(|key| key.to_string().chars().take(MAX_KEY_CHARS).collect()).collect();
            self.rejected.push(RejectedChange { path: path.into(), version, conflict: Conflict::UnsafeSettings(keys) });
        }
        if harmless.is_empty() {
            return Ok(true);
        }
        if current.is_some() && path == git.join("config") {
            self.settings.insert(git.into(), harmless);
        } else {
            let (staged, mut file) = self.staging.create(self.manifest.tree_of(path).map_or(git, |tree| &tree.root))?;
            file.write_all(&hosts.with_changes(&harmless))?;
            self.changes
                .insert(path.into(), GuestVersion::File { staged, mode: current.map_or(mode, |current| current.mode) });
            self.manifest.known.extend(current.map(|current| (path.into(), current)));
        }
        Ok(true)
    }

    /// Divides the differences between two sets of settings into the harmless and the rest.
    fn classify_settings(&self, before: &Settings, after: &Settings, git: &Path) -> (Settings, Settings) {
        let ConfigChanges { mut harmless, mut other } = harmless_changes(before, after);
        // A submodule names its work tree, which names it in turn. Anywhere else, a checkout would write over the
        // user's files.
        let key = Key { section: "core".into(), subsection: None, name: "worktree".into() };
        let is_own_work_tree = |value: &Option<Vec<u8>>| {
            let tree = value.as_deref().and_then(|value| self.directory_at(git, value));
            tree.is_some_and(|tree| {
                self.git_dirs.innermost(&tree).is_none()
                    && self.gitfile_target(&tree.join(".git")).as_deref() == Some(git)
            })
        };
        if other.get(&key).is_some_and(|values| values.iter().all(is_own_work_tree)) {
            harmless.extend(other.remove_entry(&key));
        }
        (harmless, other)
    }

    /// Where a `.git` file leads, if that is to a submodule's or a worktree's directory inside another git directory.
    fn gitfile_target(&self, gitfile: &Path) -> Option<PathBuf> {
        let text = self.text_after_changes(gitfile)?;
        let text = text.strip_suffix(b"\n").unwrap_or(&text).strip_prefix(b"gitdir: ")?;
        let target = self.directory_at(gitfile.parent()?, text)?;
        let is_repository = |above: &Path| {
            above.ends_with(".git") || (self.manifest.is_root(above) && has_git_markers(|name| exists(above, name)))
        };
        let is_inside = target.ancestors().skip(1).any(is_repository);
        is_inside.then_some(target)
    }

    /// Whether the file leads from a worktree's directory to the repository that holds it.
    fn is_usual_commondir(&self, path: &Path) -> bool {
        let worktrees = path.ancestors().nth(2).filter(|above| above.ends_with("worktrees"));
        worktrees.and_then(Path::parent).is_some_and(|git| self.git_dirs.0.contains(git))
            && self.text_after_changes(path).is_some_and(|text| text == b"../..\n" || text == b"../..")
    }

    /// The directory of the guest's trees that `text` names from `base`, by a way with no link in it.
    fn directory_at(&self, base: &Path, text: &[u8]) -> Option<PathBuf> {
        // git drops a CR or what follows a NUL, and would then go somewhere else than we do.
        if text.iter().any(u8::is_ascii_control) {
            return None;
        }
        let (mut path, mut has_descended) = (base.to_owned(), false);
        for component in Path::new(OsStr::from_bytes(text)).components() {
            match component {
                Component::ParentDir if has_descended => return None,
                Component::ParentDir => drop(path.pop()),
                Component::CurDir => {}
                _ => {
                    path.push(component);
                    has_descended = true;
                }
            }
        }
        let is_directory = match self.changes.get(&path) {
            Some(version) => matches!(version, GuestVersion::Directory { .. }),
            None => self.manifest.known.get(&path).is_some_and(|known| known.is_directory()),
        };
        is_directory.then_some(path)
    }

    /// What a small file will hold once the changes are applied.
    fn text_after_changes(&self, path: &Path) -> Option<Vec<u8>> {
        match self.changes.get(path) {
            Some(GuestVersion::File { staged, .. }) => read_text(staged.open().ok()?, self.attempt.limits),
            Some(_) => None,
            None => self.host_text(path),
        }
    }

    fn host_text(&self, path: &Path) -> Option<Vec<u8>> {
        read_host_text(path, self.attempt.limits)
    }
}

fn has_exec(steps: &[u8]) -> bool {
    let mut commands = steps.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_start);
    commands.any(|line| line.starts_with(b"x") || line.starts_with(b"exec"))
}

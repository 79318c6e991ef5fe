//! Screens the changes that are to be copied back from a guest, and rejects every one that could
//! make the host's git run a program, before any change is applied.

use std::fs::DirEntry;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use weir_git_guard::config::{Config, Settings};
use weir_git_guard::is_lfs_hook;

use super::directories::GitDirectories;
use super::files::{
    CONFIG_FILES, WEIR_GIT_SUBDIR, fold_case, has_entry, has_git_markers, is_named, read_host_text,
};
use super::index;
use crate::copy_back::report::Conflict;
use crate::copy_back::transaction::Transaction;
use crate::copy_back::version::GuestVersion;
use crate::tree::{EntryMetadata, open_regular_file};

/// What a file means to the git directory that contains it. The most dangerous roles come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GitFileRole {
    /// A hook, or a file that points git at another repository.
    HookOrRedirect,
    Config,
    CommonDir,
    /// The steps that `git rebase --continue` will take, among which `exec` runs a command.
    RebaseTodo,
    Index,
    /// A lock file that a killed process left behind, and that would block the host's git.
    Lock,
    Data,
}

impl GitFileRole {
    fn of(path: &Path, git_dir: &Path) -> GitFileRole {
        let components: Vec<String> = path
            .strip_prefix(git_dir)
            .unwrap_or(path)
            .iter()
            .map(fold_case)
            .collect();
        let components: Vec<&str> = components.iter().map(String::as_str).collect();
        match components[..] {
            ["hooks", name] if name.ends_with(".sample") => Self::Data,
            ["hooks" | "remotes" | "branches" | WEIR_GIT_SUBDIR, ..]
            | ["objects", "info", "alternates" | "http-alternates"] => Self::HookOrRedirect,
            [name] if CONFIG_FILES.contains(&name) => Self::Config,
            ["commondir"] => Self::CommonDir,
            ["rebase-merge", "git-rebase-todo"] => Self::RebaseTodo,
            ["index"] => Self::Index,
            [name] | ["refs" | "logs" | "objects" | "reftable", .., name]
                if name.ends_with(".lock") =>
            {
                Self::Lock
            }
            _ => Self::Data,
        }
    }
}

impl Transaction<'_> {
    /// Finds the git directories among the changes, rejects the dangerous changes, and drops lock
    /// files and mere index refreshes.
    pub(in crate::copy_back) fn screen_git_files(&mut self) -> io::Result<()> {
        let rejected = self
            .rejected
            .iter()
            .map(|change| (&change.path, &change.version));
        self.git_dirs = GitDirectories::find(self.changes.iter().chain(rejected), &self.manifest);
        let indexes: Vec<PathBuf> = self
            .git_dirs
            .iter()
            .map(|git_dir| git_dir.join("index"))
            .collect();
        for index in indexes {
            self.reconcile_index(&index);
        }

        for (path, version) in self.changes.clone() {
            // Where git directories are nested, a file has a role in each, and the most dangerous
            // one counts.
            let roles = self
                .git_dirs
                .enclosing(&path)
                .map(|git_dir| (git_dir, GitFileRole::of(&path, git_dir)));
            let (git_dir, role) = roles
                .min_by_key(|(_, role)| *role)
                .unwrap_or((&path, GitFileRole::Data));
            if role == GitFileRole::Lock && matches!(version, GuestVersion::File { .. }) {
                self.changes.remove(&path);
            } else if !self.screen_change(&path, &version, git_dir, role)? {
                self.reject(&path, Conflict::CouldRunProgram);
            }
        }
        Ok(())
    }

    /// Returns whether a change is safe. A change to a configuration file is first reduced to its
    /// harmless settings.
    fn screen_change(
        &mut self,
        path: &Path,
        version: &GuestVersion,
        git_dir: &Path,
        role: GitFileRole,
    ) -> io::Result<bool> {
        use GitFileRole::{CommonDir, Config, HookOrRedirect, RebaseTodo};
        use GuestVersion::{Absent, Directory, File, Link};

        // The user has named these paths with `--rw`.
        if self
            .manifest
            .exempt_paths
            .iter()
            .any(|exempt| path.starts_with(exempt))
        {
            return Ok(true);
        }
        if is_named(path, ".git") && matches!(version, File { .. } | Link { .. }) {
            return Ok(self.gitfile_target(path).is_some());
        }

        let is_safe = match (version, role) {
            (Link { .. }, _) => self.git_dirs.innermost(path).is_none(),
            // The host's file has settings that the guest never saw, and so cannot have moved
            // elsewhere.
            (Absent, Config) if self.manifest.has_withheld_settings(path) => false,
            // The user's own hooks and settings may be removed only together with their whole
            // repository.
            (Absent, HookOrRedirect | Config | CommonDir) => {
                self.removes_repository(git_dir) || !self.manifest.has_non_directory(path)
            }
            (Directory { .. }, HookOrRedirect | Config | CommonDir) => {
                !self.manifest.has_non_directory(path)
            }
            // The only hooks that are accepted are those that Git LFS installs.
            (File { .. }, HookOrRedirect) => {
                path.parent() == Some(&git_dir.join("hooks"))
                    && self
                        .text_after_changes(path)
                        .is_some_and(|text| is_lfs_hook(&text))
            }
            (File { .. }, CommonDir) => self.is_standard_commondir(path),
            (File { .. }, RebaseTodo) => self
                .text_after_changes(path)
                .is_some_and(|todo| !has_exec_step(&todo)),
            (File { mode, .. }, Config) => self.merge_config(path, git_dir, *mode)?,
            _ => true,
        };
        Ok(is_safe)
    }

    /// Returns whether the changes would turn a directory that already holds hooks or unsafe
    /// settings into a git directory.
    ///
    /// An earlier run could have planted those files while they meant nothing to git.
    pub(super) fn activates_planted_files(&self, directory: &Path) -> bool {
        let is_being_removed = self
            .changes
            .get(&directory.join("HEAD"))
            .is_some_and(GuestVersion::is_absent);
        let is_already_git_dir =
            is_named(directory, ".git") || has_git_markers(|name| has_entry(directory, name));
        if is_being_removed || is_already_git_dir {
            return false;
        }

        let commondir = directory.join("commondir");
        let has_unsafe_commondir = has_entry(directory, "commondir")
            && (self.changes.contains_key(&commondir) || !self.is_standard_commondir(&commondir));
        has_unsafe_commondir
            || has_real_hooks(directory)
            || has_entry(directory, "rebase-merge/git-rebase-todo")
            || CONFIG_FILES.iter().any(|name| {
                has_entry(directory, name) && !self.is_harmless_host_config(directory, name)
            })
    }

    fn is_harmless_host_config(&self, git_dir: &Path, name: &str) -> bool {
        let Some(text) = read_host_text(&git_dir.join(name), self.attempt.limits) else {
            return false;
        };
        let Some(config) = Config::parse(&text) else {
            return false;
        };
        self.classify_settings(&Settings::new(), &config.settings(), git_dir)
            .other
            .is_empty()
    }

    /// Lets an index that one side has only refreshed give way to the other side's, so that the two
    /// do not conflict.
    fn reconcile_index(&mut self, path: &Path) {
        let current = EntryMetadata::read(path);
        let is_untouched =
            !self.changes.contains_key(path) && self.manifest.entries.get(path) == current.as_ref();
        if is_untouched {
            return;
        }

        let original_digest = self.manifest.originals.get(path);
        let host_digest = open_regular_file(path)
            .ok()
            .and_then(|file| index::digest(&file));
        let guest_digest = match self.changes.get(path) {
            Some(GuestVersion::File { staged, .. }) => {
                staged.open().ok().and_then(|file| index::digest(&file))
            }
            _ => None,
        };
        let sides_agree = guest_digest.is_some() && guest_digest == host_digest;
        let guest_only_refreshed =
            guest_digest.is_some() && guest_digest.as_ref() == original_digest;
        let host_only_refreshed = host_digest.is_some() && host_digest.as_ref() == original_digest;

        if sides_agree || guest_only_refreshed {
            self.changes.remove(path);
        }
        if (sides_agree || host_only_refreshed) && current.is_some() {
            self.manifest.update(path, current);
        }
    }
}

/// Returns whether the host's `directory` has a `hooks` entry that is anything but a directory of
/// git's sample hooks.
fn has_real_hooks(directory: &Path) -> bool {
    let hooks = directory.join("hooks");
    let Some(metadata) = EntryMetadata::read(&hooks) else {
        return false;
    };
    let is_sample = |entry: io::Result<DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name().as_bytes().ends_with(b".sample"))
    };
    let has_only_samples = metadata.is_directory()
        && hooks
            .read_dir()
            .is_ok_and(|mut entries| entries.all(is_sample));
    !has_only_samples
}

/// Returns whether a rebase's todo list has an `exec` step, or its short form `x`.
fn has_exec_step(todo: &[u8]) -> bool {
    let mut steps = todo
        .split(|byte| *byte == b'\n')
        .map(<[u8]>::trim_ascii_start);
    steps.any(|step| step.starts_with(b"x") || step.starts_with(b"exec"))
}

//! This module chooses the mounts that keep a sandbox from changing git's hooks and settings, which
//! would let it run code on the host.
//!
//! A mount can cover only a file that exists. The other paths are listed for the monitor, a host
//! process that watches the project during the run and quarantines what the sandbox writes there.
//! The monitor also restores a mount that the kernel has removed because the host replaced the file
//! under it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::sandbox::{GIT_MOUNTED, REVIEW_ENTRIES};

use crate::config::Config;
use crate::merge::max_config_bytes;
use crate::mounts::SandboxMounts;
use crate::project::{Project, ProjectAccess};
use crate::record::{HookCopy, RunRecord, copy_name};
use crate::sanitize::without_secrets;
use crate::sensitive::{self, GitRole, ProtectedPath, SensitivePath};
use crate::user_settings::UserGitSettings;
use crate::{directory, hooks, relocation, repository};

/// The directory, inside the sandbox, that has its copies of the configurations.
const CONFIG_COPIES: &str = "/.weir/git";
/// The directory, inside the sandbox, that has a symlink to each of those copies. If the symlink
/// that is mounted over a `config` is lost, the monitor mounts the one from here in its place.
const REMOUNT_SYMLINKS: &str = "/.weir/links";

/// How each sensitive path, meaning a file that the host's git runs or reads, is protected.
#[derive(Default)]
pub(crate) struct Protection {
    /// The paths that a mount protects.
    pub(crate) mounted: Vec<ProtectedPath>,
    /// The paths that are left to the monitor, mostly because they do not exist yet.
    pub(crate) watched: Vec<SensitivePath>,
    /// The git directories in which a `hooks` directory must be created before it can be mounted.
    pub(crate) without_hooks: Vec<PathBuf>,
}

/// Adds protective mounts to a sandbox's mounts, and collects them in a [`Protection`].
pub(crate) struct ProtectionPlanner<'a> {
    pub(crate) mounts: &'a mut dyn SandboxMounts,
    pub(crate) project: &'a Project,
    pub(crate) access: ProjectAccess,
    pub(crate) user_settings: &'a UserGitSettings,
    pub(crate) limits: &'a Limits,
    pub(crate) protection: Protection,
}

impl ProtectionPlanner<'_> {
    /// Returns the git directories that get mounts: those of the project's repository and of its
    /// submodules.
    ///
    /// The rest of `all` are left to the monitor. Mounts in a nested repository would keep `rm -rf`
    /// from removing it.
    pub(crate) fn repositories_to_mount(&self, all: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let Some(git) = &self.project.git_dir else {
            return Vec::new();
        };
        let is_submodule = |path: &&PathBuf| {
            path.starts_with(git.join("modules")) && path.join("objects").is_dir()
        };
        let submodules = all.iter().filter(is_submodule);
        [git]
            .into_iter()
            .chain(submodules)
            .take(self.limits.size(GIT_MOUNTED))
            .cloned()
            .collect()
    }

    /// Makes the `hooks` directory of the git directory `git` read-only.
    pub(crate) fn protect_hooks(&mut self, git: &Path) {
        let hooks = git.join("hooks");
        // For a symlink, `protect_work_tree` protects the target instead.
        if !self.needs_protection(&hooks) || hooks.is_symlink() {
            return;
        }
        if hooks.symlink_metadata().is_err() {
            // A missing directory is created as a mount point, but only for a sandbox that could
            // otherwise create it on the host itself.
            if self.access != ProjectAccess::Direct || !user_can_write(git) {
                return;
            }
            self.protection.without_hooks.push(git.to_owned());
        }
        self.mounts.make_read_only(&hooks);
        let sensitive = SensitivePath {
            path: hooks,
            role: GitRole::Hook,
        };
        self.protection.mounted.push(ProtectedPath {
            sensitive,
            remount_symlink: None,
        });
    }

    /// Gives the sandbox a writable copy of a repository's configuration, or makes the file
    /// read-only if it cannot be copied.
    pub(crate) fn protect_config(&mut self, git: &Path, record: &mut RunRecord) {
        let config = git.join("config");
        if !self.needs_protection(&config) {
            return;
        }

        let text = relocation::read_config(git, max_config_bytes(self.limits));
        let mut remount_symlink = None;
        if text.as_deref().and_then(Config::parse).is_some() && user_can_write(git) {
            let name = copy_name(record.configs.len());
            let copy = Path::new(CONFIG_COPIES).join(&name);
            let symlink = Path::new(REMOUNT_SYMLINKS).join(&name);
            // git replaces the file by renaming another over it, which a mount forbids. But git
            // follows a symlink first, so what is mounted is a symlink to the copy.
            self.mounts
                .bind_writable(Path::new(CONFIG_COPIES), &record.shared_dir());
            self.mounts.add_symlink(&symlink, copy.clone());
            self.mounts.overlay_symlink(&config, copy);
            // During the run, the real file is moved into this subdirectory (see `relocation`). The
            // empty overlay hides it from the sandbox.
            self.mounts
                .overlay_empty_directory(&git.join(relocation::DIRECTORY_NAME));
            record.configs.push(git.into());
            remount_symlink = Some(symlink);
        } else if config
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_file())
        {
            self.mounts.make_read_only(&config);
        } else {
            return;
        }
        let sensitive = SensitivePath {
            path: config,
            role: GitRole::Config,
        };
        self.protection.mounted.push(ProtectedPath {
            sensitive,
            remount_symlink,
        });
    }

    /// Protects the files that tie a repository to the extra work trees that `git worktree add`
    /// creates.
    pub(crate) fn protect_worktrees(&mut self, git: &Path) {
        // If the project is such a worktree, two files lead git to its repository. Neither may be
        // pointed elsewhere.
        if let Some(worktree_dir) = repository::gitfile_target(&self.project.root)
            && worktree_dir.starts_with(git)
        {
            for pointer in [
                self.project.root.join(".git"),
                worktree_dir.join("commondir"),
            ] {
                if self.needs_protection(&pointer)
                    && pointer
                        .symlink_metadata()
                        .is_ok_and(|metadata| metadata.is_file())
                {
                    self.mounts.make_read_only(&pointer);
                }
            }
        }

        // `git gc` prunes a worktree whose `.git` file is missing, so the sandbox gets an empty
        // file for each one that it cannot see.
        for gitfile in repository::worktree_gitfiles(git, self.limits.size(REVIEW_ENTRIES)) {
            if !self.mounts.is_visible(&gitfile) {
                self.mounts.add_empty_file(&gitfile);
            }
        }
    }

    /// Protects the sensitive paths in the work tree, except those in `writable_paths`, which the
    /// user has shared with `--rw`.
    ///
    /// A sandbox with direct access gets a writable copy of each hooks directory, which is added to
    /// `record` (see `hooks`). Every other path that exists becomes read-only.
    pub(crate) fn protect_work_tree(
        &mut self,
        repositories: &BTreeSet<PathBuf>,
        writable_paths: &[PathBuf],
        record: &mut RunRecord,
    ) {
        for sensitive in self.find_sensitive_paths(repositories) {
            let path = &sensitive.path;
            let is_shared_by_user = writable_paths
                .iter()
                .any(|shared| self.is_below_root(shared) && path.starts_with(shared));
            let is_in_copy = record.hooks.iter().any(|copy| path.starts_with(&copy.path));
            if is_shared_by_user || !self.needs_protection(path) || is_in_copy {
                continue;
            }

            let exists = path
                .symlink_metadata()
                .is_ok_and(|metadata| metadata.is_file() || metadata.is_dir());
            if !exists {
                self.protection.watched.push(sensitive);
                continue;
            }
            if self.access == ProjectAccess::Direct && self.is_copyable_hooks_directory(&sensitive)
            {
                self.mounts
                    .bind_writable(path, &record.hooks_copy(record.hooks.len()));
                record.hooks.push(HookCopy::planned(path.clone()));
            } else {
                self.mounts.make_read_only_unpinned(path);
            }
            self.protection.mounted.push(ProtectedPath {
                sensitive,
                remount_symlink: None,
            });
        }
    }

    /// Returns the paths in the project that these repositories, and the user's global settings,
    /// make git run or read.
    fn find_sensitive_paths(&self, repositories: &BTreeSet<PathBuf>) -> BTreeSet<SensitivePath> {
        let mut all = BTreeSet::new();
        for git in repositories
            .iter()
            .filter(|git| git.join("objects").is_dir())
        {
            let is_its_worktree = |tree: &&PathBuf| {
                repository::gitfile_target(tree)
                    .is_some_and(|target| target.starts_with(git.join("worktrees")))
            };
            let worktrees: Vec<_> = repositories
                .iter()
                .filter(is_its_worktree)
                .cloned()
                .collect();
            let max_bytes = max_config_bytes(self.limits);
            all.extend(sensitive::find(
                git,
                &worktrees,
                self.project,
                self.user_settings,
                max_bytes,
            ));
        }

        let with_role = |role| {
            move |path: &PathBuf| SensitivePath {
                path: path.clone(),
                role,
            }
        };
        let sources = self
            .user_settings
            .sources
            .iter()
            .map(with_role(GitRole::Config));
        // The files that the global settings name are shared with every sandbox, so no sandbox may
        // replace one with a symlink to another file.
        let named = self
            .user_settings
            .named_paths
            .iter()
            .map(with_role(GitRole::Hook));
        all.extend(
            sources
                .chain(named)
                .filter(|sensitive| self.is_below_root(&sensitive.path)),
        );
        all
    }

    fn is_copyable_hooks_directory(&self, SensitivePath { path, role }: &SensitivePath) -> bool {
        let is_in_git_dir = self
            .project
            .git_dir
            .as_ref()
            .is_some_and(|git| path.starts_with(git));
        *role == GitRole::Hook && !is_in_git_dir && hooks::list(path, self.limits).is_ok()
    }

    /// Covers each configuration file that contains a secret with a read-only copy that does not.
    ///
    /// `copied` lists the git directories to skip, because the sandbox already has a writable copy
    /// of their `config` without its secrets.
    pub(crate) fn hide_secrets(&mut self, repositories: &BTreeSet<PathBuf>, copied: &[PathBuf]) {
        let read_only = self
            .protection
            .mounted
            .iter()
            .filter(|mounted| mounted.remount_symlink.is_none());
        let read_only = read_only.map(|mounted| &mounted.sensitive);
        let included = read_only
            .filter(|file| file.role == GitRole::Config)
            .map(|file| file.path.clone());
        let in_git_dirs = repositories
            .iter()
            .flat_map(|git| [git.join("config"), git.join("config.worktree")]);
        let is_copied = |file: &PathBuf| copied.iter().any(|git| git.join("config") == *file);
        let files: BTreeSet<_> = in_git_dirs
            .chain(included)
            .filter(|file| !is_copied(file) && !self.project.is_exempt(file))
            .collect();

        for file in &files {
            let text = directory::read_no_follow(file, max_config_bytes(self.limits));
            if let Some(sanitized) = text.as_deref().and_then(without_secrets) {
                self.mounts.overlay_file(file, sanitized);
            }
        }
    }

    /// Returns whether the sandbox could write to `path`, and the user has not asked for that with
    /// `--rw`.
    fn needs_protection(&self, path: &Path) -> bool {
        self.mounts.is_writable(path) && !self.project.is_exempt(path)
    }

    fn is_below_root(&self, path: &Path) -> bool {
        path.starts_with(&self.project.root) && path != self.project.root
    }
}

/// Returns whether the host's file permissions let this process write to `directory`.
fn user_can_write(directory: &Path) -> bool {
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_ok()
}

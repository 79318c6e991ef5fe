//! This module chooses the mounts that keep a sandbox from changing git's hooks and settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::sandbox::{GIT_MOUNTED, REVIEW_ENTRIES};

use crate::config::Config;
use crate::merge::max_config_bytes;
use crate::mounts::SandboxMounts;
use crate::project::Project;
use crate::record::{HookCopy, RunRecord, copy_name};
use crate::sanitize::without_secrets;
use crate::sensitive::{self, GitRole, ProtectedPath, SensitivePath};
use crate::user_settings::UserGitSettings;
use crate::{directory, hooks, relocation, repository};

/// The directory, inside the sandbox, that has its copies of the configurations.
const CONFIG_COPIES: &str = "/.weir/git";
/// The directory, inside the sandbox, that has spare links to those copies for the monitor to mount again.
const CONFIG_LINKS: &str = "/.weir/links";

/// How each sensitive path is protected.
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
    pub(crate) user_settings: &'a UserGitSettings,
    pub(crate) limits: &'a Limits,
    pub(crate) protection: Protection,
}

impl ProtectionPlanner<'_> {
    /// Returns the git directories of the project's repository and its submodules. Other repositories get no mounts, which would keep `rm -rf` from removing them.
    pub(crate) fn own_repositories(&self, all: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let Some(git) = &self.project.git_dir else { return Vec::new() };
        let is_submodule = |path: &&PathBuf| {
            path.starts_with(git.join("modules")) && path.to_str().is_some() && path.join("objects").is_dir()
        };
        let own = [git].into_iter().chain(all.iter().filter(is_submodule));
        own.take(self.limits.size(GIT_MOUNTED)).cloned().collect()
    }

    /// Makes a repository's hooks read-only. With `can_create`, a missing hooks directory is created for that purpose.
    pub(crate) fn protect_hooks(&mut self, git: &Path, can_create: bool) {
        let hooks = git.join("hooks");
        let is_missing = hooks.symlink_metadata().is_err();
        if !self.needs_protection(&hooks) || hooks.is_symlink() || (is_missing && !(can_create && is_writable(git))) {
            return;
        }
        if is_missing {
            self.protection.without_hooks.push(git.to_owned());
        }
        self.mounts.make_read_only(&hooks);
        self.protection
            .mounted
            .push(ProtectedPath { sensitive: SensitivePath { path: hooks, role: GitRole::Hook }, link: None });
    }

    /// Gives the sandbox a writable copy of a repository's configuration, or makes the file read-only if it cannot be copied.
    pub(crate) fn protect_config(&mut self, git: &Path, record: &mut RunRecord) {
        let config = git.join("config");
        if !self.needs_protection(&config) {
            return;
        }

        let text = relocation::read_config(git, max_config_bytes(self.limits));
        let mut link = None;
        if text.as_deref().and_then(Config::parse).is_some() && is_writable(git) {
            let name = copy_name(record.configs.len());
            let copy = Path::new(CONFIG_COPIES).join(&name);
            let spare_link = Path::new(CONFIG_LINKS).join(&name);
            // git replaces the file by renaming another over it, which a mount forbids. But git follows a link first, so the mount is a link to the copy.
            self.mounts.bind_writable(Path::new(CONFIG_COPIES), &record.shared_dir());
            self.mounts.add_symlink(&spare_link, copy.clone());
            self.mounts.overlay_symlink(&config, copy);
            self.mounts.overlay_empty_directory(&git.join(relocation::DIRECTORY_NAME));
            record.configs.push(git.into());
            link = Some(spare_link);
        } else if config.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            self.mounts.make_read_only(&config);
        } else {
            return;
        }
        self.protection
            .mounted
            .push(ProtectedPath { sensitive: SensitivePath { path: config, role: GitRole::Config }, link });
    }

    /// Keeps a linked worktree pointing at its repository, and keeps `git gc` from pruning the worktrees that the sandbox cannot see.
    pub(crate) fn protect_worktrees(&mut self, git: &Path) {
        if let Some(own) = repository::gitfile_target(&self.project.root).filter(|own| own.starts_with(git)) {
            for pointer in [self.project.root.join(".git"), own.join("commondir")] {
                if self.needs_protection(&pointer)
                    && pointer.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
                {
                    self.mounts.make_read_only(&pointer);
                }
            }
        }
        for other in repository::worktree_gitfiles(git, self.limits.size(REVIEW_ENTRIES)) {
            if !self.mounts.is_visible(&other) && other.to_str().is_some() {
                self.mounts.add_empty_file(&other);
            }
        }
    }

    /// Protects the sensitive paths in the work tree, except those in `writable_paths`, which the user has shared with `--rw`.
    ///
    /// With a `record`, the sandbox gets a writable copy of each hooks directory instead of a read-only mount.
    pub(crate) fn protect_work_tree(
        &mut self,
        repositories: &BTreeSet<PathBuf>,
        writable_paths: &[PathBuf],
        mut record: Option<&mut RunRecord>,
    ) {
        for sensitive in self.find_sensitive_paths(repositories) {
            let path = &sensitive.path;
            let is_shared_by_user =
                writable_paths.iter().any(|shared| self.is_below_root(shared) && path.starts_with(shared));
            let is_copied = |record: &RunRecord| record.hooks.iter().any(|copy| path.starts_with(&copy.path));
            if is_shared_by_user || !self.needs_protection(path) || record.as_deref().is_some_and(is_copied) {
                continue;
            }

            let exists = path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() || metadata.is_dir());
            if !exists {
                self.protection.watched.push(sensitive);
                continue;
            }
            if let Some(record) = &mut record
                && self.is_copyable_hooks_directory(&sensitive)
            {
                self.mounts.bind_writable(path, &record.hooks_copy(record.hooks.len()));
                record.hooks.push(HookCopy { path: path.clone(), given: 0 });
            } else {
                self.mounts.make_read_only_unpinned(path);
            }
            self.protection.mounted.push(ProtectedPath { sensitive, link: None });
        }
    }

    /// Returns the paths in the project that these repositories, and the user's global settings, make git run or read.
    fn find_sensitive_paths(&self, repositories: &BTreeSet<PathBuf>) -> BTreeSet<SensitivePath> {
        let mut all = BTreeSet::new();
        for git in repositories.iter().filter(|git| git.join("objects").is_dir()) {
            let is_its_worktree = |tree: &&PathBuf| {
                repository::gitfile_target(tree).is_some_and(|own| own.starts_with(git.join("worktrees")))
            };
            let worktrees: Vec<_> = repositories.iter().filter(is_its_worktree).cloned().collect();
            let max_bytes = max_config_bytes(self.limits);
            all.extend(sensitive::find(git, &worktrees, self.project, self.user_settings, max_bytes));
        }

        let with_role = |role| move |path: &PathBuf| SensitivePath { path: path.clone(), role };
        let sources = self.user_settings.sources.iter().map(with_role(GitRole::Config));
        // Every sandbox is given what these paths lead to, so no sandbox may make them lead elsewhere.
        let named = self.user_settings.named_paths.iter().map(with_role(GitRole::Hook));
        let is_in_project =
            |SensitivePath { path, .. }: &SensitivePath| self.is_below_root(path) && path.to_str().is_some();
        all.extend(sources.chain(named).filter(is_in_project));
        all
    }

    fn is_copyable_hooks_directory(&self, SensitivePath { path, role }: &SensitivePath) -> bool {
        let is_in_git_dir = self.project.git_dir.as_ref().is_some_and(|git| path.starts_with(git));
        *role == GitRole::Hook && !is_in_git_dir && hooks::list(path, self.limits).is_ok()
    }

    /// Overlays each other configuration in the project that contains a secret with a read-only copy that does not.
    ///
    /// `copied` lists the git directories whose `config` the sandbox already has a writable copy of.
    pub(crate) fn hide_secrets(&mut self, repositories: &BTreeSet<PathBuf>, copied: &[PathBuf]) {
        let mounted = self.protection.mounted.iter().filter(|mounted| mounted.link.is_none());
        let mounted = mounted.map(|mounted| &mounted.sensitive);
        let included = mounted.filter(|file| file.role == GitRole::Config).map(|file| file.path.clone());
        let own = repositories.iter().flat_map(|git| [git.join("config"), git.join("config.worktree")]);
        let is_copied = |file: &PathBuf| copied.iter().any(|git| git.join("config") == *file);
        let files: BTreeSet<_> =
            own.chain(included).filter(|file| !is_copied(file) && !self.project.is_exempt(file)).collect();

        for file in files.iter().filter(|file| file.to_str().is_some()) {
            let text = directory::read_no_follow(file, max_config_bytes(self.limits));
            if let Some(sanitized) = text.as_deref().and_then(without_secrets) {
                self.mounts.overlay_file(file, sanitized);
            }
        }
    }

    fn needs_protection(&self, path: &Path) -> bool {
        self.mounts.is_writable(path) && !self.project.is_exempt(path)
    }

    fn is_below_root(&self, path: &Path) -> bool {
        path.starts_with(&self.project.root) && path != self.project.root
    }
}

fn is_writable(directory: &Path) -> bool {
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_ok()
}

//! Choosing the mounts that keep git's hooks and settings from a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use weir_l7::git::config::Config;
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_MOUNTED, REVIEW_ENTRIES};

use super::copy::max_config_bytes;
use super::guard::ProtectedPath;
use super::hooks::{self, HookCopy};
use super::obeyed::{self, GitRole, SensitivePath};
use super::record::{RunRecord, copy_name};
use super::survey::GuardScope;
use super::{directory, shelter};
use crate::plan::git::without_secrets;
use crate::plan::layout::{Access, MountSource};
use crate::plan::{SandboxPlan, repository};

/// Where the sandbox's copies of the configurations are.
const CONFIG_COPIES: &str = "/.weir/git";
/// Where the links to those copies are kept, for the guard to mount again.
const CONFIG_LINKS: &str = "/.weir/links";

/// What protects each path that git obeys.
#[derive(Default)]
pub(super) struct Protection {
    pub(super) mounted: Vec<ProtectedPath>,
    /// These are left to the guard, mostly because they do not exist yet.
    pub(super) watched: Vec<SensitivePath>,
    /// The git directories that lack a `hooks` directory to mount.
    pub(super) without_hooks: Vec<PathBuf>,
}

/// Adds mounts to a plan.
pub(super) struct ProtectionPlanner<'a> {
    pub(super) plan: &'a mut SandboxPlan,
    pub(super) scope: &'a GuardScope,
    pub(super) limits: &'a Limits,
    pub(super) protection: Protection,
}

impl ProtectionPlanner<'_> {
    /// The project's repository and its submodules. A mount would keep `rm -rf` from removing any other.
    pub(super) fn own_repositories(&self, all: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let Some(git) = &self.scope.git_dir else { return Vec::new() };
        let is_submodule = |path: &&PathBuf| {
            path.starts_with(git.join("modules")) && path.to_str().is_some() && path.join("objects").is_dir()
        };
        let own = [git].into_iter().chain(all.iter().filter(is_submodule));
        own.take(self.limits.size(GIT_MOUNTED)).cloned().collect()
    }

    /// Makes the hooks read-only. With `can_create`, that includes hooks that are yet to be installed.
    pub(super) fn protect_hooks(&mut self, git: &Path, can_create: bool) {
        let hooks = git.join("hooks");
        let is_missing = hooks.symlink_metadata().is_err();
        if !self.needs_protection(&hooks) || hooks.is_symlink() || (is_missing && !(can_create && is_writable(git))) {
            return;
        }
        self.protection.without_hooks.extend(is_missing.then(|| git.to_owned()));
        self.plan.layout.make_read_only(&hooks);
        self.protection
            .mounted
            .push(ProtectedPath { sensitive: SensitivePath { path: hooks, role: GitRole::Hook }, link: None });
    }

    /// Gives the sandbox a copy of the configuration, or makes it read-only if it cannot be copied.
    pub(super) fn protect_config(&mut self, git: &Path, record: &mut RunRecord) {
        let config = git.join("config");
        if !self.needs_protection(&config) {
            return;
        }
        let text = shelter::read_config(git, max_config_bytes(self.limits));
        let layout = &mut self.plan.layout;
        let mut link = None;
        if text.as_deref().and_then(Config::parse).is_some() && is_writable(git) {
            let name = copy_name(record.configs.len());
            let (copy, spare) = (Path::new(CONFIG_COPIES).join(&name), Path::new(CONFIG_LINKS).join(&name));
            // git replaces the file by renaming another over it, which a mount forbids. But it follows a link first.
            layout.insert(Path::new(CONFIG_COPIES), MountSource::host(&record.shared_dir(), Access::Write, true));
            layout.insert(&spare, MountSource::Symlink(copy.clone()));
            layout.overlay_symlink(&config, copy);
            layout.insert(&git.join(shelter::DIRECTORY_NAME), MountSource::Tmpfs { writable: false });
            record.configs.push(git.into());
            link = Some(spare);
        } else if config.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            layout.make_read_only(&config);
        } else {
            return;
        }
        self.protection
            .mounted
            .push(ProtectedPath { sensitive: SensitivePath { path: config, role: GitRole::Config }, link });
    }

    /// Ties a linked worktree to its repository, and keeps `git gc` from forgetting the ones that it cannot see.
    pub(super) fn protect_worktrees(&mut self, git: &Path) {
        if let Some(own) = repository::gitfile_target(&self.scope.root).filter(|own| own.starts_with(git)) {
            for pointer in [self.scope.root.join(".git"), own.join("commondir")] {
                if self.needs_protection(&pointer)
                    && pointer.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
                {
                    self.plan.layout.make_read_only(&pointer);
                }
            }
        }
        for other in repository::worktree_gitfiles(git, self.limits.size(REVIEW_ENTRIES)) {
            if !self.plan.layout.is_visible(&other) && other.to_str().is_some() {
                self.plan.layout.try_insert(&other, MountSource::File(String::new()));
            }
        }
    }

    /// Protects what these repositories, and the user's own settings, make git obey in the work tree. `named` has
    /// the paths that the user has shared with `--rw`. With a `record`, directories of hooks are copied into it.
    pub(super) fn protect_work_tree(
        &mut self,
        repositories: &BTreeSet<PathBuf>,
        named: &[PathBuf],
        mut record: Option<&mut RunRecord>,
    ) {
        let mut all = BTreeSet::new();
        for git in repositories.iter().filter(|git| git.join("objects").is_dir()) {
            let is_its_worktree = |tree: &&PathBuf| {
                repository::gitfile_target(tree).is_some_and(|own| own.starts_with(git.join("worktrees")))
            };
            let worktrees: Vec<_> = repositories.iter().filter(is_its_worktree).cloned().collect();
            all.extend(obeyed::find(git, &worktrees, self.scope, &self.plan.git, max_config_bytes(self.limits)));
        }
        let settings =
            self.plan.git.sources.iter().map(|path| SensitivePath { path: path.clone(), role: GitRole::Config });
        // Every sandbox is given what these paths lead to, so none may make them lead elsewhere.
        let hooks =
            self.plan.git.named_paths.iter().map(|path| SensitivePath { path: path.clone(), role: GitRole::Hook });
        let is_within = |path: &Path| path.starts_with(&self.scope.root) && path != self.scope.root;
        all.extend(
            settings.chain(hooks).filter(|sensitive| is_within(&sensitive.path) && sensitive.path.to_str().is_some()),
        );

        for sensitive in all {
            let path = &sensitive.path;
            if named.iter().any(|named| is_within(named) && path.starts_with(named)) || self.scope.is_exempt(path) {
                continue;
            }
            let exists = path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() || metadata.is_dir());
            let is_copied = |record: &RunRecord| record.hooks.iter().any(|copy| path.starts_with(&copy.path));
            let is_tracked_hooks = || {
                let is_gits = self.scope.git_dir.as_ref().is_some_and(|git| path.starts_with(git));
                sensitive.role == GitRole::Hook && !is_gits && exists && hooks::list(path, self.limits).is_ok()
            };
            if record.as_deref().is_some_and(is_copied) {
                continue;
            } else if let Some(record) = &mut record
                && self.plan.layout.is_writable(path)
                && is_tracked_hooks()
            {
                self.plan
                    .layout
                    .insert(path, MountSource::host(&record.hooks_copy(record.hooks.len()), Access::Write, true));
                record.hooks.push(HookCopy { path: path.clone(), given: 0 });
                self.protection.mounted.push(ProtectedPath { sensitive, link: None });
            } else if exists && self.plan.layout.is_writable(path) {
                self.plan.layout.make_read_only_unpinned(path);
                self.protection.mounted.push(ProtectedPath { sensitive, link: None });
            } else if self.plan.layout.is_writable(path) {
                self.protection.watched.push(sensitive);
            }
        }
    }

    /// Covers each other configuration in the project that holds a secret with a read-only copy that does not.
    /// `copied` has the git directories whose `config` the sandbox has a writable copy of.
    pub(super) fn hide_secrets(&mut self, repositories: &BTreeSet<PathBuf>, copied: &[PathBuf]) {
        let mounted = self.protection.mounted.iter().filter(|it| it.link.is_none()).map(|it| &it.sensitive);
        let included = mounted.filter(|it| it.role == GitRole::Config).map(|it| it.path.clone());
        let own = repositories.iter().flat_map(|git| [git.join("config"), git.join("config.worktree")]);
        let is_copied = |file: &PathBuf| copied.iter().any(|git| git.join("config") == *file);
        let files: BTreeSet<_> =
            own.chain(included).filter(|file| !is_copied(file) && !self.scope.is_exempt(file)).collect();
        for file in files.iter().filter(|file| file.to_str().is_some()) {
            if let Some(text) =
                directory::read_no_follow(file, max_config_bytes(self.limits)).as_deref().and_then(without_secrets)
            {
                self.plan.layout.insert(file, MountSource::File(text));
            }
        }
    }

    fn needs_protection(&self, path: &Path) -> bool {
        self.plan.layout.is_writable(path) && !self.scope.is_exempt(path)
    }
}

fn is_writable(directory: &Path) -> bool {
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_ok()
}

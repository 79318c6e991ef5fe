//! Choosing the mounts that keep git's hooks and settings from a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use weir_l7::git::config::Config;
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_MOUNTED, REVIEW_ENTRIES};

use super::copy::max_config_bytes;
use super::guard::Mounted;
use super::hooks::{self, HookCopy};
use super::obeyed::{self, Obeyed, Role};
use super::record::{Record, copy_name};
use super::survey::Scope;
use super::{directory, shelter};
use crate::plan::git::without_secrets;
use crate::plan::layout::{Access, Source};
use crate::plan::{Plan, repository};

/// Where the sandbox's copies of the configurations are.
const COPIES: &str = "/.weir/git";
/// Where the links to those copies are kept, for the guard to mount again.
const LINKS: &str = "/.weir/links";

/// What protects each path that git obeys.
#[derive(Default)]
pub(super) struct Protection {
    pub(super) mounted: Vec<Mounted>,
    /// These are left to the guard, mostly because they do not exist yet.
    pub(super) watched: Vec<Obeyed>,
    /// The git directories that lack a `hooks` directory to mount.
    pub(super) without_hooks: Vec<PathBuf>,
}

/// Adds mounts to a plan.
pub(super) struct Protecting<'a> {
    pub(super) plan: &'a mut Plan,
    pub(super) scope: &'a Scope,
    pub(super) limits: &'a Limits,
    pub(super) protection: Protection,
}

impl Protecting<'_> {
    /// The project's repository and its submodules. A mount would keep `rm -rf` from removing any other.
    pub(super) fn own_repositories(&self, all: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let Some(git) = &self.scope.git else { return Vec::new() };
        let is_submodule = |path: &&PathBuf| {
            path.starts_with(git.join("modules")) && path.to_str().is_some() && path.join("objects").is_dir()
        };
        let own = [git].into_iter().chain(all.iter().filter(is_submodule));
        own.take(self.limits.size(GIT_MOUNTED)).cloned().collect()
    }

    /// Makes the hooks read-only. With `can_create`, that includes hooks that are yet to be installed.
    pub(super) fn hooks(&mut self, git: &Path, can_create: bool) {
        let hooks = git.join("hooks");
        let is_missing = hooks.symlink_metadata().is_err();
        if !self.is_open(&hooks) || hooks.is_symlink() || (is_missing && !(can_create && is_writable(git))) {
            return;
        }
        self.protection.without_hooks.extend(is_missing.then(|| git.to_owned()));
        self.plan.layout.freeze(&hooks);
        self.protection.mounted.push(Mounted { obeyed: Obeyed { path: hooks, role: Role::Hook }, link: None });
    }

    /// Gives the sandbox a copy of the configuration, or makes it read-only if it cannot be copied.
    pub(super) fn config(&mut self, git: &Path, record: &mut Record) {
        let config = git.join("config");
        if !self.is_open(&config) {
            return;
        }
        let text = shelter::read_config(git, max_config_bytes(self.limits));
        let layout = &mut self.plan.layout;
        let mut link = None;
        if text.as_deref().and_then(Config::parse).is_some() && is_writable(git) {
            let name = copy_name(record.configs.len());
            let (copy, spare) = (Path::new(COPIES).join(&name), Path::new(LINKS).join(&name));
            // git replaces the file by renaming another over it, which a mount forbids. But it follows a link first.
            layout.put(Path::new(COPIES), Source::host(&record.shared(), Access::Write, true));
            layout.put(&spare, Source::Link(copy.clone()));
            layout.redirect(&config, copy);
            layout.put(&git.join(shelter::NAME), Source::Scratch { writable: false });
            record.configs.push(git.into());
            link = Some(spare);
        } else if config.symlink_metadata().is_ok_and(|found| found.is_file()) {
            layout.freeze(&config);
        } else {
            return;
        }
        self.protection.mounted.push(Mounted { obeyed: Obeyed { path: config, role: Role::Config }, link });
    }

    /// Ties a linked worktree to its repository, and keeps `git gc` from forgetting the ones that it cannot see.
    pub(super) fn worktrees(&mut self, git: &Path) {
        if let Some(own) = repository::pointed_to(&self.scope.root).filter(|own| own.starts_with(git)) {
            for pointer in [self.scope.root.join(".git"), own.join("commondir")] {
                if self.is_open(&pointer) && pointer.symlink_metadata().is_ok_and(|found| found.is_file()) {
                    self.plan.layout.freeze(&pointer);
                }
            }
        }
        for other in repository::worktrees(git, self.limits.size(REVIEW_ENTRIES)) {
            if !self.plan.layout.shows(&other) && other.to_str().is_some() {
                self.plan.layout.make(&other, Source::File(String::new()));
            }
        }
    }

    /// Protects what these repositories, and the user's own settings, make git obey in the work tree. `named` has
    /// the paths that the user has shared with `--rw`. With a `record`, directories of hooks are copied into it.
    pub(super) fn work_tree(
        &mut self,
        repositories: &BTreeSet<PathBuf>,
        named: &[PathBuf],
        mut record: Option<&mut Record>,
    ) {
        let mut all = BTreeSet::new();
        for git in repositories.iter().filter(|git| git.join("objects").is_dir()) {
            let is_its_worktree = |tree: &&PathBuf| {
                repository::pointed_to(tree).is_some_and(|own| own.starts_with(git.join("worktrees")))
            };
            let worktrees: Vec<_> = repositories.iter().filter(is_its_worktree).cloned().collect();
            all.extend(obeyed::find(git, &worktrees, self.scope, &self.plan.git, max_config_bytes(self.limits)));
        }
        let settings = self.plan.git.sources.iter().map(|path| Obeyed { path: path.clone(), role: Role::Config });
        // Every sandbox is given what these paths lead to, so none may make them lead elsewhere.
        let hooks = self.plan.git.named_paths.iter().map(|path| Obeyed { path: path.clone(), role: Role::Hook });
        let is_within = |path: &Path| path.starts_with(&self.scope.root) && path != self.scope.root;
        all.extend(settings.chain(hooks).filter(|obeyed| is_within(&obeyed.path) && obeyed.path.to_str().is_some()));

        for obeyed in all {
            let path = &obeyed.path;
            if named.iter().any(|named| is_within(named) && path.starts_with(named)) || self.scope.is_lifted(path) {
                continue;
            }
            let exists = path.symlink_metadata().is_ok_and(|found| found.is_file() || found.is_dir());
            let is_copied = |record: &Record| record.hooks.iter().any(|copy| path.starts_with(&copy.path));
            let is_tracked_hooks = || {
                let is_gits = self.scope.git.as_ref().is_some_and(|git| path.starts_with(git));
                obeyed.role == Role::Hook && !is_gits && exists && hooks::list(path, self.limits).is_ok()
            };
            if record.as_deref().is_some_and(is_copied) {
                continue;
            } else if let Some(record) = &mut record
                && self.plan.layout.is_writable(path)
                && is_tracked_hooks()
            {
                self.plan.layout.put(path, Source::host(&record.hooks_copy(record.hooks.len()), Access::Write, true));
                record.hooks.push(HookCopy { path: path.clone(), given: 0 });
                self.protection.mounted.push(Mounted { obeyed, link: None });
            } else if exists && self.plan.layout.is_writable(path) {
                self.plan.layout.freeze_in_place(path);
                self.protection.mounted.push(Mounted { obeyed, link: None });
            } else if self.plan.layout.is_writable(path) {
                self.protection.watched.push(obeyed);
            }
        }
    }

    /// Covers each other configuration in the project that holds a secret with a read-only copy that does not.
    /// `copied` has the git directories whose `config` the sandbox has a writable copy of.
    pub(super) fn secrets(&mut self, repositories: &BTreeSet<PathBuf>, copied: &[PathBuf]) {
        let mounted = self.protection.mounted.iter().filter(|it| it.link.is_none()).map(|it| &it.obeyed);
        let included = mounted.filter(|it| it.role == Role::Config).map(|it| it.path.clone());
        let own = repositories.iter().flat_map(|git| [git.join("config"), git.join("config.worktree")]);
        let is_copied = |file: &PathBuf| copied.iter().any(|git| git.join("config") == *file);
        let files: BTreeSet<_> =
            own.chain(included).filter(|file| !is_copied(file) && !self.scope.is_lifted(file)).collect();
        for file in files.iter().filter(|file| file.to_str().is_some()) {
            if let Some(text) =
                directory::read(file, max_config_bytes(self.limits)).as_deref().and_then(without_secrets)
            {
                self.plan.layout.put(file, Source::File(text));
            }
        }
    }

    fn is_open(&self, path: &Path) -> bool {
        self.plan.layout.is_writable(path) && !self.scope.is_lifted(path)
    }
}

fn is_writable(directory: &Path) -> bool {
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_ok()
}

//! Choosing the mounts that keep git's hooks and settings from a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use weir_l7::git::config::Config;
use weir_limits::Limits;
use weir_limits::sandbox::{GIT_MOUNTED, REVIEW_ENTRIES};

use super::copy::max_config_bytes;
use super::guard::Mounted;
use super::obeyed::{self, Obeyed, Role};
use super::record::{Record, copy_name};
use super::shelter;
use super::survey::Scope;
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
    /// the paths that the user has shared with `--rw`.
    pub(super) fn work_tree(&mut self, repositories: &BTreeSet<PathBuf>, named: &[PathBuf]) {
        let mut all = BTreeSet::new();
        for git in repositories.iter().filter(|git| git.join("objects").is_dir()) {
            all.extend(obeyed::find(git, self.scope, &self.plan.git, max_config_bytes(self.limits)));
        }
        let settings = self.plan.git.sources.iter().map(|path| Obeyed { path: path.clone(), role: Role::Config });
        let hooks = self.plan.git.absolute_hooks.iter().map(|path| Obeyed { path: path.clone(), role: Role::Hook });
        let is_within = |path: &Path| path.starts_with(&self.scope.root) && path != self.scope.root;
        all.extend(settings.chain(hooks).filter(|obeyed| is_within(&obeyed.path) && obeyed.path.to_str().is_some()));

        for obeyed in all {
            let path = &obeyed.path;
            if named.iter().any(|named| is_within(named) && path.starts_with(named)) || self.scope.is_lifted(path) {
                continue;
            }
            let exists = path.symlink_metadata().is_ok_and(|found| found.is_file() || found.is_dir());
            let is_under_mount = self.protection.mounted.iter().any(|it| path.starts_with(&it.obeyed.path));
            if exists && is_under_mount && path.ends_with(".husky/_") {
                // husky writes the same stubs again at every `npm install`, and fails if it cannot.
                self.plan.layout.put(path, Source::host(path, Access::Write, true));
                self.protection.watched.push(obeyed);
            } else if exists && self.plan.layout.is_writable(path) {
                self.plan.layout.freeze_in_place(path);
                self.protection.mounted.push(Mounted { obeyed, link: None });
            } else if self.plan.layout.is_writable(path) {
                self.protection.watched.push(obeyed);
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

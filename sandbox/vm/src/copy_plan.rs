//! Plans what `weir run` gives a guest: copies of the trees (directories and files) that a native
//! sandbox would mount, under the same rules.
//!
//! The plan is derived from a native [`SandboxPlan`], so the two backends agree on what is visible
//! and what is writable.

mod layout;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use weir_git_guard::GitGuard;
use weir_git_guard::sanitize::sanitize_config;
use weir_limits::Limits;
use weir_native::mount_table::{Access, MountSource};
use weir_native::plan::environment;
use weir_native::{HomeMode, PlanOptions, SandboxPlan};

pub(crate) use self::layout::CopiedTree;
use self::layout::GuestLayout;
use crate::account::{GuestAccount, Owner};
use crate::copy_back::{WEIR_GIT_SUBDIR, is_staging, read_host_text};
use crate::tree::join_relative;

/// The variables that a guest inherits. They are those of a native sandbox that do not refer to
/// anything on the host.
const INHERITED_VARIABLES: [&str; 5] = ["TERM", "COLORTERM", "LANG", "TZ", "NO_COLOR"];
const INHERITED_PREFIXES: [&str; 3] = ["LC_", "GIT_AUTHOR_", "GIT_COMMITTER_"];

/// The files and variables of a guest that has not started yet. `Display` prints them for
/// `--dry-run`.
pub struct CopyPlan {
    pub(crate) native: SandboxPlan,
    pub(crate) layout: GuestLayout,
    account: GuestAccount,
    /// The git directory that all worktrees of the project have in common.
    git_dir: Option<PathBuf>,
    /// The paths in the work tree that git's configuration names as hooks or as further
    /// configuration.
    sensitive_git_paths: Vec<PathBuf>,
    /// The paths among git's files that `--rw` names, where the guest may write hooks and any
    /// settings.
    pub(crate) exempt_git_paths: Vec<PathBuf>,
}

impl CopyPlan {
    /// Creates the plan, which reads the host and changes nothing. If the project needs one, it
    /// also creates the git guard, which protects the host's git from planted hooks and settings.
    ///
    /// The guard must begin before [`CopyIn::scan`](crate::CopyIn::scan), and finish after
    /// [`VmRun::copy_back`](crate::VmRun::copy_back).
    pub fn new(
        mut options: PlanOptions,
        limits: &Limits,
    ) -> Result<(CopyPlan, Option<GitGuard>), weir_native::Error> {
        // A project's home is not worth copying: it is full of caches, and of programs that were
        // built for the host.
        if matches!(options.home, HomeMode::Project) {
            options.home = HomeMode::Ephemeral;
        }
        let mut requested_reads: Vec<_> = options
            .read_only
            .iter()
            .flat_map(std::path::absolute)
            .collect();
        let requested_files: Vec<_> = options.files.iter().map(|(path, _)| path.clone()).collect();
        let requested_variables: Vec<_> =
            options.env.iter().map(|(name, _)| name.clone()).collect();

        let mut native = SandboxPlan::new(options)?;
        let (git_dir, exempt_git_paths) = match &native.project {
            Some(project) => (project.git_dir.clone(), project.exempt.clone()),
            None => (None, Vec::new()),
        };
        let git_guard = native.git_guard_for_vm(limits);
        let sensitive_git_paths = git_guard
            .iter()
            .flat_map(GitGuard::sensitive_paths)
            .collect();

        // The user's git settings name more files to read, such as the global ignore file.
        requested_reads.extend(native.git.shared_paths.iter().cloned());
        let layout = GuestLayout::new(&native, &requested_reads, &requested_files, limits);
        let account = guest_account(&native, &requested_variables);
        Ok((
            CopyPlan {
                native,
                layout,
                account,
                git_dir,
                sensitive_git_paths,
                exempt_git_paths,
            },
            git_guard,
        ))
    }

    /// Returns the configuration files that lie inside a directory that the guest can write to.
    pub fn exposed_files(&self) -> &[PathBuf] {
        self.native.exposed_files()
    }

    /// Returns the user that the command runs as.
    pub fn account(&self) -> &GuestAccount {
        &self.account
    }

    /// Returns the command's working directory.
    pub fn workdir(&self) -> &Path {
        &self.native.workdir
    }

    /// Returns a warning for each way in which the command is confined less than usual.
    pub fn warnings(&self) -> &[String] {
        &self.native.warnings
    }

    /// Returns the project's parent directory, if the command can write there but nothing there is
    /// copied back.
    ///
    /// That is so when the project is directly in the home directory, for example.
    pub fn discarded_project_parent(&self) -> Option<PathBuf> {
        let project_root = self
            .layout
            .trees
            .keys()
            .find(|root| self.workdir().starts_with(root))?;
        let parent = project_root.parent()?;
        match self.native.layout.covering_mount(parent)? {
            (_, MountSource::Tmpfs { writable: true }) => Some(parent.into()),
            _ => None,
        }
    }

    /// Returns whether `host_path` is part of the copy of `tree`, whose root in the guest is
    /// `guest_root`.
    pub(crate) fn is_copied(&self, guest_root: &Path, tree: &CopiedTree, host_path: &Path) -> bool {
        // weir's own directories, for staging changes and for guarding git, are never copied.
        self.access(guest_root, tree, host_path).is_some()
            && !host_path.file_name().is_some_and(is_staging)
            && !self.is_git_dir_entry(host_path, WEIR_GIT_SUBDIR)
    }

    /// Returns the host's paths in `tree` at which the guest's right to write begins or ends, each
    /// with whether it may write there.
    pub(crate) fn write_boundaries(
        &self,
        guest_root: &Path,
        tree: &CopiedTree,
    ) -> BTreeMap<PathBuf, bool> {
        let mount_targets = self
            .native
            .layout
            .mounts()
            .into_iter()
            .map(|mount| mount.target);
        let mut boundaries = BTreeMap::new();
        for target in mount_targets.chain(self.layout.trees.keys().cloned()) {
            if let Ok(relative_path) = target.strip_prefix(guest_root) {
                let host_path = join_relative(&tree.host_path, relative_path);
                let is_writable = self.access(guest_root, tree, &host_path) == Some(Access::Write);
                boundaries.insert(host_path, is_writable);
            }
        }
        boundaries.extend(
            self.sensitive_git_paths
                .iter()
                .map(|path| (path.clone(), false)),
        );
        boundaries
    }

    /// If `host_path` is the configuration of the project's repository or of a submodule, returns
    /// its text without its secrets.
    pub(crate) fn sanitized_git_config(
        &self,
        host_path: &Path,
        limits: &Limits,
    ) -> Option<Vec<u8>> {
        // An exempt file is copied back whole, so the guest must get the real one, or the host
        // would lose what was left out.
        let is_exempt = self
            .exempt_git_paths
            .iter()
            .any(|exempt| host_path.starts_with(exempt));
        if is_exempt || !self.is_git_dir_entry(host_path, "config") {
            return None;
        }
        let config = read_host_text(host_path, limits)?;
        Some(sanitize_config(&config, self.native.git.can_sign).text)
    }

    /// Returns what the guest may do with `host_path` through `tree`, or `None` if the path is
    /// hidden or belongs to another tree.
    fn access(&self, guest_root: &Path, tree: &CopiedTree, host_path: &Path) -> Option<Access> {
        let guest_path = join_relative(guest_root, host_path.strip_prefix(&tree.host_path).ok()?);
        let (innermost_root, _) = self.layout.innermost_tree(&guest_path)?;
        if innermost_root != guest_root {
            return None;
        }

        // The path is visible only if a native sandbox would see this very file at `guest_path`.
        let (
            mount_target,
            MountSource::Host {
                path: source,
                access,
                ..
            },
        ) = self.native.layout.covering_mount(&guest_path)?
        else {
            return None;
        };
        let mounted_path = join_relative(source, guest_path.strip_prefix(mount_target).ok()?);
        (mounted_path == host_path).then_some(*access)
    }

    /// Returns whether `path` is the entry `name` directly in the project's git directory, or in a
    /// submodule's.
    fn is_git_dir_entry(&self, path: &Path, name: &str) -> bool {
        let (Some(git_dir), Some(parent)) = (&self.git_dir, path.parent()) else {
            return false;
        };
        let is_in_submodule =
            || parent.starts_with(git_dir.join("modules")) && parent.join("objects").is_dir();
        path.ends_with(name) && (parent == git_dir || is_in_submodule())
    }
}

/// Creates the guest's user, with the native plan's ids and the subset of its variables that makes
/// sense in a guest.
fn guest_account(native: &SandboxPlan, requested_variables: &[OsString]) -> GuestAccount {
    let is_inherited = |name: &str| {
        INHERITED_VARIABLES.contains(&name)
            || INHERITED_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
    };
    let mut variables = native.env.clone();
    variables.retain(|name, _| {
        requested_variables.contains(name) || name.to_str().is_some_and(is_inherited)
    });

    let owner = Owner {
        uid: native.uid,
        gid: native.gid,
    };
    let account = GuestAccount::new(
        environment::user_name(),
        owner,
        native.home.path.clone(),
        variables,
    );
    GuestAccount {
        host_ports: native.host_ports.clone(),
        ..account
    }
}

impl fmt::Display for CopyPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "User {}:{} of a VM, in {}",
            self.account.uid,
            self.account.gid,
            self.workdir().display()
        )?;

        writeln!(f, "Copies:")?;
        for tree in self
            .layout
            .trees
            .values()
            .filter(|tree| tree.access == Access::Write)
        {
            writeln!(f, "  writable  {}", tree.host_path.display())?;
        }
        for path in &self.layout.read_only_paths {
            writeln!(f, "  read-only {}", path.display())?;
        }

        writeln!(f, "Variables:")?;
        for (name, value) in &self.account.env {
            if self.native.redacted_variables.contains(name) {
                writeln!(f, "  {}=(the host's value)", name.display())?;
            } else {
                writeln!(f, "  {}={}", name.display(), value.display())?;
            }
        }
        Ok(())
    }
}

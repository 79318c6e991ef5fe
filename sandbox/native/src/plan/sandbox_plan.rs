//! This module defines [`SandboxPlan`], which says what files, variables and ports a sandbox will
//! have.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use weir_git_guard::{GitGuard, GuardOptions, Project, ProjectAccess, UserGitSettings};
use weir_limits::Limits;

use super::home::HomeStorage;
use crate::home_files::HomeGitConfig;
use crate::mount_table::MountTable;
use crate::resources::ResourceLimits;

/// The mounts and environment of a sandbox that has not started. `Display` prints them.
///
/// The public fields are those from which `weir-vm` builds a guest with the same files.
#[derive(Debug)]
pub struct SandboxPlan {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The command's environment variables.
    pub env: BTreeMap<OsString, OsString>,
    /// The variables whose values were copied from the host by name. They may be secrets, so they
    /// are never printed.
    pub redacted_variables: Vec<OsString>,
    /// The directory that the command starts in.
    pub workdir: PathBuf,
    /// What appears at each path inside the sandbox.
    pub layout: MountTable,
    /// Where the home is stored.
    pub home: HomeStorage,
    /// The files to write into the home, with their contents.
    pub home_files: Vec<(PathBuf, String)>,
    /// The directory for Chromium's trust store, if the sandbox gets one.
    pub nss_directory: Option<PathBuf>,
    /// The command's uid inside the sandbox.
    pub uid: u32,
    /// The command's gid inside the sandbox.
    pub gid: u32,
    /// The loopback ports that lead to the same ports on the host.
    pub host_ports: Vec<u16>,
    /// Messages about the ways in which the sandbox differs from what was asked for.
    pub warnings: Vec<String>,
    /// The user's project, if the sandbox can write to one. The git guard, which protects the
    /// project's hooks and settings, takes it from here.
    pub project: Option<Project>,
    /// The user's global git settings.
    pub git: UserGitSettings,
    /// The paths that `--rw` names, resolved.
    pub(super) writable_paths: Vec<PathBuf>,
    /// The ports that the policy names.
    pub(crate) ports: Vec<u16>,
    pub(crate) publishes_ports: bool,
    /// The paths inside the sandbox at which only a mount of its own keeps a trusted file
    /// read-only.
    pub(crate) read_only_files: Vec<PathBuf>,
    /// See [`SandboxPlan::exposed_files`].
    pub(super) exposed_files: Vec<PathBuf>,
    pub(crate) has_agent: bool,
    pub(crate) resources: ResourceLimits,
    pub(crate) cgroup_link: Option<PathBuf>,
}

impl SandboxPlan {
    /// Sets the sandbox's resource limits. If the sandbox gets a cgroup, a symbolic link to it is
    /// created at `link`.
    pub fn with_resource_limits(
        self,
        resources: ResourceLimits,
        link: Option<PathBuf>,
    ) -> SandboxPlan {
        SandboxPlan {
            resources,
            cgroup_link: link,
            ..self
        }
    }

    /// Creates the git guard for the project, and adds its mounts to the plan. Returns `None` if
    /// the sandbox cannot write to a project.
    pub fn git_guard(&mut self, limits: &Limits) -> Option<GitGuard> {
        self.new_git_guard(ProjectAccess::Direct, limits)
    }

    /// Does the same as [`SandboxPlan::git_guard`] for a VM, which works on a copy of the project.
    pub fn git_guard_for_vm(&mut self, limits: &Limits) -> Option<GitGuard> {
        self.new_git_guard(ProjectAccess::Copy, limits)
    }

    fn new_git_guard(&mut self, access: ProjectAccess, limits: &Limits) -> Option<GitGuard> {
        let options = GuardOptions {
            project: self.project.take()?,
            access,
            writable_paths: &self.writable_paths,
            user_settings: &self.git,
            command: &self.command,
        };
        Some(GitGuard::new(options, &mut self.layout, limits))
    }

    /// Returns the settings to write to `~/.gitconfig`, or `None` if the sandbox has the host's own
    /// file or has no use for one.
    pub fn git_settings(&self) -> Option<HomeGitConfig> {
        let path = self.home.path.join(".gitconfig");
        if self.has_agent || self.layout.is_visible(&path) || self.layout.has_entry(&path) {
            return None;
        }
        Some(HomeGitConfig {
            path,
            text: self.git.text.clone(),
            is_managed_home: self.home.is_per_project(),
        })
    }

    /// Returns whether the plan is for a long-lived sandbox. Instead of a command it runs an agent,
    /// a process that serves calls from the host.
    pub fn has_agent(&self) -> bool {
        self.has_agent
    }

    /// Returns the trusted files that the sandbox could change, if one were replaced on the host
    /// while the sandbox runs.
    pub fn exposed_files(&self) -> &[PathBuf] {
        &self.exposed_files
    }
}

impl fmt::Display for SandboxPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "User {}:{}, in {}",
            self.uid,
            self.gid,
            self.workdir.display()
        )?;
        write!(f, "Mounts:\n{}Variables:\n", self.layout)?;
        for (name, value) in &self.env {
            let value = if self.redacted_variables.contains(name) {
                "(the host's value)".as_ref()
            } else {
                value.as_os_str()
            };
            writeln!(f, "  {}={}", name.display(), value.display())?;
        }
        Ok(())
    }
}

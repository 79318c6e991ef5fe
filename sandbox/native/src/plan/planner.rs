//! This module runs the steps of planning, in an order that matters: where two steps name one path,
//! the later one wins.
//!
//! The defaults come first, then the policy, and then the flags. The restrictions come last, so
//! that nothing can undo them.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use weir_git_guard::repository::Repository;
use weir_git_guard::{Project, UserGitSettings};
use weir_sys::landlock;
use weir_sys::path::{ResolvedPath, resolve_path};

use super::home::HomeStorage;
use super::options::{FilesystemPolicy, HomeMode, PlanOptions};
use super::sandbox_plan::SandboxPlan;
use super::system_paths::{base_mounts, is_private, is_system_path, share_software};
use super::{environment, etc, git_settings, hidden, toolchains};
use crate::error::Error;
use crate::mount_table::{Access, MountSource, MountTable};
use crate::resources::ResourceLimits;

/// The uid and gid inside the sandbox when root starts it and the policy names none.
const DEFAULT_ID: u32 = 1000;

impl SandboxPlan {
    /// Plans a sandbox from `options`, and from the working directory and the environment of this
    /// process.
    pub fn new(options: PlanOptions) -> Result<SandboxPlan, Error> {
        let has_agent = matches!(options.home, HomeMode::LongLived(_));
        if options.command.is_empty() && !has_agent {
            return Err(Error::NoCommand);
        }
        let uid = sandbox_id(options.user, rustix::process::geteuid().as_raw())?;
        let gid = sandbox_id(options.group, rustix::process::getegid().as_raw())?;

        let mut planner = Planner::new(&options, has_agent)?;
        planner.share_workdir(&options)?;
        planner.share_requested_paths(&options)?;
        if options.filesystem.is_none() {
            toolchains::share(&mut planner.layout, &planner.host_home, &planner.state);
        }
        let git = planner.import_git_settings();
        let writable_paths: Vec<_> = options
            .read_write
            .iter()
            .map(|path| resolve_path(&planner.cwd.join(path)))
            .collect();
        let project = planner.project(&writable_paths);
        planner.add_missing_paths();

        let name = if has_agent {
            "user".into()
        } else {
            environment::user_name()
        };
        let mut env = environment::variables(&planner.home, &name);
        let redacted_variables = environment::apply_overrides(&mut env, options.env)?;
        environment::add_java_trust_store(&mut env);
        etc::generate(
            &mut planner.layout,
            &etc::UserAccount {
                name: &name,
                uid,
                gid,
                home: &planner.home,
            },
            &env,
        );
        let home_files = planner.add_files(options.files);
        let nss_directory = planner.add_nss_directory();

        for file in &options.trusted_files {
            planner.protect_trusted_file(file)?;
        }
        planner.hide_private_files(options.audit_log.as_deref(), &options.secret_files)?;

        let workdir = if !has_agent && planner.layout.is_visible(&planner.cwd) {
            planner.cwd
        } else {
            planner.home
        };
        Ok(SandboxPlan {
            command: options.command,
            env,
            redacted_variables,
            workdir,
            layout: planner.layout,
            home: planner.storage,
            home_files,
            nss_directory,
            uid,
            gid,
            host_ports: BTreeSet::from_iter(options.host_ports)
                .into_iter()
                .collect(),
            warnings: planner.warnings,
            project,
            git,
            writable_paths,
            ports: options.ports,
            publishes_ports: options.publishes_ports,
            read_only_files: planner.read_only_files,
            exposed_files: planner.exposed_files,
            has_agent,
            resources: ResourceLimits::default(),
            cgroup_link: None,
        })
    }
}

/// Returns the uid or gid inside the sandbox: the `requested` one, or else `own_id`, but never
/// root's.
pub fn sandbox_id(requested: Option<u32>, own_id: u32) -> Result<u32, Error> {
    match (requested, own_id) {
        (Some(0 | u32::MAX), _) => Err(Error::RootUser),
        (Some(id), _) => Ok(id),
        (None, 0) => Ok(DEFAULT_ID),
        (None, id) => Ok(id),
    }
}

/// The state that the steps of planning share.
struct Planner {
    /// Whether the sandbox is a long-lived one, in which an agent process serves calls from the
    /// host instead of a command running.
    has_agent: bool,
    cwd: PathBuf,
    /// The user's home on the host.
    host_home: PathBuf,
    /// The path of the home inside the sandbox. It is the same as `host_home`, except in a
    /// long-lived sandbox.
    home: PathBuf,
    /// weir's state directory.
    state: PathBuf,
    repository: Repository,
    layout: MountTable,
    storage: HomeStorage,
    /// The paths that the policy lists and the host lacks.
    missing_paths: Vec<(PathBuf, Access)>,
    warnings: Vec<String>,
    /// See the fields of [`SandboxPlan`] that have these two names.
    read_only_files: Vec<PathBuf>,
    exposed_files: Vec<PathBuf>,
}

impl Planner {
    /// Finds the home, the state directory and the repository, and adds the mounts that every
    /// sandbox has.
    fn new(options: &PlanOptions, has_agent: bool) -> Result<Planner, Error> {
        let cwd = env::current_dir().map_err(|source| Error::Path {
            path: ".".into(),
            source,
        })?;
        let named_home = env::var_os("HOME")
            .map(PathBuf::from)
            .filter(|home| home.is_absolute());
        let named_home = named_home
            .filter(|home| home.parent().is_some())
            .unwrap_or_else(|| "/home/sandbox".into());
        let host_home = ResolvedPath::new(&named_home);
        let agent_home = ResolvedPath {
            path: weir_backend::HOME.into(),
            exists: true,
            links: Vec::new(),
        };
        let home = if has_agent { &agent_home } else { &host_home };
        let state = resolve_path(&cwd.join(&options.state_dir));
        let repository = if has_agent {
            Repository {
                root: home.path.clone(),
                git_dir: None,
            }
        } else {
            Repository::discover(&cwd, &[&home.path, &state])
        };

        let mut layout = base_mounts(&home.path);
        let storage = HomeStorage::new(&options.home, &cwd, &state, &repository.root, &home.path)?;
        layout.insert(&home.path, storage.source());
        layout.insert_links(home);
        Ok(Planner {
            has_agent,
            cwd,
            home: home.path.clone(),
            host_home: host_home.path,
            state,
            repository,
            layout,
            storage,
            missing_paths: Vec::new(),
            warnings: Vec::new(),
            read_only_files: Vec::new(),
            exposed_files: Vec::new(),
        })
    }

    /// Makes the repository writable. With a `filesystem_policy`, it shares only the working
    /// directory, if the policy includes that.
    fn share_workdir(&mut self, options: &PlanOptions) -> Result<(), Error> {
        if self.has_agent
            || options
                .filesystem
                .as_ref()
                .is_some_and(|policy| !policy.include_workdir)
        {
            return Ok(());
        }
        if self.home.starts_with(&self.cwd) {
            return Err(Error::WorkdirHoldsHome(self.cwd.clone()));
        }
        if self.state.starts_with(&self.cwd) || self.cwd.starts_with(&self.state) {
            return Err(Error::OverlapsState {
                path: self.cwd.clone(),
                state: self.state.clone(),
            });
        }
        let root = if options.filesystem.is_some() {
            &self.cwd
        } else {
            &self.repository.root
        };
        self.layout
            .insert(root, MountSource::writable_as_owner(root));
        Ok(())
    }

    /// Shares the policy's paths, or the defaults that they replace, and then the paths from `--ro`
    /// and `--rw`.
    fn share_requested_paths(&mut self, options: &PlanOptions) -> Result<(), Error> {
        let mut shared = Vec::new();
        if let Some(policy) = &options.filesystem {
            shared = self.share_policy_paths(policy);
        } else {
            share_software(&mut self.layout);
            if let Some(git) = &self.repository.git_dir
                && !git.starts_with(&self.state)
            {
                self.layout.insert(git, MountSource::writable_as_owner(git));
            }
        }

        for (paths, access) in [
            (&options.read_only, Access::Read),
            (&options.read_write, Access::Write),
        ] {
            for path in paths {
                if let Err(source) = path.metadata() {
                    return Err(Error::Path {
                        path: path.clone(),
                        source,
                    });
                }
                let resolved = ResolvedPath::new(&self.cwd.join(path));
                if resolved.path.starts_with(&self.state) {
                    return Err(Error::OverlapsState {
                        path: resolved.path,
                        state: self.state.clone(),
                    });
                }
                let as_owner = !is_system_path(&resolved.path);
                self.layout.share(&resolved, access, as_owner);
                shared.push(resolved);
            }
        }
        if let HomeMode::Dir(dir) = &options.home {
            shared.push(ResolvedPath::new(&self.cwd.join(dir)));
        }

        reject_untrusted_symlinks(&self.layout, shared)?;
        self.layout.pin_read_only();
        Ok(())
    }

    /// Shares the paths that a policy lists, and returns those that the host has. The rest go to
    /// `missing_paths`.
    fn share_policy_paths(&mut self, policy: &FilesystemPolicy) -> Vec<ResolvedPath> {
        let read_only = policy
            .read_only
            .iter()
            .map(|path| (self.cwd.join(path), Access::Read));
        let read_write = policy
            .read_write
            .iter()
            .map(|path| (self.cwd.join(path), Access::Write));
        let mut shared = Vec::new();
        for (path, access) in read_only
            .chain(read_write)
            .filter(|(path, _)| !is_private(path, &self.home))
        {
            let resolved = ResolvedPath::new(&path);
            if resolved.path.starts_with(&self.state) || is_private(&resolved.path, &self.home) {
                continue;
            }
            if !resolved.exists {
                self.layout.insert_links(&resolved);
                self.missing_paths.push((resolved.path, access));
                continue;
            }
            let belongs_to_user = access == Access::Write
                || resolved.path.starts_with(&self.home)
                || resolved.path.starts_with(&self.cwd);
            self.layout.share(
                &resolved,
                access,
                belongs_to_user && !is_system_path(&resolved.path),
            );
            shared.push(resolved);
        }
        shared
    }

    /// Reads the user's git settings, and shares the files that they name. A long-lived sandbox
    /// gets none.
    fn import_git_settings(&mut self) -> UserGitSettings {
        if self.has_agent {
            return UserGitSettings::default();
        }
        let git_dir = self
            .repository
            .git_dir
            .as_deref()
            .filter(|git| self.layout.is_visible(git));
        let mut settings =
            git_settings::import(&mut self.layout, &self.host_home, &self.state, git_dir);
        let notices = std::mem::take(&mut settings.notices);
        self.warnings.extend(self.storage.filter_new_notices(
            &self.state,
            &self.repository.root,
            notices,
        ));
        settings
    }

    /// Returns the project that the sandbox can write to, if there is one, and makes the
    /// directories above it read-only.
    fn project(&mut self, writable_paths: &[PathBuf]) -> Option<Project> {
        if self.has_agent {
            return None;
        }
        // The policy or a flag may have made the repository writable by name, too.
        let root = [&self.repository.root, &self.cwd]
            .into_iter()
            .find(|root| self.layout.is_writable(root))?
            .clone();
        let git_dir = self
            .repository
            .git_dir
            .clone()
            .filter(|git| self.layout.is_writable(git));

        let mut exempt = writable_paths.to_vec();
        exempt.retain(|path| git_dir.as_ref().is_some_and(|git| path.starts_with(git)));
        // While another run lasts, `.git/config` is a link that resolves to `.git/weir/config`.
        let relocated = writable_paths
            .iter()
            .filter(|path| path.ends_with("weir/config"));
        exempt.extend(relocated.filter_map(|path| Some(path.parent()?.with_file_name("config"))));

        self.layout.seal_ancestors(&root);
        Some(Project {
            root,
            git_dir,
            exempt,
            state_dir: self.state.clone(),
        })
    }

    /// Puts an empty directory in memory at each path that the policy lists and the host lacks.
    fn add_missing_paths(&mut self) {
        for (path, access) in &self.missing_paths {
            let is_added = self.layout.try_insert(
                path,
                MountSource::Tmpfs {
                    writable: *access == Access::Write,
                },
            );
            if !is_added && *access == Access::Read {
                self.warnings.push(format!(
                    "{} does not exist, so the command can create it",
                    path.display()
                ));
            }
        }
    }

    /// Mounts the extra files that are outside the home, and returns those that are to be written
    /// into it once the sandbox is confined.
    fn add_files(&mut self, files: Vec<(PathBuf, String)>) -> Vec<(PathBuf, String)> {
        let mut home_files = Vec::new();
        for (path, text) in files {
            let in_home = path.strip_prefix("~").ok().map(|rest| self.home.join(rest));
            match in_home {
                // A shared path is the user's own, where a placeholder would overwrite a real
                // log-in.
                Some(path) if !self.layout.is_visible(&path) => home_files.push((path, text)),
                None if self
                    .layout
                    .try_insert(&path, MountSource::File(text.into_bytes())) => {}
                _ => {
                    let path = path.display();
                    self.warnings.push(format!(
                        "the profile's {path} is left out, as that path is the host's"
                    ));
                }
            }
        }
        home_files
    }

    /// Mounts a private directory for Chromium's trust store, because runs that share a home each
    /// have their own CA.
    ///
    /// A long-lived sandbox gets none, since its home is left to its user.
    fn add_nss_directory(&mut self) -> Option<PathBuf> {
        let directory = self.home.join(".pki/nssdb");
        if self.has_agent || self.layout.has_entry(&directory) {
            return None;
        }
        self.layout
            .try_insert(&directory, MountSource::Tmpfs { writable: true })
            .then_some(directory)
    }

    /// Makes a file that weir trusts, such as the policy, read-only. It also records whether the
    /// sandbox could change the file after the host has replaced it.
    fn protect_trusted_file(&mut self, file: &Path) -> Result<(), Error> {
        let absolute = self.cwd.join(file);
        let directory = ResolvedPath::new(absolute.parent().unwrap_or(&self.cwd));
        if let Some(link) = directory
            .link_paths()
            .find(|link| self.layout.is_writable(link))
        {
            return Err(Error::ReplaceableDirectory {
                link: link.clone(),
                file: file.into(),
            });
        }

        let resolved = ResolvedPath::new(&absolute);
        let targets = self.layout.writable_targets(&resolved.path);
        self.layout.make_read_only(&resolved.path);
        let writable_link = resolved
            .link_paths()
            .find(|link| self.layout.is_writable(link));
        if let Some(link) = writable_link {
            self.warnings.push(format!(
                "the command can point {} elsewhere; name the real file",
                link.display()
            ));
        }
        if resolved.path.is_file() && (writable_link.is_some() || !targets.is_empty()) {
            self.exposed_files.push(file.into());
            self.read_only_files.extend(targets);
        }
        Ok(())
    }

    /// Protects the audit log, and hides secrets, the state directory and the host's sockets.
    fn hide_private_files(
        &mut self,
        audit_log: Option<&Path>,
        secret_files: &[PathBuf],
    ) -> Result<(), Error> {
        if let Some(log) = audit_log {
            self.storage
                .mount_points
                .extend(hidden::protect_log(&mut self.layout, &self.cwd.join(log))?);
        }
        for file in secret_files {
            hidden::hide_secret(&mut self.layout, &self.cwd.join(file))?;
        }
        if self.layout.mask_directory(&self.state) {
            self.storage.mount_points.push(self.state.clone());
        }

        if let Some(runtime_dir) = env::var_os("XDG_RUNTIME_DIR") {
            let runtime_dir = ResolvedPath::new(&self.cwd.join(runtime_dir));
            if runtime_dir.exists && !self.layout.has_entry(&runtime_dir.path) {
                self.layout.mask_directory(&runtime_dir.path);
            }
        }
        if landlock::abi() < landlock::UNIX_SOCKET_ABI {
            self.layout
                .mask_sockets(&std::fs::read("/proc/net/unix").unwrap_or_default());
        }
        Ok(())
    }
}

/// Fails if a shared path leaves a writable tree through a symbolic link.
///
/// Otherwise one run could turn a path that the next run shares into a link to the user's keys.
fn reject_untrusted_symlinks(layout: &MountTable, shared: Vec<ResolvedPath>) -> Result<(), Error> {
    for resolved in shared {
        for link in resolved.links {
            if layout
                .writable_root(&link.path)
                .is_some_and(|root| !resolved.path.starts_with(root))
            {
                return Err(Error::UntrustedSymlink {
                    link: link.path,
                    target: resolved.path,
                });
            }
        }
    }
    Ok(())
}

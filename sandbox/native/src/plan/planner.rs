//! From what the user asked for to mounts and variables. Reads the host and changes nothing.

pub(crate) mod environment;
mod etc;
pub(crate) mod git;
mod hidden;
pub(crate) mod home;
pub(crate) mod layout;
mod paths;
pub(crate) mod repository;
mod toolchains;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use self::layout::{Access, MountSource, MountTable};
pub(crate) use self::paths::ResolvedPath;
use self::repository::Repository;
use crate::error::Error;
use crate::init::home::HomeGitConfig;
use crate::resources::ResourceLimits;

/// Where the sandbox finds the system's roots and its own CA.
pub(crate) const TRUST_BUNDLE: &str = "/.weir/ca-bundle.pem";
/// The same, for Java.
pub(crate) const JAVA_TRUST_STORE: &str = "/.weir/cacerts";

/// Readable in every sandbox, since no program runs without them.
const SYSTEM: [&str; 8] = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system/cpu"];
/// Readable unless a policy lists paths.
const SOFTWARE: [&str; 4] = ["/opt", "/nix/store", "/gnu/store", "/home/linuxbrew/.linuxbrew"];
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// The uid and gid inside when root starts the sandbox and the policy names none.
const DEFAULT_ID: u32 = 1000;

/// What the user asked for.
#[derive(Debug, Default)]
pub struct PlanOptions {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// `--env NAME[=VALUE]`. Without a value, the host's is passed.
    pub env: Vec<(OsString, Option<OsString>)>,
    /// `--ro`. May be relative; must exist.
    pub read_only: Vec<PathBuf>,
    /// `--rw`. May be relative; must exist.
    pub read_write: Vec<PathBuf>,
    /// What `$HOME` holds.
    pub home: HomeMode,
    /// The policy's `filesystem_policy`.
    pub filesystem: Option<FilesystemPolicy>,
    /// The policy's `process.run_as_user`.
    pub user: Option<u32>,
    /// The policy's `process.run_as_group`.
    pub group: Option<u32>,
    /// weir's state directory, which is masked whatever is listed. Need not exist yet.
    pub state_dir: PathBuf,
    /// Files and directories that the sandbox must not change. Each must exist by [`SandboxPlan::start`].
    pub trusted_files: Vec<PathBuf>,
    /// Files and sockets that the sandbox must not see, whatever is listed. A file that it could come to see is refused.
    pub secret_files: Vec<PathBuf>,
    /// The audit log, which the sandbox must not change, nor its rotated files. It must exist by [`SandboxPlan::start`].
    pub audit_log: Option<PathBuf>,
    /// The ports that the policy names, for kernels on which not every port can be captured.
    pub ports: Vec<u16>,
    /// Ports of the sandbox's loopback whose connections are captured too. None is among [`crate::OWN_PORTS`].
    pub host_ports: Vec<u16>,
    /// Whether [`Sandbox::inward`](crate::Sandbox::inward) will be used.
    pub publishes_ports: bool,
    /// Files with their texts. One under `~` is written into the home, and any other is mounted read-only.
    pub files: Vec<(PathBuf, String)>,
}

/// What `$HOME` holds inside.
#[derive(Debug, Default)]
pub enum HomeMode {
    /// A directory for this project under the state directory.
    #[default]
    Project,
    /// This directory, which is made if it is missing.
    Dir(PathBuf),
    /// Memory, which is gone when the command ends.
    Ephemeral,
    /// This directory, as /home/user. It makes a long-lived sandbox: one with an agent in place of a command, and
    /// nothing of the working directory.
    LongLived(PathBuf),
}

/// The paths that a policy lists.
#[derive(Debug, Default)]
pub struct FilesystemPolicy {
    /// Readable paths.
    pub read_only: Vec<PathBuf>,
    /// Writable paths.
    pub read_write: Vec<PathBuf>,
    /// Whether the working directory is writable too.
    pub include_workdir: bool,
}

/// The mounts and variables of a sandbox that has not started. `Display` prints them.
#[derive(Debug)]
pub struct SandboxPlan {
    pub(crate) command: Vec<OsString>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) workdir: PathBuf,
    pub(crate) layout: MountTable,
    pub(crate) home: home::HomeStorage,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) ports: Vec<u16>,
    pub(crate) host_ports: Vec<u16>,
    pub(crate) publishes_ports: bool,
    /// The places inside where a trusted file is read-only only by a mount of its own.
    pub(crate) read_only_files: Vec<PathBuf>,
    exposed_files: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
    pub(crate) has_agent: bool,
    pub(crate) project: Option<Project>,
    pub(crate) git: git::UserGitSettings,
    pub(crate) home_files: Vec<(PathBuf, String)>,
    pub(crate) nss_directory: Option<PathBuf>,
    pub(crate) resources: ResourceLimits,
    pub(crate) cgroup_link: Option<PathBuf>,
    /// Variables whose values were copied from the host by name, and may be secrets.
    pub(crate) redacted_variables: Vec<OsString>,
}

/// The part of a plan that is writable and is the user's project.
#[derive(Debug)]
pub(crate) struct Project {
    pub(crate) root: PathBuf,
    /// The git directory that all worktrees have in common.
    pub(crate) git_dir: Option<PathBuf>,
    /// What `--rw` names among git's files, which is the way to let the command change those.
    pub(crate) exempt: Vec<PathBuf>,
    /// All that `--rw` names.
    pub(crate) writable_paths: Vec<PathBuf>,
    pub(crate) state_dir: PathBuf,
}

impl SandboxPlan {
    /// Works out the sandbox for `spec`, from the working directory and the environment of this process.
    pub fn new(spec: PlanOptions) -> Result<SandboxPlan, Error> {
        let agent = matches!(spec.home, HomeMode::LongLived(_));
        if spec.command.is_empty() && !agent {
            return Err(Error::NoCommand);
        }
        let uid = sandbox_id(spec.user, rustix::process::geteuid().as_raw())?;
        let gid = sandbox_id(spec.group, rustix::process::getegid().as_raw())?;
        let cwd = env::current_dir().map_err(|source| Error::Path { path: ".".into(), source })?;
        let named_home = env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute());
        let named_home = named_home.filter(|home| home.parent().is_some()).unwrap_or_else(|| "/home/sandbox".into());
        let host_home = ResolvedPath::new(&named_home);
        let kept_home = ResolvedPath { path: weir_backend::HOME.into(), exists: true, links: Vec::new() };
        let home = if agent { &kept_home } else { &host_home };
        let state = ResolvedPath::new(&cwd.join(&spec.state_dir)).path;
        let repository = match agent {
            true => Repository { root: home.path.clone(), git_dir: None },
            false => Repository::discover(&cwd, &[&home.path, &state]),
        };

        // Where two entries name one path, the later wins: defaults, then the policy, then flags.
        let mut layout = base_mounts(&home.path);
        let mut store = home::HomeStorage::new(&spec.home, &cwd, &state, &repository.root, &home.path)?;
        layout.insert(&home.path, store.source());
        layout.insert_links(home);
        if !agent && spec.filesystem.as_ref().is_none_or(|listed| listed.include_workdir) {
            if home.path.starts_with(&cwd) {
                return Err(Error::WorkdirHoldsHome(cwd));
            }
            if state.starts_with(&cwd) || cwd.starts_with(&state) {
                return Err(Error::OverlapsState { path: cwd, state });
            }
            let root = if spec.filesystem.is_some() { &cwd } else { &repository.root };
            layout.insert(root, MountSource::host(root, Access::Write, true));
        }
        let mut warnings = Vec::new();
        let (mut named, mut absent) = (Vec::new(), Vec::new());
        match &spec.filesystem {
            Some(listed) => (named, absent) = share_listed(&mut layout, listed, &cwd, &home.path, &state),
            None => {
                SOFTWARE.iter().for_each(|path| layout.share(&ResolvedPath::new(Path::new(path)), Access::Read, false));
                if let Some(git) = repository.git_dir.as_ref().filter(|git| !git.starts_with(&state)) {
                    layout.insert(git, MountSource::host(git, Access::Write, true));
                }
            }
        }
        for (paths, access) in [(&spec.read_only, Access::Read), (&spec.read_write, Access::Write)] {
            for path in paths {
                path.metadata().map_err(|source| Error::Path { path: path.clone(), source })?;
                let found = ResolvedPath::new(&cwd.join(path));
                if found.path.starts_with(&state) {
                    return Err(Error::OverlapsState { path: found.path, state });
                }
                layout.share(&found, access, !is_system_path(&found.path));
                named.push(found);
            }
        }
        if let HomeMode::Dir(dir) = &spec.home {
            named.push(ResolvedPath::new(&cwd.join(dir)));
        }
        reject_untrusted_symlinks(&layout, named)?;
        layout.pin_read_only();
        if spec.filesystem.is_none() {
            toolchains::share(&mut layout, &host_home.path, &state);
        }
        let mut carried = git::UserGitSettings::default();
        if !agent {
            let git = repository.git_dir.as_deref().filter(|git| layout.is_visible(git));
            carried = git::import(&mut layout, &host_home.path, &state, git);
            warnings.extend(store.filter_new_notices(&state, &repository.root, std::mem::take(&mut carried.notices)));
        }
        // A policy or a flag may make the repository writable by name, too.
        let root = [repository.root, cwd.clone()].into_iter().find(|root| !agent && layout.is_writable(root));
        let project = root.map(|root| {
            let git = repository.git_dir.filter(|git| layout.is_writable(git));
            let named: Vec<_> = spec.read_write.iter().map(|path| resolve_path(&cwd.join(path))).collect();
            let mut lifted = named.clone();
            lifted.retain(|path| git.as_ref().is_some_and(|git| path.starts_with(git)));
            // While another run lasts, `.git/config` is a link to this.
            let linked = named.iter().filter(|path| path.ends_with("weir/config"));
            lifted.extend(linked.filter_map(|path| Some(path.parent()?.with_file_name("config"))));
            layout.seal_ancestors(&root);
            Project { root, git_dir: git, exempt: lifted, writable_paths: named, state_dir: state.clone() }
        });
        for (path, access) in absent {
            if !layout.try_insert(&path, MountSource::Tmpfs { writable: access == Access::Write })
                && access == Access::Read
            {
                warnings.push(format!("{} does not exist, so the command can create it", path.display()));
            }
        }

        let name = if agent { "user".into() } else { environment::user_name() };
        let mut env = environment::variables(&home.path, &name);
        let unprinted = environment::apply_overrides(&mut env, spec.env)?;
        environment::add_java_trust_store(&mut env);
        etc::generate(&mut layout, &etc::UserAccount { name: &name, uid, gid, home: &home.path }, &env);

        let mut home_files = Vec::new();
        for (path, text) in spec.files {
            let in_home = path.strip_prefix("~").ok().map(|rest| home.path.join(rest));
            match in_home {
                // A shared path is the user's own, where a placeholder would take the place of a real log-in.
                Some(path) if !layout.is_visible(&path) => home_files.push((path, text)),
                None if layout.try_insert(&path, MountSource::File(text)) => {}
                _ => warnings.push(format!("the profile's {} is left out, as that path is the host's", path.display())),
            }
        }
        // Runs that share a home each have a CA of their own. A long-lived sandbox's home is left to its user.
        let nss_directory = Some(home.path.join(".pki/nssdb")).filter(|directory| {
            !agent
                && !layout.has_entry(directory)
                && layout.try_insert(directory, MountSource::Tmpfs { writable: true })
        });

        // Last, so that nothing listed above can undo it.
        let (mut frozen, mut exposed) = (Vec::new(), Vec::new());
        for file in &spec.trusted_files {
            let found = ResolvedPath::new(&cwd.join(file));
            let above = ResolvedPath::new(cwd.join(file).parent().unwrap_or(&cwd));
            if let Some((link, _)) = above.links.into_iter().find(|(link, _)| layout.is_writable(link)) {
                return Err(Error::ReplaceableDirectory { link, file: file.clone() });
            }
            let targets = layout.writable_targets(&found.path);
            layout.make_read_only(&found.path);
            let link = found.links.iter().find(|(link, _)| layout.is_writable(link));
            if let Some((link, _)) = link {
                warnings.push(format!("the command can point {} elsewhere; name the real file", link.display()));
            }
            if found.path.is_file() && (link.is_some() || !targets.is_empty()) {
                exposed.push(file.clone());
                frozen.extend(targets);
            }
        }
        if let Some(log) = &spec.audit_log {
            store.mount_points.extend(hidden::protect_log(&mut layout, &cwd.join(log))?);
        }
        for file in &spec.secret_files {
            hidden::hide_secret(&mut layout, &cwd.join(file))?;
        }
        let masks_state = layout.mask(&state, true);
        let runtime = env::var_os("XDG_RUNTIME_DIR").map(|runtime| ResolvedPath::new(&cwd.join(runtime)));
        if let Some(runtime) = runtime.filter(|runtime| runtime.exists && !layout.has_entry(&runtime.path)) {
            layout.mask(&runtime.path, true);
        }
        if crate::sys::landlock_abi() < crate::sys::LANDLOCK_UNIX_ABI {
            layout.mask_sockets(&std::fs::read("/proc/net/unix").unwrap_or_default());
        }
        layout.check_utf8()?;

        let workdir = if !agent && layout.is_visible(&cwd) { cwd } else { home.path.clone() };
        store.mount_points.extend(masks_state.then_some(state));
        Ok(SandboxPlan {
            command: spec.command,
            env,
            workdir,
            layout,
            home: store,
            git: carried,
            uid,
            gid,
            ports: spec.ports,
            host_ports: BTreeSet::from_iter(spec.host_ports).into_iter().collect(),
            publishes_ports: spec.publishes_ports,
            read_only_files: frozen,
            exposed_files: exposed,
            warnings,
            has_agent: agent,
            project,
            home_files,
            nss_directory,
            resources: ResourceLimits::default(),
            cgroup_link: None,
            redacted_variables: unprinted,
        })
    }

    /// What init is to make of `~/.gitconfig`. `None` if the sandbox has the host's own file, or no use for one.
    pub(crate) fn git_settings(&self) -> Option<HomeGitConfig> {
        let path = self.home.path.join(".gitconfig");
        let wanted = !self.has_agent && !self.layout.is_visible(&path) && !self.layout.has_entry(&path);
        wanted.then(|| HomeGitConfig { path, text: self.git.text.clone(), is_managed_home: self.home.is_per_project() })
    }

    /// Whether it is for a long-lived sandbox.
    pub fn has_agent(&self) -> bool {
        self.has_agent
    }

    /// The trusted files that the sandbox could change, should one be replaced on the host while it runs.
    pub fn exposed_files(&self) -> &[PathBuf] {
        &self.exposed_files
    }

    /// Gives the sandbox ceilings. If it gets a control group, `link` is made to point there.
    pub fn with_resource_limits(self, resources: ResourceLimits, link: Option<PathBuf>) -> SandboxPlan {
        SandboxPlan { resources, cgroup_link: link, ..self }
    }
}

impl fmt::Display for SandboxPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "User {}:{}, in {}", self.uid, self.gid, self.workdir.display())?;
        write!(f, "Mounts:\n{}Variables:\n", self.layout)?;
        for (name, value) in &self.env {
            let value =
                if self.redacted_variables.contains(name) { "(the host's value)".as_ref() } else { value.as_os_str() };
            writeln!(f, "  {}={}", name.display(), value.display())?;
        }
        Ok(())
    }
}

/// An absolute path with every link followed, as far as it exists.
pub(crate) fn resolve_path(path: &Path) -> PathBuf {
    ResolvedPath::new(path).path
}

pub(crate) fn sandbox_id(requested: Option<u32>, callers: u32) -> Result<u32, Error> {
    match (requested, callers) {
        (Some(0 | u32::MAX), _) => Err(Error::RootUser),
        (Some(id), _) => Ok(id),
        (None, 0) => Ok(DEFAULT_ID),
        (None, id) => Ok(id),
    }
}

/// What every sandbox has, whatever its policy.
fn base_mounts(home: &Path) -> MountTable {
    let mut layout = MountTable::new(home);
    for path in SYSTEM.iter().chain(&DEVICES) {
        let access = if path.starts_with("/dev/") { Access::Write } else { Access::Read };
        layout.share(&ResolvedPath::new(Path::new(path)), access, false);
    }
    for path in ["/tmp", "/var/tmp", "/dev/shm"] {
        layout.insert(Path::new(path), MountSource::Tmpfs { writable: true });
    }
    layout.insert(Path::new("/proc"), MountSource::Proc);
    layout.insert(Path::new("/dev/pts"), MountSource::Devpts);
    for (link, target) in [
        ("/dev/ptmx", "pts/ptmx"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        layout.insert(Path::new(link), MountSource::Symlink(target.into()));
    }
    layout
}

/// Shares the paths of a policy, and returns those that the host has and those that it lacks.
fn share_listed(
    layout: &mut MountTable,
    listed: &FilesystemPolicy,
    cwd: &Path,
    home: &Path,
    state: &Path,
) -> (Vec<ResolvedPath>, Vec<(PathBuf, Access)>) {
    let read_only = listed.read_only.iter().map(|path| (cwd.join(path), Access::Read));
    let read_write = listed.read_write.iter().map(|path| (cwd.join(path), Access::Write));
    let mut absent = Vec::new();
    let mut shared = Vec::new();
    for (path, access) in read_only.chain(read_write).filter(|(path, _)| !is_private(path, home)) {
        let found = ResolvedPath::new(&path);
        if found.path.starts_with(state) || is_private(&found.path, home) {
            continue;
        }
        if !found.exists {
            layout.insert_links(&found);
            absent.push((found.path, access));
            continue;
        }
        let own = access == Access::Write || found.path.starts_with(home) || found.path.starts_with(cwd);
        layout.share(&found, access, own && !is_system_path(&found.path));
        shared.push(found);
    }
    (shared, absent)
}

/// One run could turn a path that the next run shares into a link to the user's keys.
fn reject_untrusted_symlinks(layout: &MountTable, named: Vec<ResolvedPath>) -> Result<(), Error> {
    for found in named {
        for (link, _) in found.links {
            if layout.writable_root(&link).is_some_and(|root| !found.path.starts_with(root)) {
                return Err(Error::UntrustedSymlink { link, target: found.path });
            }
        }
    }
    Ok(())
}

/// Policies are written for containers, where these paths mean the container's own. They do here too.
fn is_private(path: &Path, home: &Path) -> bool {
    let exactly = ["/tmp", "/var/tmp", "/dev", "/dev/ptmx", "/dev/stdin", "/dev/stdout", "/dev/stderr"];
    path == home
        || exactly.iter().chain(&DEVICES).any(|private| path == Path::new(private))
        || ["/proc", "/dev/pts", "/dev/shm", "/dev/fd"].iter().any(|private| path.starts_with(private))
}

/// Whether root's own files live at `path`, so that a sandbox must not be lent its owner's rights there.
fn is_system_path(path: &Path) -> bool {
    ["/usr", "/var/lib", "/run"].iter().any(|system| Path::new(system).starts_with(path))
        || ["/etc", "/boot", "/dev", "/proc", "/sys", "/var/log"].iter().any(|system| path.starts_with(system))
}

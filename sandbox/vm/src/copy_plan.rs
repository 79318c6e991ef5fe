//! What `weir run` lends a guest: copies of the trees that a native sandbox would mount, under the same rules.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use weir_limits::Limits;
use weir_limits::sandbox::HOST_FILE_BYTES;

use super::copy_back::{self, Manifest, WritableTree};
use super::error::{StepContext, VmError};
use super::message::{self, Call, Fixture, GuestAccount};
use super::patient::BlockingStream;
use super::tree::{self, TreeListing};
use super::{Vm, guest};
use weir_git_guard::GitGuard;
use weir_native::mount_table::{Access, MountSource};
use weir_native::plan::{HomeMode, PlanOptions, SandboxPlan, environment, sandbox_id};

/// Of the host's variables that pass natively, those that name nothing on the host.
const PASSED: [&str; 5] = ["TERM", "COLORTERM", "LANG", "TZ", "NO_COLOR"];
const PASSED_PREFIXES: [&str; 3] = ["LC_", "GIT_AUTHOR_", "GIT_COMMITTER_"];
const SYSTEM_GIT_SETTINGS: &str = "/etc/gitconfig";

/// The trees and variables of a guest that has not started. `Display` prints them.
pub struct CopyPlan {
    plan: SandboxPlan,
    /// By their paths in the guest, so that an outer one comes first.
    trees: BTreeMap<PathBuf, Tree>,
    /// Paths in those trees that the guest may not change.
    frozen: Vec<PathBuf>,
    /// Writable directories that a policy lists and the host lacks.
    empty: Vec<PathBuf>,
    fixtures: Vec<Fixture>,
    git: GitRules,
    account: GuestAccount,
}

/// What the copies must respect of the project's repository.
#[derive(Default)]
struct GitRules {
    /// The git directory that all its worktrees have in common.
    directory: Option<PathBuf>,
    /// Paths in the work tree that its configuration names as hooks or as more configuration.
    obeyed: Vec<PathBuf>,
    /// What `--rw` names among its files.
    lifted: Vec<PathBuf>,
}

impl GitRules {
    /// Whether `path` is the entry `name` of the repository's git directory, or of a submodule's.
    fn has_at_top(&self, path: &Path, name: &str) -> bool {
        let (Some(git), Some(parent)) = (&self.directory, path.parent()) else { return false };
        let is_submodule = || parent.starts_with(git.join("modules")) && parent.join("objects").is_dir();
        path.ends_with(name) && (parent == git || is_submodule())
    }
}

struct Tree {
    host: PathBuf,
    access: Access,
}

/// The trees as they were before the guest had them.
pub struct CopyIn {
    share: CopyPlan,
    /// One for each tree, in their order.
    surveys: Vec<TreeListing>,
    loan: Manifest,
}

impl CopyPlan {
    /// Reads the host and changes nothing. The review must begin before [`CopyPlan::survey`], and finish after
    /// [`Run::take_back`](super::Run::take_back).
    pub fn new(mut spec: PlanOptions, limits: &Limits) -> Result<(CopyPlan, Option<GitGuard>), weir_native::Error> {
        // A project's home is full of caches and of the host's own programs.
        if matches!(spec.home, HomeMode::Project) {
            spec.home = HomeMode::Ephemeral;
        }
        let mut read_only: Vec<_> = spec.read_only.iter().flat_map(std::path::absolute).collect();
        let asked: Vec<_> = spec.env.iter().map(|(name, _)| name.clone()).collect();
        let given: Vec<_> = spec.files.iter().map(|(path, _)| path.clone()).collect();
        let mut plan = SandboxPlan::new(spec)?;
        let mut git = GitRules::default();
        if let Some(project) = &plan.project {
            (git.directory, git.lifted) = (project.git_dir.clone(), project.exempt.clone());
        }
        let review = plan.git_guard_for_vm(limits);
        git.obeyed = review.iter().flat_map(GitGuard::sensitive_paths).collect();

        // The user's git settings name files such as the global ignore file.
        read_only.extend(plan.git.shared_paths.iter().cloned());
        let named: Vec<_> = read_only.iter().flat_map(|path| path.canonicalize()).collect();
        let mut mounts: BTreeMap<_, _> = plan.layout.mounts().into_iter().map(|it| (it.target, it.source)).collect();
        // Natively a path inside a toolchain needs no mount of its own, but a guest is not given the toolchain.
        for path in &named {
            if let Some((root, source)) = plan.layout.covering_mount(path).filter(|(root, _)| *root == path) {
                mounts.entry(root.clone()).or_insert_with(|| source.clone());
            }
        }

        // A directory that holds a secret is shared as its other entries, one by one.
        let is_named = |path: &Path| named.iter().any(|named| path.starts_with(named));

        let mut fixtures = home_files(&plan);
        fixtures.extend(system_git_settings(&plan, limits));
        // A path that was named by way of a link keeps that name too.
        for path in read_only.iter().filter(|path| path.iter().all(|part| part != "..")) {
            let (path, real) = (PathBuf::from_iter(path), path.canonicalize().ok().filter(|real| real != path));
            fixtures.extend(real.map(|real| Fixture::Link { path: path.into(), target: real.into() }));
        }
        fixtures.extend(
            plan.command
                .first()
                .map(|name| Fixture::Command { name: name.clone(), workdir: plan.workdir.clone().into() }),
        );
        let (mut trees, mut frozen, mut empty) = (BTreeMap::<PathBuf, Tree>::new(), Vec::new(), Vec::new());
        for (target, source) in mounts.into_iter().filter(|(target, _)| !target.starts_with("/dev")) {
            let covering = trees.iter().rfind(|(root, _)| target.starts_with(root));
            let covering = covering.filter(|(root, tree)| **root == tree.host).map(|(_, tree)| tree.access);
            let is_gits = target.ends_with(".git") || target.starts_with("/.weir/git-includes");
            match (source, covering) {
                (MountSource::Host { access: Access::Read, .. }, Some(_)) => frozen.push(target),
                (MountSource::Host { path, .. }, Some(Access::Write)) if path == target => {}
                (MountSource::Host { path, access, .. }, _) if access == Access::Write || is_named(&path) => {
                    frozen.extend((access == Access::Read).then(|| target.clone()));
                    trees.insert(target, Tree { host: path, access });
                }
                (MountSource::Symlink(to), None) if is_named(&target) => {
                    fixtures.push(Fixture::Link { path: target.into(), target: to.into() });
                }
                (MountSource::File(text), _) if given.contains(&target) || is_gits => {
                    fixtures.push(Fixture::File { path: target.into(), text })
                }
                _ if plan.nss_directory.as_ref() == Some(&target) => {}
                (MountSource::Tmpfs { writable: true }, _)
                    if !["/tmp", "/var/tmp"].map(Path::new).contains(&&*target) =>
                {
                    empty.push(target);
                }
                _ => {}
            }
        }

        let passes = |name: &OsString| {
            let is_listed =
                |name: &str| PASSED.contains(&name) || PASSED_PREFIXES.iter().any(|it| name.starts_with(it));
            asked.contains(name) || name.to_str().is_some_and(is_listed)
        };
        let variables =
            plan.env.iter().filter(|(name, _)| passes(name)).map(|(name, value)| (name.clone(), value.clone()));
        let name = environment::user_name();
        let account = GuestAccount::new(name, (plan.uid, plan.gid), plan.home.path.clone(), variables);
        let account = GuestAccount { host_ports: plan.host_ports.clone(), ..account };
        Ok((CopyPlan { plan, trees, frozen, empty, fixtures, git, account }, review))
    }

    /// As [`SandboxPlan::exposed`].
    pub fn exposed(&self) -> &[PathBuf] {
        self.plan.exposed_files()
    }

    /// Who the command runs as.
    pub fn account(&self) -> &GuestAccount {
        &self.account
    }

    /// Where it starts.
    pub fn workdir(&self) -> &Path {
        &self.plan.workdir
    }

    /// The ways in which it is confined less than usual.
    pub fn warnings(&self) -> &[String] {
        &self.plan.warnings
    }

    /// The directory that holds the project, if the command can write there and nothing of it comes back, as with the
    /// home.
    pub fn private_parent(&self) -> Option<PathBuf> {
        let parent = self.trees.keys().find(|root| self.plan.workdir.starts_with(root))?.parent()?;
        matches!(self.plan.layout.covering_mount(parent)?, (_, MountSource::Tmpfs { writable: true }))
            .then(|| parent.into())
    }

    /// Lists the trees, which can be done while the guest boots.
    pub fn scan(self, limits: &Limits) -> Result<CopyIn, VmError> {
        self.plan.home.create().map_err(io::Error::other).step("prepare the home")?;
        let (mut surveys, mut loan) = (Vec::new(), Manifest::default());
        loan.unscreened = self.git.lifted.clone();
        for (inside, tree) in &self.trees {
            let wanted = |path: &Path| {
                self.access(inside, tree, path).is_some()
                    && !path.file_name().is_some_and(copy_back::is_staging)
                    && !self.git.has_at_top(path, copy_back::WEIR_GIT_SUBDIR)
            };
            let mut survey = tree::scan(&tree.host, wanted, limits).step_at("copy", &tree.host)?;
            if tree.access == Access::Write {
                let writable = self.writable(inside, tree);
                loan.add(WritableTree { inside: inside.clone(), root: tree.host.clone(), writable }, &survey, limits);
            }
            survey.retain(|path, _| {
                let Some(text) = self.substitute(&tree.host, path, limits).filter(|_| *inside == tree.host) else {
                    return true;
                };
                loan.substitutes.insert(tree::join_relative(&tree.host, path), text);
                false
            });
            surveys.push(survey);
        }
        Ok(CopyIn { share: self, surveys, loan })
    }

    /// What the guest gets in place of a repository's configuration: the same, less its secrets.
    fn substitute(&self, root: &Path, path: &Path, limits: &Limits) -> Option<Vec<u8>> {
        let path = path.ends_with("config").then(|| root.join(path))?;
        // A file that comes back unscreened must be the real one, or the host would lose what was left out.
        if !self.git.has_at_top(&path, "config") || self.git.lifted.iter().any(|lifted| path.starts_with(lifted)) {
            return None;
        }
        Some(
            weir_git_guard::sanitize::sanitize_config(
                &copy_back::read_host_text(&path, limits)?,
                self.plan.git.can_sign,
            )
            .text,
        )
    }

    /// The host's paths in this tree where the guest's right to write begins or ends.
    fn writable(&self, inside: &Path, tree: &Tree) -> BTreeMap<PathBuf, bool> {
        let mut writable = BTreeMap::new();
        for target in self.plan.layout.mounts().into_iter().map(|mount| mount.target).chain(self.trees.keys().cloned())
        {
            if let Ok(within) = target.strip_prefix(inside) {
                let path = tree::join_relative(&tree.host, within);
                let access = self.access(inside, tree, &path);
                writable.insert(path, access == Some(Access::Write));
            }
        }
        writable.extend(self.git.obeyed.iter().map(|path| (path.clone(), false)));
        writable
    }

    /// What the guest may do with a host path by way of this tree. `None` if it is hidden, or another tree's.
    fn access(&self, inside: &Path, tree: &Tree, path: &Path) -> Option<Access> {
        let target = tree::join_relative(inside, path.strip_prefix(&tree.host).ok()?);
        self.trees.keys().rfind(|root| target.starts_with(root)).filter(|root| *root == inside)?;
        match self.plan.layout.covering_mount(&target)? {
            (root, MountSource::Host { path: source, access, .. }) => {
                (tree::join_relative(source, target.strip_prefix(root).ok()?) == path).then_some(*access)
            }
            _ => None,
        }
    }
}

/// A native sandbox reads the host's own file, where a guest would have its image's.
fn system_git_settings(plan: &SandboxPlan, limits: &Limits) -> Option<Fixture> {
    let text = weir_files::read(SYSTEM_GIT_SETTINGS, limits.get(HOST_FILE_BYTES)).ok()?;
    let text =
        String::from_utf8_lossy(&weir_git_guard::sanitize::sanitize_config(&text, plan.git.can_sign).text).into();
    Some(Fixture::File { path: SYSTEM_GIT_SETTINGS.into(), text })
}

fn home_files(plan: &SandboxPlan) -> Vec<Fixture> {
    let identity = plan.git_settings().map(|git| (git.path, git.text, false));
    let profiles = plan.home_files.iter().map(|(path, text)| (path.clone(), text.clone(), true));
    let files = identity.into_iter().chain(profiles);
    files.map(|(path, text, merge)| Fixture::InHome { path: path.into(), text, merge }).collect()
}

impl CopyIn {
    /// Copies the trees in.
    pub fn send(&self, vm: &Vm) -> Result<(), VmError> {
        self.send_all(vm).map_err(|error| vm.disk_failure().unwrap_or(error))
    }

    pub(super) fn share(&self) -> &CopyPlan {
        &self.share
    }

    pub(super) fn loan(&self) -> &Manifest {
        &self.loan
    }

    fn send_all(&self, vm: &Vm) -> Result<(), VmError> {
        let CopyPlan { trees, frozen, empty, fixtures, .. } = &self.share;
        for path in empty {
            vm.command(&Call::MakeDirectory(path.into())).step_at("make, in the VM,", path)?;
        }
        for ((inside, tree), survey) in trees.iter().zip(&self.surveys) {
            let entries = |stream: &mut BlockingStream| tree::send(&tree.host, &TreeListing::new(), survey, stream);
            deliver(vm, &Call::Unpack(inside.into()), entries).step_at("copy", &tree.host)?;
        }
        for (path, text) in &self.loan.substitutes {
            deliver(vm, &Call::Substitute(path.into()), |stream| tree::send_text(text, stream))
                .step_at("copy", path)?;
        }
        for WritableTree { inside, .. } in &self.loan.trees {
            vm.command(&Call::Survey(inside.into())).step_at("list, in the VM,", inside)?;
        }
        for fixture in fixtures {
            deliver(vm, &Call::Furnish, |stream| message::send(stream, fixture)).step("write a file in the VM")?;
        }
        for path in frozen {
            vm.command(&Call::Freeze(path.into())).step_at("freeze, in the VM,", path)?;
        }
        vm.command(&Call::Begin).step("save, in the VM, the list of its files")
    }
}

/// Makes a call whose content follows on its stream.
fn deliver(vm: &Vm, call: &Call, send: impl FnOnce(&mut BlockingStream) -> io::Result<()>) -> io::Result<()> {
    let mut stream = vm.call(call)?;
    match send(&mut stream) {
        Ok(()) => vm.outcome(&mut stream),
        // A guest that hangs up has said why.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => vm.outcome(&mut stream).and(Err(error)),
        Err(error) => Err(error),
    }
}

impl GuestAccount {
    /// The user of a long-lived guest, given the policy's ids and each `--env`.
    pub fn long_lived(
        (user, group): (Option<u32>, Option<u32>),
        asked: Vec<(OsString, Option<OsString>)>,
    ) -> Result<GuestAccount, weir_native::Error> {
        let mut variables = BTreeMap::new();
        environment::apply_overrides(&mut variables, asked)?;
        // Not the caller's own ids, which mean nothing on the guest's disk.
        let ids = (sandbox_id(user, 0)?, sandbox_id(group, 0)?);
        Ok(GuestAccount::new("user".into(), ids, weir_backend::HOME.into(), variables))
    }

    /// With the variables that make a guest usable, and then `variables`.
    fn new(
        name: String,
        (uid, gid): (u32, u32),
        home: PathBuf,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> GuestAccount {
        let mut env = guest::variables(&name, &home);
        env.extend(variables);
        environment::add_java_trust_store(&mut env);
        GuestAccount { name, uid, gid, home, env: env.into_iter().collect(), host_ports: Vec::new() }
    }
}

impl fmt::Display for CopyPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "User {}:{} of a VM, in {}\nCopies:",
            self.account.uid,
            self.account.gid,
            self.workdir().display()
        )?;
        for tree in self.trees.values().filter(|tree| tree.access == Access::Write) {
            writeln!(f, "  writable  {}", tree.host.display())?;
        }
        self.frozen.iter().try_for_each(|path| writeln!(f, "  read-only {}", path.display()))?;
        writeln!(f, "Variables:")?;
        for (name, value) in &self.account.env {
            let value = if self.plan.redacted_variables.contains(name) {
                "(the host's value)".as_ref()
            } else {
                value.as_os_str()
            };
            writeln!(f, "  {}={}", name.display(), value.display())?;
        }
        Ok(())
    }
}

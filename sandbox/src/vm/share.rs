//! What `weir run` lends a guest: copies of the trees that a native sandbox would mount, under the same rules.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use weir_limits::Limits;

use super::error::{Doing, Error};
use super::message::{self, Account, Call, Fixture};
use super::tree::{self, Conflicts, Receiver, Survey};
use super::{Vm, guest};
use crate::Review;
use crate::plan::layout::{Access, Source};
use crate::plan::{Home, Plan, Spec, environment, inside_id};

/// Of the host's variables that pass natively, those that name nothing on the host.
const PASSED: [&str; 5] = ["TERM", "COLORTERM", "LANG", "TZ", "NO_COLOR"];

/// The trees and variables of a guest that has not started. `Display` prints them.
pub struct Share {
    plan: Plan,
    /// By their paths in the guest, so that an outer one comes first.
    trees: BTreeMap<PathBuf, Tree>,
    /// Paths in those trees that the guest may not change.
    frozen: Vec<PathBuf>,
    /// Writable directories that a policy lists and the host lacks.
    empty: Vec<PathBuf>,
    /// Made in those trees before they are listed, so that they do not count as the guest's changes.
    links: Vec<Fixture>,
    fixtures: Vec<Fixture>,
    account: Account,
}

struct Tree {
    host: PathBuf,
    access: Access,
}

/// The trees as they were before the guest had them.
pub struct Lent {
    share: Share,
    surveys: Vec<Survey>,
}

impl Share {
    /// Reads the host and changes nothing. The review must begin before [`Share::survey`], and finish after
    /// [`Lent::take_back`].
    pub fn new(mut spec: Spec, limits: &Limits) -> Result<(Share, Option<Review>), crate::Error> {
        // A project's home is full of caches and of the host's own programs.
        if matches!(spec.home, Home::Project) {
            spec.home = Home::Ephemeral;
        }
        let named: Vec<_> = spec.read_only.iter().flat_map(|path| path.canonicalize()).collect();
        let asked: Vec<_> = spec.env.iter().map(|(name, _)| name.clone()).collect();
        let given: Vec<_> = spec.files.iter().map(|(path, _)| path.clone()).collect();
        let mut plan = Plan::new(spec)?;
        let review = Review::of(&mut plan, limits);

        let (mut links, mut fixtures) = (Vec::new(), home_files(&plan));
        fixtures.extend(
            plan.command
                .first()
                .map(|name| Fixture::Command { name: name.clone(), workdir: plan.workdir.clone().into() }),
        );
        let (mut trees, mut frozen, mut empty) = (BTreeMap::<PathBuf, Tree>::new(), Vec::new(), Vec::new());
        for mount in plan.layout.mounts().into_iter().filter(|mount| !mount.target.starts_with("/dev")) {
            let target = mount.target;
            let covering = trees.iter().rfind(|(root, _)| target.starts_with(root));
            let covering = covering.filter(|(root, tree)| **root == tree.host).map(|(_, tree)| tree.access);
            match (mount.source, covering) {
                (Source::Host { access: Access::Read, .. }, Some(_)) => frozen.push(target),
                (Source::Host { path, .. }, Some(Access::Write)) if path == target => {}
                (Source::Host { path, access, .. }, _) if access == Access::Write || named.contains(&path) => {
                    frozen.extend((access == Access::Read).then(|| target.clone()));
                    trees.insert(target, Tree { host: path, access });
                }
                (Source::Redirect(to), Some(_)) => links.push(Fixture::Link { path: target.into(), target: to.into() }),
                (Source::File(text), _) if given.contains(&target) || target.ends_with(".git") => {
                    fixtures.push(Fixture::File { path: target.into(), text })
                }
                _ if plan.nss_directory.as_ref() == Some(&target) => {}
                (Source::Scratch { writable: true }, _) if !["/tmp", "/var/tmp"].map(Path::new).contains(&&*target) => {
                    empty.push(target);
                }
                _ => {}
            }
        }

        let passes = |name: &OsString| {
            asked.contains(name) || name.to_str().is_some_and(|name| PASSED.contains(&name) || name.starts_with("LC_"))
        };
        let variables =
            plan.env.iter().filter(|(name, _)| passes(name)).map(|(name, value)| (name.clone(), value.clone()));
        let name = environment::user_name();
        let account = Account::new(name, (plan.uid, plan.gid), plan.home.path.clone(), variables);
        let account = Account { host_ports: plan.host_ports.clone(), ..account };
        Ok((Share { plan, trees, frozen, empty, links, fixtures, account }, review))
    }

    /// As [`Plan::exposed`].
    pub fn exposed(&self) -> &[PathBuf] {
        self.plan.exposed()
    }

    /// Who the command runs as.
    pub fn account(&self) -> &Account {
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

    /// Lists the trees, which can be done while the guest boots.
    pub fn survey(self, limits: &Limits) -> Result<Lent, Error> {
        self.plan.home.create().map_err(std::io::Error::other).doing("prepare the home")?;
        let surveys = self.trees.iter().map(|(inside, tree)| {
            let wanted = |path: &Path| self.access(inside, tree, path).is_some();
            tree::survey(&tree.host, wanted, limits).doing_at("copy", &tree.host)
        });
        Ok(Lent { surveys: surveys.collect::<Result<_, _>>()?, share: self })
    }

    /// What the guest may do with a host path by way of this tree. `None` if it is hidden, or another tree's.
    fn access(&self, inside: &Path, tree: &Tree, path: &Path) -> Option<Access> {
        let target = tree::under(inside, path.strip_prefix(&tree.host).ok()?);
        self.trees.keys().rfind(|root| target.starts_with(root)).filter(|root| *root == inside)?;
        match self.plan.layout.cover(&target)? {
            (root, Source::Host { path: source, access, .. }) => {
                (tree::under(source, target.strip_prefix(root).ok()?) == path).then_some(*access)
            }
            _ => None,
        }
    }
}

fn home_files(plan: &Plan) -> Vec<Fixture> {
    let identity = plan.git_settings().map(|git| (git.path, git.text, false));
    let profiles = plan.home_files.iter().map(|(path, text)| (path.clone(), text.clone(), true));
    let files = identity.into_iter().chain(profiles);
    files.map(|(path, text, merge)| Fixture::InHome { path: path.into(), text, merge }).collect()
}

impl Lent {
    /// Copies the trees in.
    pub fn send(&self, vm: &Vm) -> Result<(), Error> {
        let Share { trees, frozen, empty, links, fixtures, .. } = &self.share;
        let furnish = |fixture| {
            let mut stream = vm.call(&Call::Furnish)?;
            message::send(&mut stream, fixture).and_then(|()| vm.outcome(&mut stream))
        };
        for path in empty {
            vm.command(&Call::MakeDirectory(path.into())).doing_at("make, in the VM,", path)?;
        }
        for ((inside, tree), survey) in trees.iter().zip(&self.surveys) {
            let copy = || {
                let mut stream = vm.call(&Call::Unpack(inside.into()))?;
                let sent = tree::send(&tree.host, &Survey::new(), survey, &mut stream);
                // A guest that hangs up has said why.
                let has_hung_up = sent.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
                if has_hung_up {
                    vm.outcome(&mut stream).and(sent)
                } else {
                    sent.and_then(|()| vm.outcome(&mut stream))
                }
            };
            copy().doing_at("copy", &tree.host)?;
        }
        links.iter().try_for_each(furnish).doing("make a link in the VM")?;
        let writable = trees.iter().filter(|(_, tree)| tree.access == Access::Write).map(|(inside, _)| inside);
        for inside in writable {
            vm.command(&Call::Survey(inside.into())).doing_at("list, in the VM,", inside)?;
        }
        fixtures.iter().try_for_each(furnish).doing("write a file in the VM")?;
        frozen.iter().try_for_each(|path| vm.command(&Call::Freeze(path.into())).doing_at("freeze, in the VM,", path))
    }

    /// Ends whatever still runs in the guest, and applies its changes. Those that cannot be are saved under `aside`.
    pub fn take_back(self, vm: &Vm, aside: PathBuf) -> (Conflicts, Result<(), Error>) {
        let (share, mut conflicts) = (&self.share, Conflicts::new(aside));
        let mut outcome = Ok(());
        for ((inside, tree), known) in share.trees.iter().zip(self.surveys) {
            if tree.access == Access::Read {
                continue;
            }
            let is_writable = &|path: &Path| share.access(inside, tree, path) == Some(Access::Write);
            let (root, limits) = (&*tree.host, &vm.limits);
            let taken = vm.call(&Call::Changes(inside.into())).and_then(|mut stream| {
                vm.outcome(&mut stream)?;
                Receiver { root, known, is_writable, owner: None, conflicts: &mut conflicts, limits }.receive(stream)
            });
            outcome = outcome.and(taken.doing_at("bring back every change to", root));
        }
        (conflicts, outcome)
    }
}

impl Account {
    /// The user of a long-lived guest, given the policy's ids and each `--env`.
    pub fn long_lived(
        (user, group): (Option<u32>, Option<u32>),
        asked: Vec<(OsString, Option<OsString>)>,
    ) -> Result<Account, crate::Error> {
        let mut variables = BTreeMap::new();
        environment::apply(&mut variables, asked)?;
        // Not the caller's own ids, which mean nothing on the guest's disk.
        let ids = (inside_id(user, 0)?, inside_id(group, 0)?);
        Ok(Account::new("user".into(), ids, weir_backend::HOME.into(), variables))
    }

    /// With the variables that make a guest usable, and then `variables`.
    fn new(
        name: String,
        (uid, gid): (u32, u32),
        home: PathBuf,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Account {
        let mut env = guest::variables(&name, &home);
        env.extend(variables);
        environment::trust_for_java(&mut env);
        Account { name, uid, gid, home, env: env.into_iter().collect(), host_ports: Vec::new() }
    }
}

impl fmt::Display for Share {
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
            let value =
                if self.plan.unprinted.contains(name) { "(the host's value)".as_ref() } else { value.as_os_str() };
            writeln!(f, "  {}={}", name.display(), value.display())?;
        }
        Ok(())
    }
}

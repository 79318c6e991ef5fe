//! Starting a sandbox, up to the point where it is confined and its command could run.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use weir_limits::Limits;
use weir_limits::sandbox::{REPORT_BYTES, SCRATCH_BYTES, SETUP_TIMEOUT};

use super::capture::Capture;
use super::cgroup::Group;
use super::ids;
use super::process::Child;
use super::refusals::Refusals;
use super::run::Sandbox;
use super::streams::Streams;
use crate::channel::{self, Handle, Order, Report, Setup};
use crate::error::{During, Error, Step};
use crate::plan::Plan;
use crate::plan::layout::Mount;
use crate::resources::{self, Resources};

/// A sandbox whose namespaces are being set up. Dropping it kills it.
pub struct Starting {
    pub(super) init: Init,
    pub(super) streams: Streams,
    pub(super) program: std::ffi::OsString,
    pub(super) warnings: Vec<String>,
    /// The ceilings that its control group does not hold.
    pub(super) per_process: Resources,
    /// Whether its programs have root's uid on the host.
    pub(super) keeps_root: bool,
    host_ports: Vec<u16>,
    pub(super) inward: Option<OwnedFd>,
    pub(super) frozen: Vec<std::path::PathBuf>,
}

/// A sandbox's first process, which loads and makes its namespaces while its plan is still being made.
/// The default has none. Dropping it kills it.
#[derive(Default)]
pub struct HeadStart(Option<(Child, UnixStream)>);

impl HeadStart {
    /// A failure here recurs in [`Plan::start`], which explains it.
    pub fn take() -> Self {
        Self(UnixStream::pair().ok().and_then(|(channel, theirs)| Some((Child::init(&theirs, None).ok()?, channel))))
    }
}

/// The supervisor's sockets inside the sandbox's network namespace. All are non-blocking.
pub struct Network {
    /// The name server that `/etc/resolv.conf` names.
    pub dns_udp: UdpSocket,
    /// The same, over TCP.
    pub dns_tcp: TcpListener,
    /// The explicit proxy, `$WEIR_PROXY`.
    pub proxy: TcpListener,
    /// A `NETLINK_SOCK_DIAG` socket, for finding a connection's socket.
    pub sock_diag: OwnedFd,
    /// The sandbox's `/proc`, for finding that socket's owner. Pid 1 is weir's own.
    pub proc_dir: OwnedFd,
    /// Every other TCP connection.
    pub capture: Capture,
    /// The connections that found nothing on the sandbox's own loopback.
    pub refusals: Refusals,
}

impl Plan {
    /// Begins to build the sandbox, and returns while that goes on.
    pub fn start(mut self, early: HeadStart, limits: &Limits) -> Result<Starting, Error> {
        let streams = (!self.agent).then(Streams::inspect).transpose()?;
        let wants_group = self.agent || Resources { disk: None, ..self.resources } != Resources::default();
        let group = wants_group.then(|| Group::create(self.group_link.as_deref(), limits)).flatten();
        let mut init = match early.0.filter(|_| group.is_none()) {
            Some((process, channel)) => Init::new(process, channel, limits)?,
            None => Init::spawn(group, limits)?,
        };
        let mut resources = init.group.as_ref().map_or(self.resources, |group| group.bound(self.resources));
        if self.resources.processes.is_none() {
            resources.processes = Some(resources::default_process_ceiling(limits));
        }
        self.home.create()?;

        let is_root = rustix::process::geteuid().is_root();
        let mut mounts = self.layout.mounts();
        let (mut shifted, mut trees) = (None, Vec::new());
        if is_root {
            match shift(&mut mounts) {
                Ok((id, lent)) => (shifted, trees) = (Some(id), lent),
                Err(cause) => {
                    self.warnings.push(format!(
                        "the command has root's uid on the host, without its capabilities, and root's files are \
                         hidden one by one ({cause}); run weir as an ordinary user"
                    ));
                    self.layout.mask_root_only();
                    mounts = self.layout.mounts();
                }
            }
        }
        if let Err(source) = ids::write_maps(init.process.pid, (self.uid, self.gid), shifted) {
            return Err(init.explain(Step::IdMap, source));
        }

        self.ports.extend([80, 443]);
        self.ports.sort_unstable();
        self.ports.dedup();
        let program = self.command.first().cloned().unwrap_or_default();
        let (streams, inside) =
            streams.map_or_else(Streams::for_agent, |ours| ours.open(shifted)).during(Step::Relay)?;
        let setup = Setup {
            git_settings: self.git_settings(),
            command: self.command,
            env: self.env.into_iter().collect(),
            workdir: self.workdir,
            mounts,
            home_files: self.home_files,
            nss_directory: self.nss_directory,
            uid: self.uid,
            gid: self.gid,
            shifted: shifted.is_some(),
            writes_as_root: is_root,
            redirect: init.process.lends_descriptors(),
            ports: self.ports,
            host_ports: self.host_ports.clone(),
            publishes: self.publishes,
            terminals: streams.terminals,
            scratch_bytes: limits.get(SCRATCH_BYTES),
            agent: self.agent,
            resources,
        };
        init.order(&Order::Setup(Box::new(setup)), &inside)?;
        for tree in trees {
            init.order(&Order::Tree, &[tree])?;
        }
        let keeps_root = is_root && shifted.is_none();
        let (warnings, host_ports) = (self.warnings, self.host_ports);
        Ok(Starting {
            init,
            streams,
            program,
            warnings,
            per_process: resources,
            host_ports,
            inward: None,
            keeps_root,
            frozen: self.frozen,
        })
    }
}

/// Picks a host id other than root's, and opens the trees that it needs the owner's rights in.
fn shift(mounts: &mut [Mount]) -> Result<(u32, Vec<OwnedFd>), Error> {
    let id = ids::unprivileged_id().ok_or_else(|| io::Error::other("this user namespace has no other uid"));
    let id = id.during(Step::IdMap)?;
    Ok((id, ids::lend_trees(mounts, id)?))
}

impl Starting {
    /// Adds the certificates in `ca_pem` to the sandbox's trust, and waits until the sandbox is confined.
    ///
    /// The command starts only with [`Sandbox::run`].
    pub fn trust(mut self, ca_pem: &str) -> Result<(Sandbox, Network), Error> {
        self.init.order(&Order::Trust(ca_pem.into()), &[])?;
        let mut handles = Vec::new();
        loop {
            match self.init.report()? {
                (Report::Handle(handle), mut fds) => handles.extend(fds.pop().map(|fd| (handle, fd))),
                (Report::Ready, _) => break,
                _ => return Err(channel::out_of_turn()).during(Step::Channel),
            }
        }
        let mut take = |wanted| {
            let position = handles.iter().position(|(handle, _)| *handle == wanted);
            position.map(|at| handles.swap_remove(at).1).ok_or_else(channel::out_of_turn).during(Step::Channel)
        };
        let notifier = take(Handle::Notifier).ok();
        let nftables = take(Handle::Nftables).ok();
        if notifier.is_none() && nftables.is_none() {
            self.warnings.push(
                "this system does not let weir redirect connections, so only ports 80, 443 and those in the policy \
                 are captured: others are refused with no reason given, and servers inside cannot use those ports"
                    .into(),
            );
        }
        self.inward = take(Handle::Inward).ok();
        let listeners = std::iter::from_fn(|| take(Handle::Capture).ok()).collect();
        let network = Network {
            dns_udp: take(Handle::DnsUdp)?.into(),
            dns_tcp: take(Handle::DnsTcp)?.into(),
            proxy: take(Handle::Proxy)?.into(),
            sock_diag: take(Handle::SockDiag)?,
            proc_dir: take(Handle::Proc)?,
            capture: Capture::new(listeners, notifier, self.host_ports.clone(), &self.init.limits)
                .during(Step::Capture)?,
            refusals: Refusals { nftables },
        };
        let master = self.streams.terminals.contains(&true).then(|| take(Handle::Terminal)).transpose()?;
        Ok((Sandbox::new(self, take(Handle::Root)?, master), network))
    }
}

/// The sandbox's first process, and our end of the channel to it.
pub(super) struct Init {
    pub(super) process: Child,
    /// After `process`, so that it is empty when dropped.
    pub(super) group: Option<Group>,
    pub(super) channel: UnixStream,
    pub(super) limits: Limits,
}

impl Init {
    fn spawn(group: Option<Group>, limits: &Limits) -> Result<Init, Error> {
        let (channel, theirs) = UnixStream::pair().during(Step::Channel)?;
        // A group that we can make but not enter is not delegated to us.
        match group.and_then(|group| Some((Child::init(&theirs, Some(group.directory.as_fd())).ok()?, group))) {
            Some((process, group)) => Ok(Init { group: Some(group), ..Init::new(process, channel, limits)? }),
            None => Init::new(Child::init(&theirs, None).during(Step::Namespaces)?, channel, limits),
        }
    }

    fn new(process: Child, channel: UnixStream, limits: &Limits) -> Result<Init, Error> {
        let timeout = limits.time(SETUP_TIMEOUT);
        channel.set_read_timeout(Some(timeout)).during(Step::Channel)?;
        channel.set_write_timeout(Some(timeout)).during(Step::Channel)?;
        Ok(Init { process, group: None, channel, limits: limits.clone() })
    }

    pub(super) fn order(&mut self, order: &Order, fds: &[OwnedFd]) -> Result<(), Error> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        channel::send(&self.channel, order, &fds).map_err(|source| self.explain(Step::Channel, source))
    }

    /// The next report, unless it tells of a failure.
    pub(super) fn report(&mut self) -> Result<(Report, Vec<OwnedFd>), Error> {
        match channel::receive(&self.channel, self.limits.get(REPORT_BYTES)) {
            Ok((Report::Failed { step, path, errno }, _)) => Err(failure(step, path, errno)),
            Ok(report) => Ok(report),
            Err(source) => Err(self.explain(Step::Channel, source)),
        }
    }

    /// Ends init after a step failed on our side. If init had failed first, its reason is the true one.
    fn explain(&mut self, step: Step, source: io::Error) -> Error {
        let exit_code = self.process.end();
        if source.kind() == io::ErrorKind::WouldBlock {
            return Error::SetupTimeout(self.limits.hit(SETUP_TIMEOUT));
        }
        while let Ok((report, _)) = channel::receive(&self.channel, self.limits.get(REPORT_BYTES)) {
            if let Report::Failed { step, path, errno } = report {
                return failure(step, path, errno);
            }
        }
        match exit_code {
            // Until `exec` there is no channel to speak of, so the exit code is the `errno`.
            Some(errno @ 1..100) => failure(Step::Init, None, errno),
            _ => Error::Step { step, path: None, source },
        }
    }
}

fn failure(step: Step, path: Option<std::path::PathBuf>, errno: i32) -> Error {
    Error::Step { step, path, source: io::Error::from_raw_os_error(errno) }
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};

    use super::*;

    #[test]
    fn a_silent_init_is_killed_at_the_deadline() {
        let mut settings = Settings::default();
        settings.set_value(Layer::Operator, SETUP_TIMEOUT, 1).unwrap();
        let (channel, _theirs) = UnixStream::pair().unwrap();
        let mut init = Init::new(Child::placeholder().unwrap(), channel, &Limits::new(&settings)).unwrap();
        assert!(matches!(init.report(), Err(Error::SetupTimeout(_))));
        assert!(rustix::process::test_kill_process(init.process.pid).is_err());
    }
}

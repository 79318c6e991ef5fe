//! Starting a sandbox, up to the point where it is confined and its command could run.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use weir_limits::Limits;
use weir_limits::sandbox::{REPORT_BYTES, SCRATCH_BYTES, SETUP_TIMEOUT};

use super::capture::CaptureListener;
use super::cgroup::Cgroup;
use super::ids;
use super::process::ChildProcess;
use super::refusals::RefusedPorts;
use super::run::NativeSandbox;
use super::streams::CommandStreams;
use crate::channel::{self, FdKind, FromInit, InitConfig, ToInit};
use crate::error::{Error, SetupStep, StepContext};
use crate::plan::SandboxPlan;
use crate::plan::layout::Mount;
use crate::resources::{self, ResourceLimits};

/// A sandbox whose namespaces are being set up. Dropping it kills it.
pub struct StartingSandbox {
    pub(super) init: InitProcess,
    pub(super) streams: CommandStreams,
    pub(super) program: std::ffi::OsString,
    pub(super) warnings: Vec<String>,
    /// The ceilings that its control group does not hold.
    pub(super) per_process: ResourceLimits,
    /// Whether its programs have root's uid on the host.
    pub(super) keeps_root: bool,
    host_ports: Vec<u16>,
    pub(super) port_forward: Option<OwnedFd>,
    pub(super) read_only_files: Vec<std::path::PathBuf>,
}

/// A sandbox's first process, which loads and makes its namespaces while its plan is still being made.
/// The default has none. Dropping it kills it.
#[derive(Default)]
pub struct PrespawnedInit(Option<(ChildProcess, UnixStream)>);

impl PrespawnedInit {
    /// A failure here recurs in [`SandboxPlan::start`], which explains it.
    pub fn spawn() -> Self {
        Self(
            UnixStream::pair()
                .ok()
                .and_then(|(channel, theirs)| Some((ChildProcess::spawn_init(&theirs, None).ok()?, channel))),
        )
    }
}

/// The supervisor's sockets inside the sandbox's network namespace. All are non-blocking.
pub struct SandboxSockets {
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
    pub capture: CaptureListener,
    /// The connections that found nothing on the sandbox's own loopback.
    pub refused_ports: RefusedPorts,
}

impl SandboxPlan {
    /// Begins to build the sandbox, and returns while that goes on.
    pub fn start(mut self, prespawned: PrespawnedInit, limits: &Limits) -> Result<StartingSandbox, Error> {
        let streams = (!self.has_agent).then(CommandStreams::inspect).transpose()?;
        let wants_cgroup =
            self.has_agent || ResourceLimits { disk: None, ..self.resources } != ResourceLimits::default();
        let cgroup = wants_cgroup.then(|| Cgroup::create(self.cgroup_link.as_deref(), limits)).flatten();
        let mut init = match prespawned.0.filter(|_| cgroup.is_none()) {
            Some((process, channel)) => InitProcess::new(process, channel, limits)?,
            None => InitProcess::spawn(cgroup, limits)?,
        };
        let mut resources = init.cgroup.as_ref().map_or(self.resources, |cgroup| cgroup.apply_limits(self.resources));
        if self.resources.processes.is_none() {
            resources.processes = Some(resources::default_process_limit(limits));
        }
        self.home.create()?;

        let is_root = rustix::process::geteuid().is_root();
        let mut mounts = self.layout.mounts();
        let (mut host_id, mut trees) = (None, Vec::new());
        if is_root {
            match choose_host_id(&mut mounts) {
                Ok((id, opened)) => (host_id, trees) = (Some(id), opened),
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
        if let Err(source) = ids::write_maps(init.process.pid, (self.uid, self.gid), host_id) {
            return Err(init.diagnose(SetupStep::IdMap, source));
        }

        self.ports.extend([80, 443]);
        self.ports.sort_unstable();
        self.ports.dedup();
        let program = self.command.first().cloned().unwrap_or_default();
        let (streams, inside) =
            streams.map_or_else(CommandStreams::for_agent, |ours| ours.open(host_id)).during(SetupStep::Relay)?;
        let setup = InitConfig {
            git_settings: self.git_settings(),
            command: self.command,
            env: self.env.into_iter().collect(),
            workdir: self.workdir,
            mounts,
            home_files: self.home_files,
            nss_directory: self.nss_directory,
            uid: self.uid,
            gid: self.gid,
            has_own_host_uid: host_id.is_some(),
            writes_as_root: is_root,
            can_redirect_connect: init.process.allows_fd_duplication(),
            fallback_ports: self.ports,
            host_ports: self.host_ports.clone(),
            publishes_ports: self.publishes_ports,
            terminals: streams.terminals,
            scratch_bytes: limits.get(SCRATCH_BYTES),
            has_agent: self.has_agent,
            resources,
        };
        init.send(&ToInit::Configure(Box::new(setup)), &inside)?;
        for tree in trees {
            init.send(&ToInit::Tree, &[tree])?;
        }
        let keeps_root = is_root && host_id.is_none();
        let (warnings, host_ports) = (self.warnings, self.host_ports);
        Ok(StartingSandbox {
            init,
            streams,
            program,
            warnings,
            per_process: resources,
            host_ports,
            port_forward: None,
            keeps_root,
            read_only_files: self.read_only_files,
        })
    }
}

/// Picks a host id other than root's, and opens the trees that it needs the owner's rights in.
fn choose_host_id(mounts: &mut [Mount]) -> Result<(u32, Vec<OwnedFd>), Error> {
    let id = ids::unprivileged_id().ok_or_else(|| io::Error::other("this user namespace has no other uid"));
    let id = id.during(SetupStep::IdMap)?;
    Ok((id, ids::open_idmapped_trees(mounts, id)?))
}

impl StartingSandbox {
    /// Adds the certificates in `ca_pem` to the sandbox's trust, and waits until the sandbox is confined.
    ///
    /// The command starts only with [`NativeSandbox::run`].
    pub fn finish_setup(mut self, ca_pem: &str) -> Result<(NativeSandbox, SandboxSockets), Error> {
        self.init.send(&ToInit::TrustCa(ca_pem.into()), &[])?;
        let mut handles = Vec::new();
        loop {
            match self.init.receive()? {
                (FromInit::Fd(handle), mut fds) => handles.extend(fds.pop().map(|fd| (handle, fd))),
                (FromInit::Ready, _) => break,
                _ => return Err(channel::protocol_error()).during(SetupStep::Channel),
            }
        }
        let mut take = |wanted| {
            let position = handles.iter().position(|(handle, _)| *handle == wanted);
            position.map(|at| handles.swap_remove(at).1).ok_or_else(channel::protocol_error).during(SetupStep::Channel)
        };
        let notifier = take(FdKind::SeccompNotifier).ok();
        let nftables = take(FdKind::Nftables).ok();
        if notifier.is_none() && nftables.is_none() {
            self.warnings.push(
                "this system does not let weir redirect connections, so only ports 80, 443 and those in the policy \
                 are captured: others are refused with no reason given, and servers inside cannot use those ports"
                    .into(),
            );
        }
        self.port_forward = take(FdKind::PortForward).ok();
        let listeners = std::iter::from_fn(|| take(FdKind::Capture).ok()).collect();
        let network = SandboxSockets {
            dns_udp: take(FdKind::DnsUdp)?.into(),
            dns_tcp: take(FdKind::DnsTcp)?.into(),
            proxy: take(FdKind::Proxy)?.into(),
            sock_diag: take(FdKind::SockDiag)?,
            proc_dir: take(FdKind::Proc)?,
            capture: CaptureListener::new(listeners, notifier, self.host_ports.clone(), &self.init.limits)
                .during(SetupStep::Capture)?,
            refused_ports: RefusedPorts { nftables },
        };
        let master = self.streams.terminals.contains(&true).then(|| take(FdKind::Terminal)).transpose()?;
        Ok((NativeSandbox::new(self, take(FdKind::Root)?, master), network))
    }
}

/// The sandbox's first process, and our end of the channel to it.
pub(super) struct InitProcess {
    pub(super) process: ChildProcess,
    /// After `process`, so that it is empty when dropped.
    pub(super) cgroup: Option<Cgroup>,
    pub(super) channel: UnixStream,
    pub(super) limits: Limits,
}

impl InitProcess {
    fn spawn(cgroup: Option<Cgroup>, limits: &Limits) -> Result<InitProcess, Error> {
        let (channel, theirs) = UnixStream::pair().during(SetupStep::Channel)?;
        // A group that we can make but not enter is not delegated to us.
        match cgroup
            .and_then(|cgroup| Some((ChildProcess::spawn_init(&theirs, Some(cgroup.directory.as_fd())).ok()?, cgroup)))
        {
            Some((process, cgroup)) => {
                Ok(InitProcess { cgroup: Some(cgroup), ..InitProcess::new(process, channel, limits)? })
            }
            None => InitProcess::new(
                ChildProcess::spawn_init(&theirs, None).during(SetupStep::Namespaces)?,
                channel,
                limits,
            ),
        }
    }

    fn new(process: ChildProcess, channel: UnixStream, limits: &Limits) -> Result<InitProcess, Error> {
        let timeout = limits.time(SETUP_TIMEOUT);
        channel.set_read_timeout(Some(timeout)).during(SetupStep::Channel)?;
        channel.set_write_timeout(Some(timeout)).during(SetupStep::Channel)?;
        Ok(InitProcess { process, cgroup: None, channel, limits: limits.clone() })
    }

    pub(super) fn send(&mut self, message: &ToInit, fds: &[OwnedFd]) -> Result<(), Error> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        channel::send(&self.channel, message, &fds).map_err(|source| self.diagnose(SetupStep::Channel, source))
    }

    /// The next report, unless it tells of a failure.
    pub(super) fn receive(&mut self) -> Result<(FromInit, Vec<OwnedFd>), Error> {
        match channel::receive(&self.channel, self.limits.get(REPORT_BYTES)) {
            Ok((FromInit::Failed { step, path, errno }, _)) => Err(step_error(step, path, errno)),
            Ok(message) => Ok(message),
            Err(source) => Err(self.diagnose(SetupStep::Channel, source)),
        }
    }

    /// Ends init after a step failed on our side. If init had failed first, its reason is the true one.
    fn diagnose(&mut self, step: SetupStep, source: io::Error) -> Error {
        let exit_code = self.process.kill_and_wait();
        if source.kind() == io::ErrorKind::WouldBlock {
            return Error::SetupTimeout(self.limits.hit(SETUP_TIMEOUT));
        }
        while let Ok((message, _)) = channel::receive(&self.channel, self.limits.get(REPORT_BYTES)) {
            if let FromInit::Failed { step, path, errno } = message {
                return step_error(step, path, errno);
            }
        }
        match exit_code {
            // Until `exec` there is no channel to speak of, so the exit code is the `errno`.
            Some(errno @ 1..100) => step_error(SetupStep::Init, None, errno),
            _ => Error::SetupStep { step, path: None, source },
        }
    }
}

fn step_error(step: SetupStep, path: Option<std::path::PathBuf>, errno: i32) -> Error {
    Error::SetupStep { step, path, source: io::Error::from_raw_os_error(errno) }
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};

    use super::*;

    #[test]
    fn unresponsive_init_is_killed_at_the_setup_timeout() {
        let mut settings = Settings::default();
        settings.set_value(Layer::Operator, SETUP_TIMEOUT, 1).unwrap();
        let (channel, _theirs) = UnixStream::pair().unwrap();
        let mut init =
            InitProcess::new(ChildProcess::spawn_namespace_holder().unwrap(), channel, &Limits::new(&settings))
                .unwrap();
        assert!(matches!(init.receive(), Err(Error::SetupTimeout(_))));
        assert!(rustix::process::test_kill_process(init.process.pid).is_err());
    }
}

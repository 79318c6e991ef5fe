//! This module starts a sandbox, up to the point where it is confined and its command could run.
//!
//! weir's main process, the supervisor, sends the plan to init, the sandbox's first process. Init
//! builds the sandbox, and sends back the listeners at which the sandbox's connections are captured
//! for the proxy.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use weir_limits::Limits;
use weir_limits::sandbox::SCRATCH_BYTES;
use weir_sys::message;

use super::capture::CaptureListener;
use super::cgroup::Cgroup;
use super::id_map::{self, Owner};
use super::init_process::{InitProcess, PrespawnedInit};
use super::refused_ports::RefusedPorts;
use super::sandbox::{Enforcement, NativeSandbox, SandboxParts};
use super::stdio::CommandStreams;
use crate::error::{Error, StepContext};
use crate::mount_table::Mount;
use crate::plan::SandboxPlan;
use crate::protocol::{FdKind, FromInit, InitConfig, ToInit};
use crate::resources;
use crate::setup_step::SetupStep;

/// These ports are always captured, even when only a list of ports can be.
const WEB_PORTS: [u16; 2] = [80, 443];

/// A sandbox that init is still building. Dropping it kills it.
pub struct StartingSandbox {
    parts: SandboxParts,
    host_ports: Vec<u16>,
}

/// The supervisor's sockets inside the sandbox's network namespace. All are non-blocking.
pub struct SandboxSockets {
    /// The DNS server that `/etc/resolv.conf` names.
    pub dns_udp: UdpSocket,
    /// The same DNS server, over TCP.
    pub dns_tcp: TcpListener,
    /// The explicit proxy, `$WEIR_PROXY`.
    pub proxy: TcpListener,
    /// A `NETLINK_SOCK_DIAG` socket, for finding a connection's socket.
    pub sock_diag: OwnedFd,
    /// The sandbox's `/proc`, for finding that socket's owner. Pid 1 is weir's own.
    pub proc_dir: OwnedFd,
    /// The listener for every other TCP connection.
    pub capture: CaptureListener,
    /// The ports on which the sandbox's own loopback has refused a connection.
    pub refused_ports: RefusedPorts,
}

/// The mounts for init to make, and the sandbox's identity on the host.
struct MappedMounts {
    mounts: Vec<Mount>,
    /// The sandbox's own uid and gid on the host, or `None` if it has the ids of this process.
    host_id: Option<u32>,
    /// The idmapped trees that the supervisor has opened, in the order of their mounts.
    trees: Vec<OwnedFd>,
}

impl SandboxPlan {
    /// Sends the plan to init, and returns while init builds the sandbox.
    pub fn start(
        mut self,
        prespawned: PrespawnedInit,
        limits: &Limits,
    ) -> Result<StartingSandbox, Error> {
        // A long-lived sandbox runs an agent, which serves calls over a socket and has no standard
        // streams.
        let streams = if self.has_agent {
            None
        } else {
            Some(CommandStreams::inspect()?)
        };
        let mut cgroup = None;
        if self.has_agent || self.resources.needs_cgroup() {
            cgroup = Cgroup::create(self.cgroup_link.as_deref(), limits);
        }
        let mut init = InitProcess::spawn(prespawned, cgroup, limits)?;
        let mut resources = init
            .cgroup
            .as_ref()
            .map_or(self.resources, |cgroup| cgroup.apply_limits(self.resources));
        if self.resources.processes.is_none() {
            resources.processes = Some(resources::default_process_limit(limits));
        }
        self.home.create()?;

        let is_root = rustix::process::geteuid().is_root();
        let MappedMounts {
            mounts,
            host_id,
            trees,
        } = if is_root {
            self.map_mounts_for_root()
        } else {
            MappedMounts {
                mounts: self.layout.mounts(),
                host_id: None,
                trees: Vec::new(),
            }
        };
        if let Err(source) = id_map::write_maps(
            init.process.pid(),
            Owner {
                uid: self.uid,
                gid: self.gid,
            },
            host_id,
        ) {
            return Err(init.diagnose(SetupStep::IdMap, source));
        }

        self.ports.extend(WEB_PORTS);
        self.ports.sort_unstable();
        self.ports.dedup();
        let program = self.command.first().cloned().unwrap_or_default();
        let opened = match streams {
            Some(streams) => streams.open(host_id),
            None => CommandStreams::for_agent(),
        };
        let (streams, command_fds) = opened.during(SetupStep::Relay)?;
        let config = InitConfig {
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
        init.send(&ToInit::Configure(Box::new(config)), &command_fds)?;
        for tree in trees {
            init.send(&ToInit::Tree, &[tree])?;
        }

        let enforcement = Enforcement {
            has_cgroup: init.cgroup.is_some(),
            per_process: resources,
            has_root_uid: is_root && host_id.is_none(),
        };
        let parts = SandboxParts {
            init,
            streams,
            program,
            warnings: self.warnings,
            enforcement,
            read_only_files: self.read_only_files,
        };
        Ok(StartingSandbox {
            parts,
            host_ports: self.host_ports,
        })
    }

    /// Gives root's sandbox an unprivileged host id. If that fails, the sandbox keeps root's uid,
    /// and root's files are hidden instead.
    fn map_mounts_for_root(&mut self) -> MappedMounts {
        map_to_unprivileged_id(self.layout.mounts()).unwrap_or_else(|cause| {
            self.warnings.push(format!(
                "the command has root's uid on the host, without its capabilities, \
                 and root's files are hidden one by one ({cause}); \
                 run weir as an ordinary user"
            ));
            self.layout.mask_root_only();
            MappedMounts {
                mounts: self.layout.mounts(),
                host_id: None,
                trees: Vec::new(),
            }
        })
    }
}

fn map_to_unprivileged_id(mut mounts: Vec<Mount>) -> Result<MappedMounts, Error> {
    let Some(host_id) = id_map::unprivileged_id() else {
        return Err(io::Error::other("this user namespace has no other uid"))
            .during(SetupStep::IdMap);
    };
    let trees = id_map::open_idmapped_trees(&mut mounts, host_id)?;
    Ok(MappedMounts {
        mounts,
        host_id: Some(host_id),
        trees,
    })
}

impl StartingSandbox {
    /// Adds the certificates in `ca_pem` to the sandbox's trust stores, and waits until the sandbox
    /// is confined.
    ///
    /// The command starts only with [`NativeSandbox::run`].
    pub fn finish_setup(self, ca_pem: &str) -> Result<(NativeSandbox, SandboxSockets), Error> {
        let StartingSandbox {
            mut parts,
            host_ports,
        } = self;
        parts.init.send(&ToInit::TrustCa(ca_pem.into()), &[])?;
        let mut fds = ReceivedFds::receive_all(&mut parts.init)?;

        let notifier = fds.take(FdKind::SeccompNotifier);
        let nftables = fds.take(FdKind::Nftables);
        if notifier.is_none() && nftables.is_none() {
            let warning = "this system does not let weir redirect connections, so only \
                           ports 80, 443 and those in the policy are captured: \
                           others are refused with no reason given, \
                           and servers inside cannot use those ports";
            parts.warnings.push(warning.into());
        }
        let listeners = std::iter::from_fn(|| fds.take(FdKind::Capture)).collect();
        let sockets = SandboxSockets {
            dns_udp: fds.require(FdKind::DnsUdp)?.into(),
            dns_tcp: fds.require(FdKind::DnsTcp)?.into(),
            proxy: fds.require(FdKind::Proxy)?.into(),
            sock_diag: fds.require(FdKind::SockDiag)?,
            proc_dir: fds.require(FdKind::Proc)?,
            capture: CaptureListener::new(listeners, notifier, host_ports, &parts.init.limits)
                .during(SetupStep::Capture)?,
            refused_ports: RefusedPorts { nftables },
        };

        let master = if parts.streams.terminals.contains(&true) {
            Some(fds.require(FdKind::Terminal)?)
        } else {
            None
        };
        let root = fds.require(FdKind::Root)?.into();
        let sandbox = NativeSandbox {
            parts,
            root,
            master,
            port_forward: fds.take(FdKind::PortForward),
        };
        tracing::debug!("the native sandbox is confined");
        Ok((sandbox, sockets))
    }
}

/// The descriptors that init has sent out of the sandbox.
struct ReceivedFds(Vec<(FdKind, OwnedFd)>);

impl ReceivedFds {
    /// Receives descriptors until init reports that it is ready.
    fn receive_all(init: &mut InitProcess) -> Result<ReceivedFds, Error> {
        let mut received = Vec::new();
        loop {
            match init.receive()? {
                (FromInit::Fd(kind), mut fds) => received.extend(fds.pop().map(|fd| (kind, fd))),
                (FromInit::Ready, _) => return Ok(ReceivedFds(received)),
                _ => return Err(message::protocol_error()).during(SetupStep::Channel),
            }
        }
    }

    fn take(&mut self, wanted: FdKind) -> Option<OwnedFd> {
        let position = self.0.iter().position(|(kind, _)| *kind == wanted)?;
        let (_, fd) = self.0.swap_remove(position);
        Some(fd)
    }

    fn require(&mut self, wanted: FdKind) -> Result<OwnedFd, Error> {
        self.take(wanted)
            .ok_or_else(message::protocol_error)
            .during(SetupStep::Channel)
    }
}

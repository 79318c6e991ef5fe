//! This module defines the messages between the supervisor, which is weir's process on the host,
//! and init, the sandbox's first process. `weir_sys::message` carries them.
//!
//! Init builds the sandbox, and then starts the command. In a long-lived sandbox it starts the
//! agent instead, which serves calls from the host.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::home_files::HomeGitConfig;
use crate::mount_table::Mount;
use crate::resources::ResourceLimits;
use crate::setup_step::SetupStep;

/// A message from the supervisor to init. They are sent in the order listed.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToInit {
    /// Describes the sandbox. It carries the descriptors of the standard streams that are not
    /// terminals.
    Configure(Box<InitConfig>),
    /// Carries the detached tree for the next mount that has `is_sent_by_supervisor` set.
    Tree,
    /// Gives the certificates, in PEM, to add to the sandbox's trust stores.
    TrustCa(String),
    /// Starts the command or the agent.
    Start,
    /// Forwards a signal to the command.
    Signal(i32),
    /// Sends a signal to every process except init. Init answers with [`FromInit::Ready`].
    SignalAll(i32),
}

/// A message from init to the supervisor. They are sent in the order listed.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromInit {
    /// Carries one descriptor.
    Fd(FdKind),
    /// The sandbox is built and confined.
    Ready,
    /// The command has been stopped by a signal.
    Stopped,
    /// The command has ended with this status.
    Exited(u8),
    /// The command could not be started, because of this `errno`.
    NotStarted(i32),
    /// A step of the setup has failed, and init is about to exit.
    Failed {
        step: SetupStep,
        #[serde(with = "weir_sys::serde_path")]
        path: Option<PathBuf>,
        errno: i32,
    },
}

/// The purpose of a descriptor that init sends out of the sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum FdKind {
    /// The DNS server's UDP socket.
    DnsUdp,
    /// The DNS server's TCP listener.
    DnsTcp,
    /// The explicit proxy's listener.
    Proxy,
    /// A `NETLINK_SOCK_DIAG` socket.
    SockDiag,
    /// A listener to which the sandbox's outgoing connections are redirected. There may be several.
    Capture,
    /// The descriptor on which seccomp reports each `connect`.
    SeccompNotifier,
    /// The netlink socket that installed the nftables rules.
    Nftables,
    /// The socket on which the supervisor asks init for sockets, for port forwarding.
    PortForward,
    /// The sandbox's root directory.
    Root,
    /// The sandbox's `/proc`.
    Proc,
    /// The master side of the sandbox's pseudo-terminal.
    Terminal,
}

/// Everything that init needs to build the sandbox.
#[derive(Serialize, Deserialize)]
pub(crate) struct InitConfig {
    pub(crate) command: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) workdir: PathBuf,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) git_settings: Option<HomeGitConfig>,
    /// The files to write into the home, with their contents.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) home_files: Vec<(PathBuf, String)>,
    /// The directory for Chromium's trust store.
    #[serde(with = "weir_sys::serde_path")]
    pub(crate) nss_directory: Option<PathBuf>,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Whether the sandbox has a host uid of its own, which init must change to.
    pub(crate) has_own_host_uid: bool,
    /// Whether the files that the command writes may belong to root on the host.
    pub(crate) writes_as_root: bool,
    /// Whether the supervisor can redirect `connect` calls, in case the kernel has no nftables.
    pub(crate) can_redirect_connect: bool,
    /// The ports to listen on when neither nftables nor redirection is available.
    pub(crate) fallback_ports: Vec<u16>,
    /// The loopback ports that lead to the same ports on the host.
    pub(crate) host_ports: Vec<u16>,
    /// Whether the supervisor will ask for sockets to reach the command's servers with.
    pub(crate) publishes_ports: bool,
    /// Which of the standard streams are terminals.
    pub(crate) terminals: [bool; 3],
    /// The size of each writable tmpfs.
    pub(crate) scratch_bytes: u64,
    /// Whether init starts the agent instead of a command. The only stream is then the socket on
    /// which the agent gets its calls.
    pub(crate) has_agent: bool,
    /// The resource limits that no cgroup enforces.
    pub(crate) resources: ResourceLimits,
}

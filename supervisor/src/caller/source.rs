//! This module says where callers are to be found: on this host, in a sandbox's namespaces, or
//! inside a VM.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};

use super::processes::ProcFs;
use super::socket::SocketTable;

/// In a sandbox, process 1 is weir's init process.
const SANDBOX_INIT_PID: u32 = 1;
/// In a long-lived sandbox, process 2 is the agent: weir's own process that runs the commands sent
/// to the sandbox.
const SANDBOX_AGENT_PID: u32 = 2;

/// The sockets and processes among which the callers of connections are looked up.
pub struct CallerSource {
    /// The kernel's tables, or `None` for a VM, whose processes the host cannot see.
    pub(super) tables: Option<KernelTables>,
}

/// Handles to the socket table of one network namespace, and to the /proc of the matching PID
/// namespace.
pub(super) struct KernelTables {
    /// The table that maps a connection to the inode of its socket.
    pub(super) sockets: SocketTable,
    /// The processes that may own that socket.
    pub(super) processes: ProcFs,
    /// The processes with lower ids are weir's own. They are not listed as ancestors, so no rule
    /// can match them.
    pub(super) first_workload_pid: u32,
}

impl CallerSource {
    /// Looks for callers among the processes that share this process's network and /proc.
    pub fn on_this_host() -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let tables = KernelTables {
            sockets: SocketTable::open()?,
            processes: ProcFs::new(proc),
            first_workload_pid: 1,
        };
        Ok(Self {
            tables: Some(tables),
        })
    }

    /// Looks for callers in a sandbox, given a `NETLINK_SOCK_DIAG` socket of its network namespace,
    /// and its /proc.
    pub fn in_sandbox(sock_diag: OwnedFd, proc: OwnedFd) -> Self {
        let tables = KernelTables {
            sockets: SocketTable::new(sock_diag),
            processes: ProcFs::new(proc),
            first_workload_pid: SANDBOX_INIT_PID + 1,
        };
        Self {
            tables: Some(tables),
        }
    }

    /// Adjusts the source for a long-lived sandbox, so that weir's agent process, which starts
    /// every command there, is not listed as an ancestor.
    pub fn under_agent(mut self) -> Self {
        if let Some(tables) = &mut self.tables {
            tables.first_workload_pid = SANDBOX_AGENT_PID + 1;
        }
        self
    }

    /// Looks for no callers, because they run in a VM. The guest reports the caller of each
    /// connection instead.
    pub fn in_guest() -> Self {
        Self { tables: None }
    }
}

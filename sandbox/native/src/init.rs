//! Pid 1 of the sandbox: builds it, confines itself, then starts the command and waits for it.

mod agent;
mod command;
pub(crate) mod filter;
mod guard;
pub(crate) mod home;
mod mounts;
pub(crate) mod network;
pub(crate) mod program;
pub(crate) mod trust;

use std::ffi::CStr;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, io, process};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{DumpableBehavior, Signal};
use rustix::pty::OpenptFlags;
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};
use weir_limits::sandbox::HOME_FILE_BYTES;

use self::network::{CaptureMethod, TransparentProxy};
use crate::channel::{self, FdKind, FromInit, ToInit};
use crate::error::{Error, SetupStep, StepContext};
use crate::plan::JAVA_TRUST_STORE;
use crate::resources::ResourceLimits;

/// The `argv[0]` that marks a process as a sandbox's init.
pub(crate) const NAME: &CStr = c"weir-init";
/// Where init finds its end of the channel.
pub(crate) const CHANNEL_FD: RawFd = 3;

/// If this process was re-executed as a sandbox's init, does that job and never returns.
///
/// Call it first in `main`, before any thread starts.
pub fn enter_if_init() {
    if process::id() != 1 || env::args_os().next().is_none_or(|name| name.as_bytes() != NAME.to_bytes()) {
        return;
    }
    // SAFETY: the supervisor put the channel at this number before it executed us, and nothing else owns it.
    let supervisor = SupervisorChannel(unsafe { UnixStream::from_raw_fd(CHANNEL_FD) });
    if let Err(Error::SetupStep { step, path, source }) = run(&supervisor) {
        let errno = source.raw_os_error().unwrap_or(libc::EINVAL);
        // When this fails the supervisor is gone, and there is nobody to tell.
        let _ = supervisor.send(&FromInit::Failed { step, path, errno });
    }
    // The kernel now kills whatever else is in the PID namespace, and the mounts go with it.
    process::exit(0);
}

fn run(supervisor: &SupervisorChannel) -> Result<(), Error> {
    rustix::io::fcntl_setfd(&supervisor.0, rustix::io::FdFlags::CLOEXEC).during(SetupStep::Init)?;
    // Without a session of our own, /dev/tty would be the host's terminal.
    rustix::process::setsid().during(SetupStep::Init)?;
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWCGROUP;
    // SAFETY: the descriptor table, which is what makes this call unsafe, is not unshared.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }.during(SetupStep::Namespaces)?;
    network::configure_loopback().during(SetupStep::Loopback)?;
    network::allow_low_ports().during_at(SetupStep::Sysctl, Path::new(network::LOW_PORTS_SYSCTL))?;
    let transparent_proxy = TransparentProxy::install().ok();

    let roots = trust::system_roots();
    let decoded_roots = trust::decode_bundle(&roots);

    // The supervisor sends this only after it has written our id maps.
    let (ToInit::Configure(config), streams) = supervisor.receive()? else { return Err(unexpected_message()) };
    // Host paths are opened while we still have the caller's uid, and before the new root covers any.
    let trees = mounts::open_trees(&config, supervisor)?;
    if config.has_own_host_uid {
        let (uid, gid) = (Uid::from_raw(config.uid), Gid::from_raw(config.gid));
        rustix::thread::set_thread_groups(&[]).during(SetupStep::IdMap)?;
        rustix::thread::set_thread_res_gid(gid, gid, gid).during(SetupStep::IdMap)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid).during(SetupStep::IdMap)?;
    }
    let root = mounts::NewRoot::build(&config, trees)?;

    let (ToInit::TrustCa(ca), _) = supervisor.receive()? else { return Err(unexpected_message()) };
    root.write(Path::new(JAVA_TRUST_STORE), trust::java_store(decoded_roots, &ca)).during(SetupStep::Trust)?;
    // `weir doctor` has no CA.
    if let Some(directory) = config.nss_directory.as_ref().filter(|_| !ca.is_empty()) {
        root.write(&directory.join("cert9.db"), trust::nss_database(&ca)).during(SetupStep::Trust)?;
    }
    trust::write_bundle(root.bundle(), roots, &ca).during(SetupStep::Trust)?;
    root.enter()?;
    for (kind, path) in [(FdKind::Root, "/"), (FdKind::Proc, "/proc")] {
        let directory = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        supervisor.send_fd(kind, directory.during(SetupStep::Pivot)?)?;
    }
    let terminal = config.terminals.contains(&true).then(|| open_terminal(supervisor)).transpose()?;

    // The command has our uid. Only this keeps it from our memory and our end of the channel.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).during(SetupStep::Privileges)?;
    drop_privileges().during(SetupStep::Privileges)?;
    if config.has_agent {
        // Frozen, we would not see the channel close. A change of uid clears this, so it comes after.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).during(SetupStep::Init)?;
    }
    // The agent gives its programs their memory limit itself.
    let memory = config.resources.memory.filter(|_| !config.has_agent);
    ResourceLimits { memory, ..config.resources }.apply_to_process().during(SetupStep::Resources)?;
    guard::restrict(&config, streams.first().filter(|_| !config.terminals[0]))?;
    let notifier = filter::install(&config, config.can_redirect_connect && transparent_proxy.is_none())
        .during(SetupStep::Seccomp)?;
    let capture = match (transparent_proxy, notifier) {
        (Some(proxy), _) => CaptureMethod::Nftables(proxy),
        (None, Some(notifier)) => CaptureMethod::Seccomp(notifier),
        (None, None) => CaptureMethod::ListedPorts,
    };
    config.git_settings.iter().try_for_each(|git| git.write().during_at(SetupStep::Home, &git.path))?;
    for (path, text) in &config.home_files {
        home::write_home_file(path, text, HOME_FILE_BYTES.row().ceiling).during_at(SetupStep::MountPoint, path)?;
    }
    network::bind_listeners(supervisor, capture, &config)?;
    let mut port_forward = None;
    if config.publishes_ports {
        let (ours, theirs) = UnixStream::pair().during(SetupStep::Listen)?;
        supervisor.send_fd(FdKind::PortForward, theirs)?;
        port_forward = Some(ours);
    }
    supervisor.send(&FromInit::Ready)?;

    let (ToInit::Start, _) = supervisor.receive()? else { return Err(unexpected_message()) };
    command::run(supervisor, &config, streams, terminal, port_forward)
}

/// Opens a pseudo-terminal, makes it this session's, and gives its other end to the supervisor.
fn open_terminal(supervisor: &SupervisorChannel) -> Result<OwnedFd, Error> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags).during(SetupStep::Terminal)?;
    rustix::pty::unlockpt(&master).during(SetupStep::Terminal)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags).during(SetupStep::Terminal)?;
    rustix::process::ioctl_tiocsctty(&terminal).during(SetupStep::Terminal)?;
    supervisor.send_fd(FdKind::Terminal, master)?;
    Ok(terminal)
}

fn drop_privileges() -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    for number in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << number)) {
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    let none = CapabilitySet::empty();
    Ok(rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?)
}

/// Init's end of the channel. When the supervisor dies, however it dies, reading from it fails and init exits.
struct SupervisorChannel(UnixStream);

impl SupervisorChannel {
    fn receive(&self) -> Result<(ToInit, Vec<OwnedFd>), Error> {
        // The supervisor is trusted, and a command line may be as long as the kernel allows.
        channel::receive(&self.0, u64::MAX).during(SetupStep::Channel)
    }

    fn send(&self, report: &FromInit) -> Result<(), Error> {
        channel::send(&self.0, report, &[]).during(SetupStep::Channel)
    }

    fn send_fd(&self, kind: FdKind, fd: impl AsFd) -> Result<(), Error> {
        channel::send(&self.0, &FromInit::Fd(kind), &[fd.as_fd()]).during(SetupStep::Channel)
    }
}

fn unexpected_message() -> Error {
    Error::SetupStep { step: SetupStep::Channel, path: None, source: channel::protocol_error() }
}

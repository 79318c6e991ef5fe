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
use crate::channel::{self, Handle, Order, Report};
use crate::error::{During, Error, Step};
use crate::plan::JAVA_TRUST;
use crate::resources::Resources;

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
    let supervisor = Supervisor(unsafe { UnixStream::from_raw_fd(CHANNEL_FD) });
    if let Err(Error::Step { step, path, source }) = run(&supervisor) {
        let errno = source.raw_os_error().unwrap_or(libc::EINVAL);
        // When this fails the supervisor is gone, and there is nobody to tell.
        let _ = supervisor.report(&Report::Failed { step, path, errno });
    }
    // The kernel now kills whatever else is in the PID namespace, and the mounts go with it.
    process::exit(0);
}

fn run(supervisor: &Supervisor) -> Result<(), Error> {
    rustix::io::fcntl_setfd(&supervisor.0, rustix::io::FdFlags::CLOEXEC).during(Step::Init)?;
    // Without a session of our own, /dev/tty would be the host's terminal.
    rustix::process::setsid().during(Step::Init)?;
    let namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWCGROUP;
    // SAFETY: the descriptor table, which is what makes this call unsafe, is not unshared.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }.during(Step::Namespaces)?;
    network::raise_loopback().during(Step::Loopback)?;
    network::allow_low_ports().during_at(Step::Sysctl, Path::new(network::LOW_PORTS_SYSCTL))?;
    let transparent_proxy = TransparentProxy::install().ok();

    let roots = trust::system_roots();
    let decoded_roots = trust::decoded(&roots);

    // The supervisor sends this only after it has written our id maps.
    let (Order::Setup(setup), streams) = supervisor.order()? else { return Err(out_of_turn()) };
    // Host paths are opened while we still have the caller's uid, and before the new root covers any.
    let trees = mounts::open_trees(&setup, supervisor)?;
    if setup.shifted {
        let (uid, gid) = (Uid::from_raw(setup.uid), Gid::from_raw(setup.gid));
        rustix::thread::set_thread_groups(&[]).during(Step::IdMap)?;
        rustix::thread::set_thread_res_gid(gid, gid, gid).during(Step::IdMap)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid).during(Step::IdMap)?;
    }
    let root = mounts::Root::build(&setup, trees)?;

    let (Order::Trust(ca), _) = supervisor.order()? else { return Err(out_of_turn()) };
    root.write(Path::new(JAVA_TRUST), trust::java_store(decoded_roots, &ca)).during(Step::Trust)?;
    // `weir doctor` has no CA.
    if let Some(directory) = setup.nss_directory.as_ref().filter(|_| !ca.is_empty()) {
        root.write(&directory.join("cert9.db"), trust::nss_database(&ca)).during(Step::Trust)?;
    }
    trust::write_bundle(root.bundle(), roots, &ca).during(Step::Trust)?;
    root.enter()?;
    for (handle, path) in [(Handle::Root, "/"), (Handle::Proc, "/proc")] {
        let directory = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        supervisor.hand_over(handle, directory.during(Step::Pivot)?)?;
    }
    let terminal = setup.terminals.contains(&true).then(|| open_terminal(supervisor)).transpose()?;

    // The command has our uid. Only this keeps it from our memory and our end of the channel.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).during(Step::Privileges)?;
    drop_privileges().during(Step::Privileges)?;
    if setup.agent {
        // Frozen, we would not see the channel close. A change of uid clears this, so it comes after.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).during(Step::Init)?;
    }
    // The agent gives its programs their memory limit itself.
    let memory = setup.resources.memory.filter(|_| !setup.agent);
    Resources { memory, ..setup.resources }.impose().during(Step::Resources)?;
    guard::restrict(&setup, streams.first().filter(|_| !setup.terminals[0]))?;
    let notifier = filter::install(&setup, setup.redirect && transparent_proxy.is_none()).during(Step::Seccomp)?;
    let capture = match (transparent_proxy, notifier) {
        (Some(proxy), _) => CaptureMethod::Nftables(proxy),
        (None, Some(notifier)) => CaptureMethod::Seccomp(notifier),
        (None, None) => CaptureMethod::ListedPorts,
    };
    setup.git_settings.iter().try_for_each(|git| git.write().during_at(Step::Home, &git.path))?;
    for (path, text) in &setup.home_files {
        home::put(path, text, HOME_FILE_BYTES.row().ceiling).during_at(Step::MountPoint, path)?;
    }
    network::listen(supervisor, capture, &setup)?;
    let mut inward = None;
    if setup.publishes {
        let (ours, theirs) = UnixStream::pair().during(Step::Listen)?;
        supervisor.hand_over(Handle::Inward, theirs)?;
        inward = Some(ours);
    }
    supervisor.report(&Report::Ready)?;

    let (Order::Start, _) = supervisor.order()? else { return Err(out_of_turn()) };
    command::run(supervisor, &setup, streams, terminal, inward)
}

/// Opens a pseudo-terminal, makes it this session's, and gives its other end to the supervisor.
fn open_terminal(supervisor: &Supervisor) -> Result<OwnedFd, Error> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags).during(Step::Terminal)?;
    rustix::pty::unlockpt(&master).during(Step::Terminal)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags).during(Step::Terminal)?;
    rustix::process::ioctl_tiocsctty(&terminal).during(Step::Terminal)?;
    supervisor.hand_over(Handle::Terminal, master)?;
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
struct Supervisor(UnixStream);

impl Supervisor {
    fn order(&self) -> Result<(Order, Vec<OwnedFd>), Error> {
        // The supervisor is trusted, and a command line may be as long as the kernel allows.
        channel::receive(&self.0, u64::MAX).during(Step::Channel)
    }

    fn report(&self, report: &Report) -> Result<(), Error> {
        channel::send(&self.0, report, &[]).during(Step::Channel)
    }

    fn hand_over(&self, handle: Handle, fd: impl AsFd) -> Result<(), Error> {
        channel::send(&self.0, &Report::Handle(handle), &[fd.as_fd()]).during(Step::Channel)
    }
}

fn out_of_turn() -> Error {
    Error::Step { step: Step::Channel, path: None, source: channel::out_of_turn() }
}

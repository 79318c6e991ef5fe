//! Init is pid 1 of the sandbox. It builds the sandbox, confines itself, and then starts the
//! command and waits for it.
//!
//! It is this same binary, executed again in new user and PID namespaces by weir's main process,
//! the supervisor. In a long-lived sandbox it starts the agent, which serves calls from the host,
//! instead of a command. [`run`] is the whole sequence, and the order of its steps matters.

mod agent;
mod channel;
mod command;
mod landlock;
mod mounts;
mod network;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{io, process};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{DumpableBehavior, Signal};
use rustix::pty::OpenptFlags;
use rustix::thread::{CapabilitySet, CapabilitySets};
use weir_limits::sandbox::HOME_FILE_BYTES;

use self::channel::{SupervisorChannel, unexpected_message};
use self::mounts::NewRoot;
use self::network::{CaptureMethod, TransparentProxy};
use crate::error::{Error, StepContext};
use crate::protocol::{FdKind, FromInit, InitConfig, ToInit};
use crate::resources::ResourceLimits;
use crate::setup_step::SetupStep;
use crate::well_known::JAVA_TRUST_STORE;
use crate::{home_files, loopback, seccomp, trust};

/// If this process was re-executed as a sandbox's init, does that job and never returns.
///
/// Call it first in `main`, before any thread starts.
pub fn enter_if_init() {
    let Some(channel) = weir_sys::spawn::take_init_channel() else {
        return;
    };
    let supervisor = SupervisorChannel::new(channel);
    if let Err(Error::SetupStep { step, path, source }) = run(&supervisor) {
        let errno = source.raw_os_error().unwrap_or(libc::EINVAL);
        // When this fails the supervisor is gone, and there is nobody to tell.
        let _ = supervisor.send(&FromInit::Failed { step, path, errno });
    }
    // The kernel now kills whatever else is in the PID namespace, and the mounts go with it.
    process::exit(0);
}

fn run(supervisor: &SupervisorChannel) -> Result<(), Error> {
    // These steps need nothing from the supervisor, so they overlap with its planning.
    rustix::io::fcntl_setfd(supervisor, rustix::io::FdFlags::CLOEXEC).during(SetupStep::Init)?;
    // Without a session of our own, /dev/tty would be the host's terminal.
    rustix::process::setsid().during(SetupStep::Init)?;
    weir_sys::process::unshare_namespaces().during(SetupStep::Namespaces)?;
    loopback::configure_loopback().during(SetupStep::Loopback)?;
    loopback::allow_low_ports()
        .during_at(SetupStep::Sysctl, Path::new(loopback::LOW_PORTS_SYSCTL))?;
    let transparent_proxy = TransparentProxy::install().ok();
    let roots = trust::system_roots();
    let decoded_roots = trust::decode_bundle(&roots);

    // The supervisor sends this only after it has written our id maps.
    let (ToInit::Configure(config), streams) = supervisor.receive()? else {
        return Err(unexpected_message());
    };
    // Host paths are opened while we still have the supervisor's uid, and before the new root hides
    // any.
    let trees = mounts::open_trees(&config, supervisor)?;
    if config.has_own_host_uid {
        switch_ids(&config).during(SetupStep::IdMap)?;
    }
    let root = NewRoot::build(&config, trees)?;

    // The supervisor has been generating its CA in the meantime.
    let (ToInit::TrustCa(ca), _) = supervisor.receive()? else {
        return Err(unexpected_message());
    };
    write_trust_stores(&root, &config, &roots, decoded_roots, &ca).during(SetupStep::Trust)?;
    root.enter()?;
    for (kind, path) in [(FdKind::Root, "/"), (FdKind::Proc, "/proc")] {
        let directory = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        supervisor.send_fd(kind, directory.during(SetupStep::Pivot)?)?;
    }
    let terminal = if config.terminals.contains(&true) {
        Some(open_terminal(supervisor)?)
    } else {
        None
    };

    let [stdin_is_terminal, ..] = config.terminals;
    let stdin = if stdin_is_terminal {
        None
    } else {
        streams.first()
    };
    let capture = confine(&config, stdin, transparent_proxy)?;

    // The home may be full of an earlier run's links, so it is written only now that we are
    // confined.
    write_home(&config)?;
    network::bind_listeners(supervisor, capture, &config)?;
    let mut port_forward = None;
    if config.publishes_ports {
        let (ours, theirs) = UnixStream::pair().during(SetupStep::Listen)?;
        supervisor.send_fd(FdKind::PortForward, theirs)?;
        port_forward = Some(ours);
    }
    supervisor.send(&FromInit::Ready)?;

    let (ToInit::Start, _) = supervisor.receive()? else {
        return Err(unexpected_message());
    };
    command::run(supervisor, &config, streams, terminal, port_forward)
}

/// Changes to the sandbox's uid and gid, which map to an unprivileged id on the host.
fn switch_ids(config: &InitConfig) -> io::Result<()> {
    let uid = Uid::from_raw(config.uid);
    let gid = Gid::from_raw(config.gid);
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(())
}

/// Writes the system's roots, given both in PEM and in DER, and the certificates in `ca_pem` to
/// each trust store.
fn write_trust_stores(
    root: &NewRoot,
    config: &InitConfig,
    roots_pem: &[u8],
    roots_der: Vec<Vec<u8>>,
    ca_pem: &str,
) -> io::Result<()> {
    root.write(
        Path::new(JAVA_TRUST_STORE),
        &trust::java_store(roots_der, ca_pem)?,
    )?;
    // `weir doctor` has no CA.
    if let Some(directory) = &config.nss_directory
        && !ca_pem.is_empty()
    {
        root.write(&directory.join("cert9.db"), &trust::nss_database(ca_pem)?)?;
    }
    trust::write_bundle(root.bundle(), roots_pem, ca_pem)
}

/// Opens a pseudo-terminal, makes it this session's controlling terminal, and sends its master side
/// to the supervisor.
fn open_terminal(supervisor: &SupervisorChannel) -> Result<OwnedFd, Error> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags).during(SetupStep::Terminal)?;
    rustix::pty::unlockpt(&master).during(SetupStep::Terminal)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags).during(SetupStep::Terminal)?;
    rustix::process::ioctl_tiocsctty(&terminal).during(SetupStep::Terminal)?;
    supervisor.send_fd(FdKind::Terminal, master)?;
    Ok(terminal)
}

/// Drops every privilege, and applies the resource limits, Landlock and seccomp. Returns how
/// connections will be redirected to the supervisor.
fn confine(
    config: &InitConfig,
    stdin: Option<&OwnedFd>,
    transparent_proxy: Option<TransparentProxy>,
) -> Result<CaptureMethod, Error> {
    // The command has our uid. Only being undumpable keeps it away from our memory and our end of
    // the channel.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .during(SetupStep::Privileges)?;
    drop_privileges().during(SetupStep::Privileges)?;
    if config.has_agent {
        // While frozen, we would not see the channel close. A change of uid clears this signal, so
        // it is set afterwards.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .during(SetupStep::Init)?;
    }

    // The agent applies the memory limit to its programs itself.
    let memory = if config.has_agent {
        None
    } else {
        config.resources.memory
    };
    ResourceLimits {
        memory,
        ..config.resources
    }
    .apply_to_process()
    .during(SetupStep::Resources)?;
    landlock::restrict(config, stdin)?;

    let notify_connect = config.can_redirect_connect && transparent_proxy.is_none();
    let notifier =
        seccomp::install(config.writes_as_root, notify_connect).during(SetupStep::Seccomp)?;
    Ok(match (transparent_proxy, notifier) {
        (Some(proxy), _) => CaptureMethod::Nftables(proxy),
        (None, Some(notifier)) => CaptureMethod::Seccomp(notifier),
        (None, None) => CaptureMethod::ListedPorts,
    })
}

fn drop_privileges() -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    for number in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
            1 << number,
        )) {
            // The kernel has no capability with this number, or any higher one.
            Err(rustix::io::Errno::INVAL) => break,
            other => other?,
        }
    }
    let none = CapabilitySet::empty();
    Ok(rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?)
}

fn write_home(config: &InitConfig) -> Result<(), Error> {
    if let Some(git_config) = &config.git_settings {
        git_config
            .write()
            .during_at(SetupStep::Home, &git_config.path)?;
    }
    for (path, text) in &config.home_files {
        home_files::write_home_file(path, text, HOME_FILE_BYTES.row().ceiling)
            .during_at(SetupStep::MountPoint, path)?;
    }
    Ok(())
}

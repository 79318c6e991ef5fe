//! The guest's first process: builds the root, starts the agent as the user, and serves the channel.

mod calls;
mod capture;
mod egress;
mod fixtures;
mod root;
mod trees;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::pin::Pin;
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions};
use weir_limits::vm::{ANSWER, TREE_ENTRIES};
use weir_limits::{Layer, Limits, Settings, backend, process as identity};

use self::calls::Calls;
use self::egress::Egress;
pub(super) use self::root::MODULE_NAMES;
use super::channel::{Channel, CloseReason, Side};
use super::message::{self, Boot, GuestCaller};
use weir_agent::Agent;
use weir_native::plan::environment::TRUST_VARIABLES as TRUST;
use weir_native::well_known::PROXY;
use weir_native::well_known::TRUST_BUNDLE;

/// The first argument of a guest's init.
pub(super) const MARK: &str = "weir-guest-init";
const AGENT_MARK: &str = "weir-guest-agent";
/// What the initramfs brought, which stays at this path in the image.
pub(super) const OWN_FILES: &str = "/.weir";
pub(super) const BOOT_FILE: &str = "/.weir/boot.json";
const AGENT_SOCKET: &str = "/.weir/agent";
/// Between looks for a device that the kernel is still setting up.
const DEVICE_POLL: Duration = Duration::from_millis(5);
/// So that an agent that cannot start does not take all of the processor.
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// Set once the host has asked for the command's changes, after which nothing of the user's may run.
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// Finds the program at the first of a connection's two ends.
pub type CallerLookup =
    Arc<dyn Fn(SocketAddr, SocketAddr) -> Pin<Box<dyn Future<Output = GuestCaller> + Send>> + Send + Sync>;

/// If this process is a guest's init or its agent, does that job and never returns.
///
/// Call it first in `main`. `identify` is given a `NETLINK_SOCK_DIAG` socket and `/proc`.
pub fn enter_if_guest(identify: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup) {
    let outcome = match env::args_os().nth(1) {
        Some(mark) if mark == MARK && process::id() == 1 && Path::new(BOOT_FILE).exists() => init(identify),
        Some(mark) if mark == AGENT_MARK && Path::new(BOOT_FILE).exists() => agent(),
        _ => return,
    };
    let Err(error) = outcome;
    fail(&error)
}

/// The console is the host's to show. A restart ends QEMU, where an exit would bury the cause under a panic.
fn fail(error: &io::Error) -> ! {
    eprintln!("weir: in the guest: {error}");
    if process::id() == 1 {
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    }
    process::exit(1)
}

type Failed = io::Result<std::convert::Infallible>;

fn init(identify: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup) -> Failed {
    let (boot, limits) = (read_boot()?, lenient_limits());
    let roots = root::enter(&boot)?;
    // Only root can raise these past what the kernel works out from its memory. The second does not bind root.
    for (resource, most) in [(Resource::Nofile, Some(1 << 20)), (Resource::Nproc, Some(boot.processes))] {
        rustix::process::setrlimit(resource, Rlimit { current: most, maximum: most })?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let egress = runtime.block_on(async { Egress::listen(identify, &boot.account.host_ports, &limits) })?;
    let calls = Arc::new(Calls::new(&boot.account, roots, &limits));
    let listener = UnixListener::bind(AGENT_SOCKET)?;
    thread::Builder::new().spawn(move || {
        let Err(error) = keep_agent(&boot, &listener);
        fail(&error)
    })?;

    let port = open_port();
    loop {
        let mut version = [0];
        Port(port.try_clone()?).read_exact(&mut version)?;
        if version != [message::VERSION] {
            return Err(io::Error::other("the host speaks another version of the channel"));
        }
        let (channel, writer) = Channel::start(Side::Guest, (Port(port.try_clone()?), port.try_clone()?), &limits)?;
        runtime.block_on(async {
            tokio::select! {
                () = calls.serve(&channel) => {}
                () = egress.serve(&channel) => {}
            }
        });
        match runtime.block_on(channel.closed()) {
            CloseReason::Goodbye => drop(writer.join()),
            end => return Err(io::Error::other(format!("the channel ended: {end:?}"))),
        }
    }
}

/// The host enforces its own figures. The guest's only have to be no stricter.
fn lenient_limits() -> Limits {
    let mut settings = Settings::default();
    for limit in [ANSWER, TREE_ENTRIES, backend::DISK, identity::IDENTIFY] {
        let _ = settings.set_value(Layer::Operator, limit, limit.row().ceiling);
    }
    Limits::new(&settings)
}

fn read_boot() -> io::Result<Boot> {
    Ok(serde_json::from_slice(&fs::read(BOOT_FILE)?)?)
}

/// Reaps the guest's orphans, and starts the agent again whenever it has ended.
fn keep_agent(boot: &Boot, listener: &UnixListener) -> Failed {
    let (program, arguments) = boot.program.split_first().ok_or_else(message::malformed)?;
    loop {
        let mut command = Command::new(program);
        command.args(arguments).arg(AGENT_MARK).env_clear().stdin(OwnedFd::from(listener.try_clone()?));
        // It fails while the user is at the limit on processes.
        if !HAS_ENDED.load(Ordering::SeqCst)
            && let Ok(agent) = command.uid(boot.account.uid).gid(boot.account.gid).process_group(0).spawn()
        {
            let reap = || rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()));
            while reap()?.is_none_or(|(pid, _)| pid != Pid::from_child(&agent)) {}
        }
        thread::sleep(RESTART_PAUSE);
    }
}

fn agent() -> Failed {
    let account = read_boot()?.account;
    // Init's own limit would surprise a program that uses `select`.
    let usual = Rlimit { current: Some(1024), ..rustix::process::getrlimit(Resource::Nofile) };
    rustix::process::setrlimit(Resource::Nofile, usual)?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    weir_agent::runtime()?.block_on(async {
        let (listener, agent) = (tokio::net::UnixListener::from_std(listener)?, Agent::new(account.env, account.home));
        weir_agent::reserve_thread();
        loop {
            tokio::spawn(agent.clone().serve(listener.accept().await?.0));
        }
    })
}

/// The host's deadline bounds this wait.
fn open_port() -> File {
    loop {
        let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
        let mut ports = devices.filter(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"));
        if let Some(port) = ports.find_map(|port| File::options().read(true).write(true).open(port.path()).ok()) {
            return port;
        }
        thread::sleep(DEVICE_POLL);
    }
}

/// A port reads as ended until the driver has heard that the host is there. The host never really leaves first.
struct Port(File);

impl Read for Port {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(into)? {
                0 => thread::sleep(DEVICE_POLL),
                count => return Ok(count),
            }
        }
    }
}

/// What every process of a guest is told.
pub(super) fn variables(user: &str, home: &Path) -> BTreeMap<OsString, OsString> {
    let mut path = OsString::from("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:");
    path.push(home.join(".local/bin"));
    let own = [
        ("PATH", path),
        ("HOME", home.into()),
        ("USER", user.into()),
        ("LOGNAME", user.into()),
        ("LANG", "C.UTF-8".into()),
        ("WEIR_PROXY", format!("http://{PROXY}").into()),
    ];
    own.into_iter()
        .chain(TRUST.map(|name| (name, TRUST_BUNDLE.into())))
        .map(|(name, value)| (name.into(), value))
        .collect()
}

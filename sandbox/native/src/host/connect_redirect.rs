//! Sending connections for any port to one listener, on a kernel that lacks the nftables rules for it.
//!
//! Every address is local inside the sandbox, but a listener takes one port. So seccomp announces each `connect`,
//! and this thread connects the caller's socket to the same address on the capture port, and notes the port that
//! was asked for. The network namespace is the boundary, not this: a program that changes its arguments after we
//! have read them only misdirects itself.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::{fs, io, mem, thread};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use tokio::sync::Mutex;
use weir_limits::Limits;
use weir_limits::sandbox::PENDING_CONNECTIONS;

use crate::inside::{CAPTURE_PORT, SANDBOX_ADDRESS};
use crate::sys;

/// A connection by its source, and the address that it goes to.
type ConnectionKey = (SocketAddr, IpAddr);

/// The ports asked for by connections that have not been accepted yet. When full, it forgets the oldest.
pub(super) struct RedirectTable {
    ports: HashMap<ConnectionKey, (u64, u16)>,
    by_age: BTreeMap<u64, ConnectionKey>,
    next_age: u64,
    limits: Limits,
}

impl RedirectTable {
    fn new(limits: &Limits) -> RedirectTable {
        RedirectTable { ports: HashMap::new(), by_age: BTreeMap::new(), next_age: 0, limits: limits.clone() }
    }

    fn insert(&mut self, source: SocketAddr, destination: SocketAddr) {
        self.take(source, destination.ip());
        if self.ports.len() >= self.limits.size(PENDING_CONNECTIONS)
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.ports.remove(&oldest);
            self.limits.hit(PENDING_CONNECTIONS);
        }
        self.next_age += 1;
        let key = connection_key(source, destination.ip());
        self.ports.insert(key, (self.next_age, destination.port()));
        self.by_age.insert(self.next_age, key);
        self.limits.level(PENDING_CONNECTIONS, self.ports.len());
    }

    pub(super) fn take(&mut self, source: SocketAddr, address: IpAddr) -> Option<u16> {
        let (age, port) = self.ports.remove(&connection_key(source, address))?;
        self.by_age.remove(&age);
        self.limits.level(PENDING_CONNECTIONS, self.ports.len());
        Some(port)
    }
}

/// An IPv6 socket that dials a mapped address arrives as IPv4.
fn connection_key(source: SocketAddr, address: IpAddr) -> ConnectionKey {
    ((source.ip().to_canonical(), source.port()).into(), address.to_canonical())
}

/// Whether `address` means the sandbox itself.
pub(super) fn is_sandbox_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified() || address == SANDBOX_ADDRESS
}

/// Answers on a thread of its own, so that connections within the sandbox never wait for the proxy.
pub(super) fn spawn_redirector(notifier: OwnedFd, limits: &Limits) -> io::Result<Arc<Mutex<RedirectTable>>> {
    let redirects = Arc::new(Mutex::new(RedirectTable::new(limits)));
    let shared = Arc::clone(&redirects);
    thread::Builder::new().name("weir-connect".into()).spawn(move || {
        while let Some(call) = next_call(&notifier) {
            let (error, flags) = match redirect(&notifier, &call, &shared) {
                None => (0, CONTINUE),
                Some(result) => (result.err().map_or(0, |errno| -errno.raw_os_error()), 0),
            };
            let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            // SAFETY: this request reads one `seccomp_notif_resp`. It fails only if the caller has died.
            unsafe { libc::ioctl(notifier.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) };
        }
    })?;
    Ok(redirects)
}

/// `SECCOMP_USER_NOTIF_FLAG_CONTINUE`: the kernel runs the call as it was made.
const CONTINUE: u32 = 1;

/// Waits for a `connect`. `None` once the sandbox has no process left.
fn next_call(notifier: &OwnedFd) -> Option<libc::seccomp_notif> {
    loop {
        let mut ready = [PollFd::new(notifier, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None)).ok()?;
        if ready[0].revents().contains(PollFlags::HUP) {
            return None;
        }
        // SAFETY: the structure is plain data, and the request wants it zeroed and fills it in.
        unsafe {
            let mut call: libc::seccomp_notif = mem::zeroed();
            if libc::ioctl(notifier.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 {
                return Some(call);
            }
        }
    }
}

/// What the caller's `connect` returns, or `None` to let the kernel run it.
fn redirect(
    notifier: &OwnedFd,
    call: &libc::seccomp_notif,
    redirects: &Mutex<RedirectTable>,
) -> Option<Result<(), Errno>> {
    let [fd, address, length, ..] = call.data.args;
    let thread = Pid::from_raw(call.pid.try_into().ok()?)?;
    let destination =
        read_address(thread, address, length & u64::from(u32::MAX)).filter(|to| !is_sandbox_address(to.ip()))?;
    let socket = match borrow(thread, RawFd::try_from(fd & u64::from(u32::MAX)).ok()?) {
        Ok(socket) => socket,
        Err(errno) => return Some(Err(errno)),
    };
    // If the caller has died, its pid may be a host process's by now, and this socket the host's.
    // SAFETY: this request reads one `u64`.
    sys::checked(unsafe { libc::ioctl(notifier.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const call.id) })
        .ok()?;
    // A Unix socket here would be connected with our rights, so the socket's own family is checked too.
    SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok()?;
    if sockopt::socket_type(&socket) != Ok(SocketType::STREAM) {
        return None;
    }

    let flags = rustix::fs::fcntl_getfl(&socket).ok()?;
    let blocking = !flags.contains(OFlags::NONBLOCK);
    let mut redirects = redirects.blocking_lock();
    if blocking {
        rustix::fs::fcntl_setfl(&socket, flags | OFlags::NONBLOCK).ok()?;
    }
    let result = rustix::net::connect(&socket, &SocketAddr::new(destination.ip(), CAPTURE_PORT));
    if blocking {
        rustix::fs::fcntl_setfl(&socket, flags).ok()?;
    }
    if matches!(result, Ok(()) | Err(Errno::INPROGRESS)) {
        redirects.insert(rustix::net::getsockname(&socket).ok()?.try_into().ok()?, destination);
    }
    match result {
        // On a socket that is already connecting, the kernel ignores the address and waits for the outcome.
        Err(Errno::INPROGRESS | Errno::ALREADY) if blocking => None,
        result => Some(result),
    }
}

fn read_address(thread: Pid, address: u64, length: u64) -> Option<SocketAddr> {
    let mut bytes = [0u8; size_of::<libc::sockaddr_in6>()];
    let length = usize::try_from(length).ok()?.min(bytes.len());
    let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
    let theirs = libc::iovec { iov_base: std::ptr::without_provenance_mut(address.try_into().ok()?), iov_len: length };
    // SAFETY: at most `length` bytes are written to `bytes`; the other address is only the kernel's to follow.
    let read = unsafe { libc::process_vm_readv(thread.as_raw_nonzero().get(), &ours, 1, &theirs, 1, 0) };
    let (&[a, b, c, d], rest) = bytes.get(..usize::try_from(read).ok()?)?.split_first_chunk()?;
    let ip: IpAddr = match (i32::from(u16::from_ne_bytes([a, b])), rest.len()) {
        (libc::AF_INET, 12..) => Ipv4Addr::from(*rest.first_chunk::<4>()?).into(),
        (libc::AF_INET6, _) => Ipv6Addr::from(*rest.get(4..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some((ip, u16::from_be_bytes([c, d])).into())
}

/// A copy of one of `thread`'s descriptors.
fn borrow(thread: Pid, fd: RawFd) -> Result<OwnedFd, Errno> {
    let of_thread = rustix::process::pidfd_open(thread, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD));
    // Before Linux 6.9 only a process has a pidfd.
    let pidfd = of_thread.or_else(|errno| {
        let status = fs::read(format!("/proc/{}/status", thread.as_raw_nonzero())).map_err(|_| errno)?;
        let status = String::from_utf8_lossy(&status);
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        rustix::process::pidfd_open(process.and_then(Pid::from_raw).ok_or(errno)?, PidfdFlags::empty())
    })?;
    rustix::process::pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_table_evicts_the_oldest_entry() {
        let source = |port| SocketAddr::from((SANDBOX_ADDRESS, port));
        let address = IpAddr::from([198, 18, 0, 1]);
        let limits = Limits::new(&weir_limits::Settings::default());
        let full = u16::try_from(limits.get(PENDING_CONNECTIONS)).unwrap();
        let mut redirects = RedirectTable::new(&limits);
        for port in (1..=full).chain([2]) {
            redirects.insert(source(port), (address, 440 + port).into());
        }
        assert_eq!(redirects.ports.len(), usize::from(full));
        redirects.insert(source(0), (address, 443).into());
        assert_eq!([1, 2, 0].map(|port| redirects.take(source(port), address)), [None, Some(442), Some(443)]);
        assert_eq!(redirects.by_age.len(), redirects.ports.len());
    }
}

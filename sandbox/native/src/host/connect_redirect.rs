//! This module uses seccomp to redirect a sandbox's outgoing connections to weir's one listener, on
//! the capture port. It is for a kernel that lacks the nftables modules to do so.
//!
//! Every address is local inside the sandbox, but a listener has only one port. So seccomp reports
//! each `connect`. A thread here connects the caller's socket to the same address on the capture
//! port, and records the original port.
//!
//! This is not a security boundary: the network namespace is. A program that changes its arguments
//! after we have read them only misdirects its own connection.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::{fs, io, thread};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};
use tokio::sync::Mutex;
use weir_limits::Limits;
use weir_limits::sandbox::PENDING_CONNECTIONS;
use weir_sys::seccomp::{Listener, Notification, Response};

use crate::well_known::{CAPTURE_PORT, is_sandbox_address};

/// Identifies a connection by its source address and its destination IP address.
type ConnectionKey = (SocketAddr, IpAddr);

/// The original ports of the connections that have not been accepted yet. When it is full, the
/// oldest entry is evicted.
pub(super) struct RedirectTable {
    /// Each connection's age and original port.
    ports: HashMap<ConnectionKey, (u64, u16)>,
    by_age: BTreeMap<u64, ConnectionKey>,
    next_age: u64,
    limits: Limits,
}

impl RedirectTable {
    fn new(limits: &Limits) -> RedirectTable {
        RedirectTable {
            ports: HashMap::new(),
            by_age: BTreeMap::new(),
            next_age: 0,
            limits: limits.clone(),
        }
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

    /// Removes and returns the original port of the connection from `source` to `address`.
    pub(super) fn take(&mut self, source: SocketAddr, address: IpAddr) -> Option<u16> {
        let (age, port) = self.ports.remove(&connection_key(source, address))?;
        self.by_age.remove(&age);
        self.limits.level(PENDING_CONNECTIONS, self.ports.len());
        Some(port)
    }
}

/// Builds a key from canonical addresses, because a connection from an IPv6 socket to a mapped
/// address arrives as IPv4.
fn connection_key(source: SocketAddr, address: IpAddr) -> ConnectionKey {
    (
        (source.ip().to_canonical(), source.port()).into(),
        address.to_canonical(),
    )
}

/// Starts the thread that answers the `notifier`, and returns the table that it fills.
///
/// It has a thread of its own so that connections within the sandbox never wait for the proxy.
pub(super) fn spawn_redirector(
    notifier: OwnedFd,
    limits: &Limits,
) -> io::Result<Arc<Mutex<RedirectTable>>> {
    let redirects = Arc::new(Mutex::new(RedirectTable::new(limits)));
    let shared = Arc::clone(&redirects);
    let listener = Listener::new(notifier);
    thread::Builder::new()
        .name("weir-connect".into())
        .spawn(move || {
            while let Some(call) = listener.receive() {
                let response = redirect(&listener, &call, &shared)
                    .map_or(Response::Continue, Response::Return);
                listener.respond(&call, response);
            }
        })?;
    Ok(redirects)
}

/// Handles one `connect`. Returns the result for the caller, or `None` to let the kernel run the
/// call.
fn redirect(
    listener: &Listener,
    call: &Notification,
    redirects: &Mutex<RedirectTable>,
) -> Option<Result<(), Errno>> {
    // The descriptor and the length are 32-bit arguments, whose upper halves may hold anything.
    const LOW_HALF: u64 = u32::MAX as u64;
    let [fd, address, length, ..] = call.data.args;
    let thread = Pid::from_raw(call.pid.try_into().ok()?)?;
    let destination = read_address(thread, address, length & LOW_HALF)?;
    if is_sandbox_address(destination.ip()) {
        return None;
    }

    let socket = match duplicate_fd(thread, RawFd::try_from(fd & LOW_HALF).ok()?) {
        Ok(socket) => socket,
        Err(errno) => return Some(Err(errno)),
    };
    // If the caller has died, its pid may belong to a host process by now, and this may be that
    // process's socket.
    if !listener.is_pending(call) {
        return None;
    }
    // We would connect a Unix socket with our own rights, so the socket's own family must be IP
    // too.
    let is_ip_socket =
        rustix::net::getsockname(&socket).is_ok_and(|local| SocketAddr::try_from(local).is_ok());
    if !is_ip_socket || sockopt::socket_type(&socket) != Ok(SocketType::STREAM) {
        return None;
    }

    // This thread serves the whole sandbox, so it must not block on one connection.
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
        redirects.insert(
            rustix::net::getsockname(&socket).ok()?.try_into().ok()?,
            destination,
        );
    }
    match result {
        // On a socket that is already connecting, the kernel ignores the address and waits for the
        // outcome.
        Err(Errno::INPROGRESS | Errno::ALREADY) if blocking => None,
        result => Some(result),
    }
}

/// Reads a `sockaddr_in` or `sockaddr_in6` from the caller's memory.
fn read_address(thread: Pid, address: u64, length: u64) -> Option<SocketAddr> {
    const HEADER_BYTES: usize = 4;
    const FLOW_INFO_BYTES: usize = 4;

    let mut bytes = [0u8; size_of::<libc::sockaddr_in6>()];
    let length = usize::try_from(length).ok()?.min(bytes.len());
    let count =
        weir_sys::process::read_memory(thread, address.try_into().ok()?, &mut bytes[..length])
            .ok()?;

    // Both structures begin with the 16-bit family and the 16-bit port.
    let (&[a, b, c, d], rest) = bytes[..count].split_first_chunk::<HEADER_BYTES>()?;
    let ip: IpAddr = match i32::from(u16::from_ne_bytes([a, b])) {
        libc::AF_INET if count >= size_of::<libc::sockaddr_in>() => {
            Ipv4Addr::from(*rest.first_chunk::<4>()?).into()
        }
        libc::AF_INET6 => Ipv6Addr::from(*rest.get(FLOW_INFO_BYTES..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some((ip, u16::from_be_bytes([c, d])).into())
}

/// Returns a duplicate of one of `thread`'s descriptors.
fn duplicate_fd(thread: Pid, fd: RawFd) -> Result<OwnedFd, Errno> {
    let of_thread =
        rustix::process::pidfd_open(thread, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD));
    // Before Linux 6.9 only a process has a pidfd.
    let pidfd = of_thread.or_else(|errno| {
        let status =
            fs::read(format!("/proc/{}/status", thread.as_raw_nonzero())).map_err(|_| errno)?;
        let status = String::from_utf8_lossy(&status);
        let process = status
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        rustix::process::pidfd_open(
            process.and_then(Pid::from_raw).ok_or(errno)?,
            PidfdFlags::empty(),
        )
    })?;
    rustix::process::pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::well_known::SANDBOX_ADDRESS;

    #[test]
    fn full_table_evicts_the_oldest_entry() {
        let source = |port| SocketAddr::from((SANDBOX_ADDRESS, port));
        let address = IpAddr::from([198, 18, 0, 1]);
        let limits = Limits::new(&weir_limits::Settings::default());
        let full = u16::try_from(limits.get(PENDING_CONNECTIONS)).unwrap();
        let mut redirects = RedirectTable::new(&limits);
        // Each source port connects to a destination port of its own. Source port 2 connects twice,
        // which replaces its entry.
        let destination_port = |source_port: u16| source_port + 440;
        for port in (1..=full).chain([2]) {
            redirects.insert(source(port), (address, destination_port(port)).into());
        }
        assert_eq!(redirects.ports.len(), usize::from(full));

        // One more connection evicts that of source port 1.
        redirects.insert(source(0), (address, 443).into());
        let remaining = [1, 2, 0].map(|port| redirects.take(source(port), address));
        assert_eq!(remaining, [None, Some(destination_port(2)), Some(443)]);
        assert_eq!(redirects.by_age.len(), redirects.ports.len());
    }
}

//! The guest's listeners for outbound traffic. The guest has no network device, so each TCP
//! connection and each DNS query goes to the host on its own stream of the channel (the multiplexed
//! serial port).
//!
//! A connection to an outside address is *captured*: the kernel steers it to one local listener,
//! whatever its destination.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use weir_limits::Limits;
use weir_limits::egress::GUEST_QUERIES;
use weir_limits::vm::{FRAME_BYTES, STREAMS};
use weir_native::loopback;
use weir_native::well_known::{CAPTURE_PORT, DNS, PROXY, SANDBOX_ADDRESS};
use weir_net::FairUdpReceiver;

use super::capture;
use super::relay::relay_tcp;
use crate::boot::WEIR_DIRECTORY;
use crate::channel::Channel;
use crate::connection::{GuestCaller, GuestConnection, GuestListener};

/// The delay after a failed `accept`, which would otherwise fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A function that finds the process behind a connection in the guest, given the client's address
/// and the server's.
pub type CallerLookup = Arc<
    dyn Fn(SocketAddr, SocketAddr) -> Pin<Box<dyn Future<Output = GuestCaller> + Send>>
        + Send
        + Sync,
>;

/// The sockets through which traffic leaves the guest.
pub(super) struct Egress {
    /// The listener that captures every outside address, followed by those of the loopback ports
    /// that lead to the host.
    capture_listeners: Vec<TcpListener>,
    proxy: TcpListener,
    dns_tcp: TcpListener,
    dns_udp: Arc<UdpSocket>,
    /// The eBPF link that steers connections to the capture listener for as long as it is open.
    _capture_link: OwnedFd,
    lookup_caller: CallerLookup,
    /// Has a permit for each stream that the guest may open. Connections beyond that wait in the
    /// kernel's backlog.
    stream_permits: Arc<Semaphore>,
    limits: Limits,
}

impl Egress {
    /// Configures the loopback interface, and binds every listener. It must be called within a
    /// runtime.
    pub(super) fn bind(
        make_lookup: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup,
        host_ports: &[u16],
        limits: &Limits,
    ) -> io::Result<Egress> {
        loopback::configure_loopback()?;
        loopback::allow_low_ports()?;

        let capture_listener = listen((Ipv6Addr::UNSPECIFIED, CAPTURE_PORT).into())?;
        let capture_link = capture::steer_connections_to(capture_listener.as_fd())?;
        let mut capture_listeners = vec![capture_listener];
        for &port in host_ports {
            capture_listeners.push(listen((Ipv4Addr::LOCALHOST, port).into())?);
            capture_listeners.push(listen((Ipv6Addr::LOCALHOST, port).into())?);
        }

        let dns_udp = std::net::UdpSocket::bind(DNS)?;
        dns_udp.set_nonblocking(true)?;
        let sock_diag = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        let proc_dir =
            rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Egress {
            capture_listeners,
            proxy: listen(PROXY.into())?,
            dns_tcp: listen(DNS.into())?,
            dns_udp: Arc::new(UdpSocket::from_std(dns_udp)?),
            _capture_link: capture_link,
            lookup_caller: make_lookup(sock_diag, proc_dir, limits),
            stream_permits: Arc::new(Semaphore::new(limits.size(STREAMS))),
            limits: limits.clone(),
        })
    }

    /// Forwards connections and DNS queries over `channel`, until the future is dropped.
    pub(super) async fn serve(&self, channel: &Channel) {
        // A flood of queries waits in `queries`, where sockets take turns. Its own permits leave
        // most streams to connections.
        let mut queries = FairUdpReceiver::new(&self.dns_udp, &self.limits);
        let query_permits = Arc::new(Semaphore::new(self.limits.size(GUEST_QUERIES)));

        while let Ok(stream_permit) = Arc::clone(&self.stream_permits).acquire_owned().await {
            let next_query = async {
                let permit = Arc::clone(&query_permits).acquire_owned().await;
                (permit, queries.recv().await)
            };
            let (accepted, listener) = tokio::select! {
                accepted = self.accept_captured() => (accepted, GuestListener::Captured),
                accepted = self.proxy.accept() => (accepted, GuestListener::Proxy),
                accepted = self.dns_tcp.accept() => (accepted, GuestListener::Dns),
                (query_permit, Ok((query, client))) = next_query => {
                    let socket = Arc::clone(&self.dns_udp);
                    let forward = forward_query(channel.clone(), socket, client, query);
                    tokio::spawn(async move {
                        let _permits = (stream_permit, query_permit);
                        forward.await
                    });
                    continue;
                }
            };

            let Ok((socket, _)) = accepted else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let lookup_caller = Arc::clone(&self.lookup_caller);
            let forward = forward_connection(
                channel.clone(),
                lookup_caller,
                listener,
                socket,
                self.limits.clone(),
            );
            tokio::spawn(async move {
                let _permit = stream_permit;
                forward.await
            });
        }
    }

    /// Accepts a connection on whichever of the capture listeners has one.
    async fn accept_captured(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|context| {
            let mut polls = self
                .capture_listeners
                .iter()
                .map(|listener| listener.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }
}

/// Binds a TCP listener with the largest backlog that the kernel allows.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// Sends one UDP query to the host in the framing of DNS over TCP, and returns the answer to
/// `client` as a datagram.
async fn forward_query(
    channel: Channel,
    socket: Arc<UdpSocket>,
    client: SocketAddr,
    query: Vec<u8>,
) -> io::Result<()> {
    let header = GuestConnection {
        listener: GuestListener::Dns,
        client,
        server: DNS.into(),
        caller: GuestCaller::default(),
    };
    let mut stream = channel.open(&serde_json::to_vec(&header)?).await?;
    let length = u16::try_from(query.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&length.to_be_bytes()[..], &query].concat())
        .await?;

    let mut answer = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut answer).await?;
    let datagram = weir_l7::dns::truncate_for_udp(answer).ok_or(io::ErrorKind::InvalidData)?;
    socket.send_to(&datagram, client).await?;
    Ok(())
}

/// Identifies the caller of one accepted connection, and relays the connection to the host.
async fn forward_connection(
    channel: Channel,
    lookup_caller: CallerLookup,
    listener: GuestListener,
    socket: TcpStream,
    limits: Limits,
) -> io::Result<()> {
    let client = unmap_ipv4(socket.peer_addr()?);
    let server = unmap_ipv4(socket.local_addr()?);
    // A program that connects to the capture listener itself has no original destination.
    if server.port() == CAPTURE_PORT
        && (server.ip().is_loopback() || server.ip() == SANDBOX_ADDRESS)
    {
        return Ok(());
    }
    socket.set_nodelay(true)?;

    let mut caller = match listener {
        GuestListener::Dns => GuestCaller::default(),
        GuestListener::Captured | GuestListener::Proxy => lookup_caller(client, server).await,
    };
    // The agent, which starts the user's commands, is weir itself. So it and its ancestors must not
    // give their descendants any rights under the policy.
    if let Some(agent) = caller
        .programs
        .iter()
        .position(|program| program.path.starts_with(WEIR_DIRECTORY))
    {
        caller.programs.truncate(agent);
    }

    let header = encode_header(
        GuestConnection {
            listener,
            client,
            server,
            caller,
        },
        limits.size(FRAME_BYTES),
    );
    match channel.open(&header).await {
        Ok(stream) => relay_tcp(stream, socket, &limits).await,
        // Closing with a zero linger resets the connection.
        Err(_) => socket.set_zero_linger(),
    }
}

/// Encodes a stream's header, dropping the most distant ancestors until it fits and every path in
/// it is UTF-8.
///
/// Dropping an ancestor can only take rights away from the caller.
fn encode_header(mut connection: GuestConnection, max_bytes: usize) -> Vec<u8> {
    loop {
        if let Ok(header) = serde_json::to_vec(&connection)
            && header.len() <= max_bytes
        {
            return header;
        }
        connection.caller.programs.pop();
    }
}

/// Converts an IPv4-mapped IPv6 address, as a dual-stack listener reports it, back to IPv4.
fn unmap_ipv4(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

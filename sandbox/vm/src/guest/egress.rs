//! The guest's listeners. Each connection and each DNS query goes to the host on a stream of its own.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use weir_limits::Limits;
use weir_limits::egress::GUEST_QUERIES;
use weir_limits::vm::{FRAME_BYTES, STREAMS};
use weir_net::FairUdpReceiver;

use super::{CallerLookup, OWN_FILES, capture};
use crate::ChannelStream;
use crate::channel::Channel;
use crate::message::{GuestCaller, GuestConnection, GuestListener};
use weir_native::loopback;
use weir_native::well_known::{CAPTURE_PORT, DNS, PROXY, SANDBOX_ADDRESS};

/// After a failed accept, which would otherwise fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(super) struct Egress {
    /// The one for every address outside, and then those for the ports that lead to the host.
    captured: Vec<TcpListener>,
    proxy: TcpListener,
    dns_tcp: TcpListener,
    dns_udp: Arc<UdpSocket>,
    _capture: OwnedFd,
    identify: CallerLookup,
    /// What has no stream yet waits in the kernel.
    places: Arc<Semaphore>,
    limits: Limits,
}

impl Egress {
    pub(super) fn listen(
        identify: impl FnOnce(OwnedFd, OwnedFd, &Limits) -> CallerLookup,
        host_ports: &[u16],
        limits: &Limits,
    ) -> io::Result<Egress> {
        loopback::configure_loopback()?;
        loopback::allow_low_ports()?;
        let listen = |address: SocketAddr| {
            let listener = std::net::TcpListener::bind(address)?;
            rustix::net::listen(listener.as_fd(), i32::MAX)?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let (captured, dns_udp) =
            (listen((Ipv6Addr::UNSPECIFIED, CAPTURE_PORT).into())?, std::net::UdpSocket::bind(DNS)?);
        dns_udp.set_nonblocking(true)?;
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        let sockets = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
        let processes = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let loopback = |&port| [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()].map(listen);
        let of_host = host_ports.iter().flat_map(loopback);
        Ok(Egress {
            _capture: capture::send_to(&captured)?,
            captured: [Ok(captured)]
                .into_iter()
                .chain(of_host)
                .map(|it| TcpListener::from_std(it?))
                .collect::<io::Result<_>>()?,
            proxy: TcpListener::from_std(listen(PROXY.into())?)?,
            dns_tcp: TcpListener::from_std(listen(DNS.into())?)?,
            dns_udp: Arc::new(UdpSocket::from_std(dns_udp)?),
            identify: identify(sockets, processes, limits),
            places: Arc::new(Semaphore::new(limits.size(STREAMS))),
            limits: limits.clone(),
        })
    }

    pub(super) async fn serve(&self, channel: &Channel) {
        let mut queries = FairUdpReceiver::new(&self.dns_udp, &self.limits);
        // A flood of queries waits in `queries`, where sockets take turns, and leaves most streams to connections.
        let asking = Arc::new(Semaphore::new(self.limits.size(GUEST_QUERIES)));
        while let Ok(place) = Arc::clone(&self.places).acquire_owned().await {
            let captured = poll_fn(|context| {
                let mut polls = self.captured.iter().map(|listener| listener.poll_accept(context));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            let (accepted, door) = tokio::select! {
                accepted = captured => (accepted, GuestListener::Captured),
                accepted = self.proxy.accept() => (accepted, GuestListener::Proxy),
                accepted = self.dns_tcp.accept() => (accepted, GuestListener::Dns),
                (turn, Ok((query, client))) = async { (Arc::clone(&asking).acquire_owned().await, queries.recv().await) } => {
                    let asked = ask(channel.clone(), Arc::clone(&self.dns_udp), client, query);
                    tokio::spawn(async move { (asked.await, place, turn) });
                    continue;
                }
            };
            match accepted {
                Ok((connection, _)) => {
                    let carried =
                        carry(channel.clone(), Arc::clone(&self.identify), door, connection, self.limits.clone());
                    tokio::spawn(async move { (carried.await, place) });
                }
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }
}

async fn ask(channel: Channel, socket: Arc<UdpSocket>, client: SocketAddr, query: Vec<u8>) -> io::Result<()> {
    let opening =
        GuestConnection { door: GuestListener::Dns, client, server: DNS.into(), caller: GuestCaller::default() };
    let mut stream = channel.open(&serde_json::to_vec(&opening)?).await?;
    stream
        .write_all(&[&u16::try_from(query.len()).map_err(io::Error::other)?.to_be_bytes()[..], &query].concat())
        .await?;
    let mut answer = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut answer).await?;
    let answer = weir_l7::dns::truncate_for_udp(answer).ok_or(io::ErrorKind::InvalidData)?;
    socket.send_to(&answer, client).await.map(drop)
}

async fn carry(
    channel: Channel,
    identify: CallerLookup,
    door: GuestListener,
    mut connection: TcpStream,
    limits: Limits,
) -> io::Result<()> {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let (client, server) = (plain(connection.peer_addr()?), plain(connection.local_addr()?));
    // The program dialled the listener itself, so there is nowhere that it meant to go.
    if server.port() == CAPTURE_PORT && (server.ip().is_loopback() || server.ip() == SANDBOX_ADDRESS) {
        return Ok(());
    }
    connection.set_nodelay(true)?;
    let caller = if door == GuestListener::Dns { GuestCaller::default() } else { identify(client, server).await };
    let mut opening = GuestConnection { door, client, server, caller };
    // The agent is weir's own, and lends no rights.
    let own = opening.caller.programs.iter().position(|program| program.path.starts_with(OWN_FILES));
    opening.caller.programs.truncate(own.unwrap_or(usize::MAX));
    // The furthest ancestors make room, and so does any whose path is not text. That can only lose the caller rights.
    let note = loop {
        match serde_json::to_vec(&opening) {
            Ok(note) if note.len() <= limits.size(FRAME_BYTES) => break note,
            _ => drop(opening.caller.programs.pop()),
        }
    };
    let carried = match channel.open(&note).await {
        Ok(stream) => relay(stream, connection.split(), &limits).await,
        Err(error) => Err(error),
    };
    carried.or_else(|_| connection.set_zero_linger())
}

/// Copies both ways until both have ended. After an error the stream is cut, and the socket should be.
pub(super) async fn relay(
    stream: ChannelStream,
    (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    limits: &Limits,
) -> io::Result<()> {
    let size = limits.size(FRAME_BYTES);
    let inward = async {
        tokio::io::copy_buf(&mut BufReader::with_capacity(size, stream.clone()), &mut writer).await?;
        writer.shutdown().await?;
        stream.peer_closed().await;
        Ok(())
    };
    let outward = async {
        let mut stream = stream.clone();
        match tokio::io::copy_buf(&mut BufReader::with_capacity(size, reader), &mut stream).await {
            // The host has stopped reading, but what it had sent is still to be passed on.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            copied => copied.and(Ok(()))?,
        }
        stream.shutdown().await?;
        std::future::pending().await
    };
    let outcome: io::Result<()> = tokio::select! {
        outcome = inward => outcome,
        outcome = outward => outcome,
    };
    outcome.inspect_err(|_| stream.abort())
}

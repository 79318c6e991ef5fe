//! Receiving DNS queries over UDP so that one socket's flood costs the others nothing.
//!
//! The kernel drops datagrams without regard to their sender once a socket's buffer is full, and a client that loses
//! a query waits five seconds to repeat it. So the buffer is emptied into a queue for each sender, senders take
//! turns, and a sender that overfills its queue is thinned out by a socket filter before it can fill the buffer.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::{SockFilter, SockRef};
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};
use weir_limits::Limits;
use weir_limits::egress::{FLOOD_PAUSE, QUERY_BYTES, QUERY_QUEUE, THROTTLED_SOCKETS};

/// How many datagrams are handed out, and at most how many are read, before other tasks get a turn.
const SERVED_PER_YIELD: usize = 8;
const READS_PER_BATCH: usize = 512;
/// The kernel doubles this. The buffer then holds more than one sender may queue, so a flood that fills it is noticed.
const RECEIVE_BUFFER_BYTES: usize = 208 * 1024;
/// A stub resolver asks for A and AAAA together, so a sender with no more than these waiting is not flooding.
const ORDINARY_BACKLOG: usize = 2;

/// The receiving side of a name server's UDP socket.
pub struct FairUdpReceiver<'a> {
    socket: &'a UdpSocket,
    limits: Limits,
    buffer: Vec<u8>,
    queues: HashMap<SocketAddr, VecDeque<Vec<u8>>>,
    /// The senders that have a queue, in the order of their turns.
    round_robin: VecDeque<SocketAddr>,
    queued: usize,
    served_since_yield: usize,
    /// The source ports that the filter thins out, and when each was last heard from.
    throttled: HashMap<u16, Instant>,
}

impl<'a> FairUdpReceiver<'a> {
    /// Takes over the reading of `socket`, and its socket filter.
    pub fn new(socket: &'a UdpSocket, limits: &Limits) -> Self {
        // A kernel that allows less gives what it allows.
        let _ = SockRef::from(socket).set_recv_buffer_size(RECEIVE_BUFFER_BYTES);
        Self {
            socket,
            limits: limits.clone(),
            // One byte more shows that a query is too large.
            buffer: vec![0; limits.size(QUERY_BYTES) + 1],
            queues: HashMap::new(),
            round_robin: VecDeque::new(),
            queued: 0,
            served_since_yield: 0,
            throttled: HashMap::new(),
        }
    }

    /// Gives the next query and its sender. Nothing is lost if the wait is dropped.
    pub async fn recv(&mut self) -> io::Result<(Vec<u8>, SocketAddr)> {
        if self.served_since_yield >= SERVED_PER_YIELD {
            tokio::task::yield_now().await;
            self.served_since_yield = 0;
            self.read_available()?;
        }
        loop {
            if let Some(next) = self.pop() {
                self.served_since_yield += 1;
                return Ok(next);
            }
            if self.throttled.is_empty() {
                self.socket.readable().await?;
            } else if let Ok(readable) = timeout(self.limits.time(FLOOD_PAUSE), self.socket.readable()).await {
                readable?;
            }
            self.read_available()?;
        }
    }

    fn read_available(&mut self) -> io::Result<()> {
        let now = Instant::now();
        for _ in 0..READS_PER_BATCH {
            let (length, sender) = match self.socket.try_recv_from(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                received => received?,
            };
            self.throttled.entry(sender.port()).and_modify(|last_seen| *last_seen = now);
            self.push(sender, self.buffer[..length].to_vec(), now);
        }
        let (before, pause) = (self.throttled.len(), self.limits.time(FLOOD_PAUSE));
        self.throttled.retain(|_, last_seen| now - *last_seen < pause);
        if self.throttled.len() != before {
            self.install_filter();
        }
        Ok(())
    }

    fn push(&mut self, sender: SocketAddr, query: Vec<u8>, now: Instant) {
        let capacity = self.limits.size(QUERY_QUEUE);
        let backlog = self.queues.get(&sender).map_or(0, VecDeque::len);
        let is_full = self.queued >= capacity;
        if backlog >= capacity / 4 || (is_full && backlog >= ORDINARY_BACKLOG) {
            self.limits.hit(QUERY_QUEUE);
            let is_new = !self.throttled.contains_key(&sender.port());
            if is_new && self.limits.check(THROTTLED_SOCKETS, self.throttled.len() + 1).is_ok() {
                self.throttled.insert(sender.port(), now);
                self.install_filter();
            }
            return;
        }
        if is_full {
            self.limits.hit(QUERY_QUEUE);
            self.pop();
        }
        let queue = self.queues.entry(sender).or_default();
        if queue.is_empty() {
            self.round_robin.push_back(sender);
        }
        queue.push_back(query);
        self.queued += 1;
        self.limits.level(QUERY_QUEUE, self.queued);
    }

    fn pop(&mut self) -> Option<(Vec<u8>, SocketAddr)> {
        let sender = self.round_robin.pop_front()?;
        let queue = self.queues.get_mut(&sender)?;
        let query = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(&sender);
        } else {
            self.round_robin.push_back(sender);
        }
        self.queued -= 1;
        self.limits.level(QUERY_QUEUE, self.queued);
        Some((query, sender))
    }

    /// Has the kernel pass one in 256 of the throttled ports' datagrams, which shows whether their flood goes on.
    fn install_filter(&self) {
        // Classic BPF, as in linux/filter.h. The filter of a UDP socket sees the source port first.
        const LOAD_HALF_WORD: u16 = 0x28;
        const LOAD_WORD: u16 = 0x20;
        const JUMP_IF_EQUAL: u16 = 0x15;
        const JUMP_IF_ANY_BIT: u16 = 0x45;
        const RETURN: u16 = 0x06;
        const RANDOM_NUMBER: u32 = 0xffff_f038;
        const PASS: SockFilter = SockFilter::new(RETURN, 0, 0, u32::MAX);
        const DROP: SockFilter = SockFilter::new(RETURN, 0, 0, 0);

        self.limits.level(THROTTLED_SOCKETS, self.throttled.len());
        let mut program = vec![SockFilter::new(LOAD_HALF_WORD, 0, 0, 0)];
        let count = u8::try_from(self.throttled.len()).unwrap_or(u8::MAX);
        for (port, distance) in self.throttled.keys().zip((1..=count).rev()) {
            program.push(SockFilter::new(JUMP_IF_EQUAL, distance, 0, (*port).into()));
        }
        program.push(PASS);
        program.push(SockFilter::new(LOAD_WORD, 0, 0, RANDOM_NUMBER));
        program.extend([SockFilter::new(JUMP_IF_ANY_BIT, 1, 0, 0xff), PASS, DROP]);
        // On a kernel that refuses the filter, senders still take turns.
        let _ = SockRef::from(self.socket).attach_filter(&program);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use weir_limits::{Layer, Settings};

    use super::*;

    #[tokio::test]
    async fn the_number_of_throttled_sockets_is_bounded() {
        let (limits, server) = (Limits::default(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let mut receiver = FairUdpReceiver::new(&server, &limits);
        for port in 1..=251 {
            (0..257).for_each(|_| receiver.push(([127, 0, 0, 1], port).into(), Vec::new(), Instant::now()));
            assert_eq!(receiver.throttled.contains_key(&port), port <= 250);
        }
        assert_eq!(limits.reading(QUERY_QUEUE).peak, 1024);
    }

    #[tokio::test]
    async fn a_flooding_socket_is_throttled_and_a_quiet_one_is_served() {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, "dns.queued_queries", "64").unwrap();
        settings.set(Layer::Operator, "dns.flood_pause", "10s").unwrap();
        let limits = Limits::new(&settings);
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut receiver = FairUdpReceiver::new(&server, &limits);
        let [flooder, quiet] = [(); 2].map(|()| std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        let send = |from: &std::net::UdpSocket, text: &str, count| {
            for _ in 0..count {
                from.send_to(text.as_bytes(), server.local_addr().unwrap()).unwrap();
            }
        };

        for (count, hits) in [(16, 0), (17, 1)] {
            send(&flooder, "flood", count);
            send(&quiet, "quiet", 1);
            let mut received = Vec::new();
            for _ in 0..17 {
                received.push(receiver.recv().await.unwrap().0);
            }
            assert_eq!((&received[1][..], limits.reading(QUERY_QUEUE).hits), (&b"quiet"[..], hits));
        }

        // Nothing reads meanwhile, and this is many times what the kernel's buffer holds.
        send(&flooder, "flood", 5000);
        send(&quiet, "quiet", 1);
        tokio::time::timeout(Duration::from_secs(60), async { while receiver.recv().await.unwrap().0 != b"quiet" {} })
            .await
            .expect("the quiet query was lost");

        tokio::time::pause();
        let _ = tokio::time::timeout(Duration::from_secs(25), async { while receiver.recv().await.is_ok() {} }).await;
        tokio::time::resume();
        assert!(receiver.throttled.is_empty());
        send(&flooder, "again", 1);
        assert_eq!(receiver.recv().await.unwrap().0, b"again");
    }
}

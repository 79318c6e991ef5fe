//! This module receives DNS queries over UDP fairly, so that a flood from one socket does not delay
//! the others.
//!
//! Once a socket's buffer is full, the kernel drops datagrams regardless of their sender, and a
//! client that loses a query waits five seconds to retry. So the receiver empties the buffer into a
//! queue for each sender, and serves those queues round-robin. A sender that overfills its queue is
//! throttled by a socket filter, which drops its datagrams before they can fill the buffer.

mod filter;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};
use weir_limits::Limits;
use weir_limits::egress::{FLOOD_PAUSE, QUERY_BYTES, QUERY_QUEUE, THROTTLED_SOCKETS};

/// The receiver returns this many queries before it lets other tasks run.
const SERVED_PER_YIELD: usize = 8;
/// The receiver reads at most this many datagrams at a time.
const READS_PER_BATCH: usize = 512;
/// The kernel doubles this size. The buffer then holds more than one sender may queue, so a flood
/// is always noticed.
const RECEIVE_BUFFER_BYTES: usize = 208 * 1024;
/// A stub resolver asks for A and AAAA together, so a sender with this many queued queries is not
/// flooding.
const ORDINARY_BACKLOG: usize = 2;
/// One sender may fill at most the queue's capacity divided by this number.
const QUEUE_SHARES: usize = 4;

/// Reads a name server's UDP socket, and returns the queries of different senders in turn.
pub struct FairUdpReceiver<'a> {
    socket: &'a UdpSocket,
    limits: Limits,
    buffer: Vec<u8>,
    queues: HashMap<SocketAddr, VecDeque<Vec<u8>>>,
    /// The senders that have a queue, in the order in which they will be served.
    round_robin: VecDeque<SocketAddr>,
    /// The number of queries in all queues.
    queued: usize,
    served_since_yield: usize,
    /// The source ports that are throttled, each with the time of its latest datagram.
    throttled: HashMap<u16, Instant>,
}

impl<'a> FairUdpReceiver<'a> {
    /// Creates a receiver. Nothing else may read from `socket`, or set its socket filter.
    pub fn new(socket: &'a UdpSocket, limits: &Limits) -> Self {
        // If the kernel allows only a smaller buffer, the receiver works with that.
        let _ = SockRef::from(socket).set_recv_buffer_size(RECEIVE_BUFFER_BYTES);
        Self {
            socket,
            limits: limits.clone(),
            // The extra byte reveals a query that is too large.
            buffer: vec![0; limits.size(QUERY_BYTES) + 1],
            queues: HashMap::new(),
            round_robin: VecDeque::new(),
            queued: 0,
            served_since_yield: 0,
            throttled: HashMap::new(),
        }
    }

    /// Returns the next query and its sender. This method is cancel-safe.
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
            } else {
                // The timeout lets a throttle be lifted even if no datagram arrives.
                let pause = self.limits.time(FLOOD_PAUSE);
                timeout(pause, self.socket.readable())
                    .await
                    .unwrap_or(Ok(()))?;
            }
            self.read_available()?;
        }
    }

    /// Moves datagrams from the socket into the queues, and lifts the throttle of each port that
    /// has paused.
    fn read_available(&mut self) -> io::Result<()> {
        let now = Instant::now();
        for _ in 0..READS_PER_BATCH {
            let (length, sender) = match self.socket.try_recv_from(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                received => received?,
            };
            self.throttled
                .entry(sender.port())
                .and_modify(|last_seen| *last_seen = now);
            self.push(sender, self.buffer[..length].to_vec(), now);
        }

        let throttled_before = self.throttled.len();
        let pause = self.limits.time(FLOOD_PAUSE);
        self.throttled
            .retain(|_, last_seen| now - *last_seen < pause);
        if self.throttled.len() != throttled_before {
            self.install_filter();
        }
        Ok(())
    }

    /// Queues a query, or drops it and throttles its sender if that sender is flooding.
    fn push(&mut self, sender: SocketAddr, query: Vec<u8>, now: Instant) {
        let capacity = self.limits.size(QUERY_QUEUE);
        let backlog = self.queues.get(&sender).map_or(0, VecDeque::len);
        let is_full = self.queued >= capacity;
        if backlog >= capacity / QUEUE_SHARES || (is_full && backlog >= ORDINARY_BACKLOG) {
            self.limits.hit(QUERY_QUEUE);
            self.throttle(sender.port(), now);
            return;
        }
        if is_full {
            // This sender is not flooding, so another query is dropped in favour of its own.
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

    fn throttle(&mut self, port: u16, now: Instant) {
        if self.throttled.contains_key(&port) {
            return;
        }
        if self
            .limits
            .check(THROTTLED_SOCKETS, self.throttled.len() + 1)
            .is_ok()
        {
            self.throttled.insert(port, now);
            self.install_filter();
        }
    }

    fn install_filter(&self) {
        self.limits.level(THROTTLED_SOCKETS, self.throttled.len());
        let program = filter::throttle_ports(self.throttled.keys().copied());
        // Without the filter, senders are still served in turn.
        if let Err(error) = SockRef::from(self.socket).attach_filter(&program) {
            tracing::debug!(%error, "cannot attach the DNS socket filter");
        }
    }
}

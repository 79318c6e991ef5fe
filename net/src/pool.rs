//! This module pools idle HTTP/1 upstream connections, so that later requests can reuse them.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use weir_l7::Authority;
use weir_limits::egress::{IDLE_UPSTREAMS, UPSTREAM_IDLE};
use weir_limits::{Limits, lock};

use crate::address::Destination;
use crate::upstream::Upstream;

/// The idle connections to all hosts, bounded in number and by an idle timeout.
pub(crate) struct ConnectionPool {
    limits: Limits,
    /// The connections, oldest first.
    idle: Mutex<VecDeque<IdleConnection>>,
    /// Wakes [`ConnectionPool::run_expiry`] when a connection is added.
    added: Notify,
}

struct IdleConnection {
    upstream: Upstream,
    expires_at: Instant,
}

impl ConnectionPool {
    /// Creates an empty pool.
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            idle: Mutex::default(),
            added: Notify::new(),
        }
    }

    /// Takes the newest usable connection that serves `destination`, and closes any dead ones that
    /// it comes across.
    pub(crate) fn take(&self, destination: &Destination, tls: bool) -> Option<Upstream> {
        let mut idle = lock(&self.idle);
        loop {
            let index = idle.iter().rposition(|entry| {
                entry.upstream.serves(destination) && entry.upstream.tls == tls
            })?;
            let mut upstream = idle.remove(index)?.upstream;
            self.limits.level(IDLE_UPSTREAMS, idle.len());
            if upstream.is_ready() {
                return Some(upstream);
            }
        }
    }

    /// Returns whether any idle connection serves `destination`.
    pub(crate) fn has_idle(&self, destination: &Destination) -> bool {
        lock(&self.idle)
            .iter()
            .any(|entry| entry.upstream.serves(destination))
    }

    /// Returns whether the pool is full, and the next connection to be evicted is one to
    /// `authority`.
    pub(crate) fn would_evict_one_of(&self, authority: &Authority) -> bool {
        let idle = lock(&self.idle);
        let is_full = idle.len() >= self.limits.size(IDLE_UPSTREAMS);
        is_full
            && idle
                .front()
                .is_some_and(|oldest| oldest.upstream.authority == *authority)
    }

    /// Adds a connection, and evicts the oldest if the pool is full.
    pub(crate) fn put(&self, upstream: Upstream) {
        let expires_at = Instant::now() + self.limits.time(UPSTREAM_IDLE);
        let mut idle = lock(&self.idle);
        idle.push_back(IdleConnection {
            upstream,
            expires_at,
        });
        while self.limits.check(IDLE_UPSTREAMS, idle.len()).is_err() {
            idle.pop_front();
        }
        self.limits.level(IDLE_UPSTREAMS, idle.len());
        self.added.notify_one();
    }

    /// Closes every idle connection.
    pub(crate) fn clear(&self) {
        lock(&self.idle).clear();
        self.limits.level(IDLE_UPSTREAMS, 0);
    }

    /// Closes each connection when its idle timeout passes.
    pub(crate) async fn run_expiry(&self) -> ! {
        loop {
            match self.drop_expired() {
                Some(next_expiry) => sleep_until(next_expiry).await,
                None => self.added.notified().await,
            }
        }
    }

    /// Closes the connections that have expired, and returns the time at which the next one will.
    fn drop_expired(&self) -> Option<Instant> {
        let mut idle = lock(&self.idle);
        while idle
            .pop_front_if(|oldest| oldest.expires_at <= Instant::now())
            .is_some()
        {
            self.limits.hit(UPSTREAM_IDLE);
        }
        self.limits.level(IDLE_UPSTREAMS, idle.len());
        idle.front().map(|oldest| oldest.expires_at)
    }
}

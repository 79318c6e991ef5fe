//! Upstream connections that wait for another request.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use weir_limits::Limits;
use weir_limits::egress::{IDLE_UPSTREAMS, UPSTREAM_IDLE};

use crate::address::Destination;
use crate::lock;
use crate::upstream::Upstream;

pub(crate) struct ConnectionPool {
    limits: Limits,
    /// Oldest first, each with the moment that it expires.
    idle: Mutex<VecDeque<(Upstream, Instant)>>,
    added: Notify,
}

impl ConnectionPool {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), idle: Mutex::default(), added: Notify::new() }
    }

    /// The newest live connection made for this name, to an address that passed this caller's own check.
    pub(crate) fn take(&self, destination: &Destination, tls: bool) -> Option<Upstream> {
        let mut idle = lock(&self.idle);
        loop {
            let index = idle.iter().rposition(|(upstream, _)| upstream.serves(destination) && upstream.tls == tls)?;
            let (mut upstream, _) = idle.remove(index)?;
            self.limits.level(IDLE_UPSTREAMS, idle.len());
            if upstream.is_ready() {
                return Some(upstream);
            }
        }
    }

    pub(crate) fn has_idle(&self, destination: &Destination) -> bool {
        lock(&self.idle).iter().any(|(upstream, _)| upstream.serves(destination))
    }

    /// Whether it is full, and the one that would make room passes `test`.
    pub(crate) fn would_evict(&self, predicate: impl Fn(&Upstream) -> bool) -> bool {
        let idle = lock(&self.idle);
        idle.len() >= self.limits.size(IDLE_UPSTREAMS) && idle.front().is_some_and(|(oldest, _)| predicate(oldest))
    }

    pub(crate) fn put(&self, upstream: Upstream) {
        let mut idle = lock(&self.idle);
        idle.push_back((upstream, Instant::now() + self.limits.time(UPSTREAM_IDLE)));
        while self.limits.check(IDLE_UPSTREAMS, idle.len()).is_err() {
            idle.pop_front();
        }
        self.limits.level(IDLE_UPSTREAMS, idle.len());
        self.added.notify_one();
    }

    pub(crate) fn clear(&self) {
        lock(&self.idle).clear();
        self.limits.level(IDLE_UPSTREAMS, 0);
    }

    pub(crate) async fn run_expiry(&self) -> ! {
        loop {
            match self.drop_expired() {
                Some(next) => sleep_until(next).await,
                None => self.added.notified().await,
            }
        }
    }

    fn drop_expired(&self) -> Option<Instant> {
        let mut idle = lock(&self.idle);
        while idle.pop_front_if(|(_, expiry)| *expiry <= Instant::now()).is_some() {
            self.limits.hit(UPSTREAM_IDLE);
        }
        self.limits.level(IDLE_UPSTREAMS, idle.len());
        idle.front().map(|(_, expiry)| *expiry)
    }
}

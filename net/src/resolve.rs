//! Looking names up, a bounded number at a time, through a bounded cache.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use hickory_resolver::config::{LookupIpStrategy, ResolveHosts};
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver};
use lru::LruCache;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use weir_l7::Host;
use weir_limits::egress::{DNS_CACHE, LOOKUP, LOOKUP_WAITERS, LOOKUPS};
use weir_limits::{Budget, Deadline, Limits};

use crate::address::Unreachable;
use crate::dial::Pending;
use crate::lock;

/// A larger answer is used once and not kept, so that the cache's size follows from its count.
const CACHED_ADDRESSES: usize = 64;

/// Where addresses come from.
pub trait Lookup: Send + Sync + 'static {
    /// The addresses of `host`, or `None`. The caller supplies the deadline.
    fn lookup<'a>(&'a self, host: &'a Host) -> Pending<'a, Option<Answer>>;
}

/// What a name resolved to.
#[derive(Clone, Debug)]
pub struct Answer {
    /// In the order to try them.
    pub addresses: Vec<IpAddr>,
    /// How long they may be reused.
    pub lifetime: Duration,
}

pub(crate) struct Resolver {
    limits: Limits,
    source: Box<dyn Lookup>,
    turns: Budget,
    cache: Mutex<LruCache<Host, Cached>>,
    /// One look-up for each name, however many wait for it: a name that stalls holds one turn.
    under_way: Mutex<HashMap<Host, Weak<Flight>>>,
}

type Flight = OnceCell<Result<Arc<[IpAddr]>, Unreachable>>;

/// Addresses, and when they expire.
type Cached = (Arc<[IpAddr]>, Instant);

impl Resolver {
    pub(crate) fn new(source: Box<dyn Lookup>, limits: &Limits) -> Self {
        let turns = Budget::with_line(limits, LOOKUPS, LOOKUP_WAITERS, LOOKUP);
        Self {
            limits: limits.clone(),
            source,
            turns,
            cache: Mutex::new(LruCache::unbounded()),
            under_way: Mutex::default(),
        }
    }

    pub(crate) async fn resolve(&self, host: &Host) -> Result<Arc<[IpAddr]>, Unreachable> {
        if let Some(addresses) = self.cached(host) {
            return Ok(addresses);
        }
        let flight = self.flight(host);
        Deadline::total(&self.limits, LOOKUP).run(flight.get_or_init(|| self.look_up(host))).await?.clone()
    }

    fn flight(&self, host: &Host) -> Arc<Flight> {
        let mut under_way = lock(&self.under_way);
        under_way.get(host).and_then(Weak::upgrade).filter(|flight| !flight.initialized()).unwrap_or_else(|| {
            let flight = Arc::default();
            under_way.retain(|_, flight| flight.strong_count() > 0);
            under_way.insert(host.clone(), Arc::downgrade(&flight));
            flight
        })
    }

    async fn look_up(&self, host: &Host) -> Result<Arc<[IpAddr]>, Unreachable> {
        let _turn = self.turns.acquire(1).await?;
        let answer = self.source.lookup(host).await;
        let answer = answer.filter(|answer| !answer.addresses.is_empty()).ok_or(Unreachable::Unresolved)?;
        let addresses: Arc<[IpAddr]> = answer.addresses.into();
        if addresses.len() <= CACHED_ADDRESSES {
            let mut cache = lock(&self.cache);
            cache.put(host.clone(), (Arc::clone(&addresses), Instant::now() + answer.lifetime));
            while self.limits.check(DNS_CACHE, cache.len()).is_err() {
                cache.pop_lru();
            }
            self.limits.level(DNS_CACHE, cache.len());
        }
        Ok(addresses)
    }

    fn cached(&self, host: &Host) -> Option<Arc<[IpAddr]>> {
        let mut cache = lock(&self.cache);
        cache.get(host).filter(|(_, expiry)| Instant::now() < *expiry).map(|(addresses, _)| Arc::clone(addresses))
    }
}

/// /etc/hosts, then the servers of /etc/resolv.conf. Both are read at the first look-up.
#[derive(Default)]
pub(crate) struct System {
    hosts: OnceLock<Hosts>,
    dns: OnceLock<Option<TokioResolver>>,
}

impl Lookup for System {
    fn lookup<'a>(&'a self, host: &'a Host) -> Pending<'a, Option<Answer>> {
        Box::pin(async move {
            // An absolute name: a search domain would make it another name than the one that was allowed.
            let name = Name::from_labels(host.as_str().split('.').map(str::as_bytes)).ok()?;
            let mut answer = match self.listed(&name) {
                Some(listed) => listed,
                None => {
                    let found = self.dns.get_or_init(system_resolver).as_ref()?.lookup_ip(name).await.ok()?;
                    let lifetime = found.valid_until().saturating_duration_since(Instant::now().into_std());
                    Answer { addresses: found.iter().collect(), lifetime }
                }
            };
            answer.addresses.sort_by_key(IpAddr::is_ipv6);
            Some(answer)
        })
    }
}

impl System {
    fn listed(&self, name: &Name) -> Option<Answer> {
        let hosts = self.hosts.get_or_init(|| Hosts::from_system().unwrap_or_default());
        let found =
            [RecordType::A, RecordType::AAAA].map(|kind| hosts.lookup_static_host(&Query::query(name.clone(), kind)));
        let records = found.iter().flatten().flat_map(|lookup| lookup.answers());
        let addresses: Vec<_> = records.filter_map(|record| record.data.ip_addr()).collect();
        (!addresses.is_empty()).then_some(Answer { addresses, lifetime: Duration::from_secs(3600) })
    }
}

fn system_resolver() -> Option<TokioResolver> {
    let mut builder = TokioResolver::builder_tokio().ok()?;
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.use_hosts_file = ResolveHosts::Never;
    options.cache_size = 0;
    builder.build().ok()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use weir_limits::{Layer, Settings};

    use super::*;

    /// Answers after a delay, and counts the questions.
    struct Slow(Duration, Arc<AtomicUsize>);

    impl Lookup for Slow {
        fn lookup<'a>(&'a self, _: &'a Host) -> Pending<'a, Option<Answer>> {
            Box::pin(async {
                self.1.fetch_add(1, Relaxed);
                tokio::time::sleep(self.0).await;
                Some(Answer { addresses: vec![[192, 0, 2, 1].into()], lifetime: Duration::from_secs(60) })
            })
        }
    }

    fn resolver(milliseconds: u64, figures: &[(&str, &str)]) -> (Resolver, Arc<AtomicUsize>) {
        let (mut settings, asked) = (Settings::default(), Arc::default());
        figures.iter().for_each(|(id, figure)| settings.set(Layer::Operator, id, figure).unwrap());
        let source = Slow(Duration::from_millis(milliseconds), Arc::clone(&asked));
        (Resolver::new(Box::new(source), &Limits::new(&settings)), asked)
    }

    async fn limit(resolver: &Resolver, name: &str) -> Option<&'static str> {
        match resolver.resolve(&Host::parse(name).unwrap()).await {
            Err(Unreachable::Limit(exceeded)) => Some(exceeded.limit().id()),
            other => other.map(|_| None).unwrap(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_resolver_is_given_up_on() {
        assert_eq!(limit(&resolver(9_999, &[]).0, "a").await, None);
        assert_eq!(limit(&resolver(10_001, &[]).0, "a").await, Some("dns.lookup"));
    }

    #[tokio::test(start_paused = true)]
    async fn lookups_take_turns() {
        let (resolver, _) = resolver(1000, &[("dns.concurrent_lookups", "1"), ("dns.lookup_waiters", "1")]);
        let began = Instant::now();
        let outcomes = tokio::join!(biased; limit(&resolver, "a"), limit(&resolver, "b"), limit(&resolver, "c"));
        assert_eq!(outcomes, (None, None, Some("dns.concurrent_lookups")));
        assert_eq!(began.elapsed(), Duration::from_secs(2));
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_wait_for_one_name_share_one_turn() {
        let (resolver, asked) = resolver(1000, &[("dns.concurrent_lookups", "2"), ("dns.lookup_waiters", "0")]);
        let outcomes = tokio::join!(biased; limit(&resolver, "a"), limit(&resolver, "a"), limit(&resolver, "b"));
        assert_eq!((outcomes, asked.load(Relaxed)), ((None, None, None), 2));
    }

    #[tokio::test(start_paused = true)]
    async fn the_least_recent_answer_is_dropped() {
        let (resolver, asked) = resolver(0, &[("dns.cache_entries", "2")]);
        for (name, questions) in [("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4)] {
            limit(&resolver, name).await;
            assert_eq!(asked.load(Relaxed), questions, "{name}");
        }
        tokio::time::advance(Duration::from_secs(60)).await;
        limit(&resolver, "b").await;
        assert_eq!(asked.load(Relaxed), 5, "an expired answer is not used");
    }
}

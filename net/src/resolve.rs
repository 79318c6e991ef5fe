//! Looking names up, a bounded number at a time, through a bounded cache.

mod servers;
mod system;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hickory_resolver::proto::serialize::binary::BinEncodable;
use lru::LruCache;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use weir_l7::Host;
use weir_l7::dns::{RecordType, Reply};
use weir_limits::egress::{DNS_CACHE, LOOKUP, LOOKUP_WAITERS, LOOKUPS, RECORD_BYTES, RECORD_LOOKUPS, SLOW_QUERIES};
use weir_limits::{Budget, Deadline, Limits};

pub(crate) use self::system::System;
use crate::address::Unreachable;
use crate::dial::Pending;
use crate::lock;

/// A larger answer is used once and not kept, so that the cache's size follows from its count.
const CACHED_ADDRESSES: usize = 64;

/// Where addresses come from.
pub trait Lookup: Send + Sync + 'static {
    /// The addresses of `host`, or `None`. The caller supplies the deadline.
    fn lookup<'a>(&'a self, host: &'a Host) -> Pending<'a, Option<Answer>>;

    /// The SRV or TXT records of `name`. The caller supplies the deadline.
    fn records<'a>(&'a self, _name: &'a Host, _kind: RecordType) -> Pending<'a, Reply> {
        Box::pin(async { Reply::EMPTY })
    }

    /// Brings the source's configuration up to date, and gives a number that changes whenever that does.
    fn refresh(&self) -> Pending<'_, Result<u64, Unreachable>> {
        Box::pin(async { Ok(0) })
    }

    /// The domains that a short name may be in, as of the last refresh.
    fn search_domains(&self) -> Arc<[Host]> {
        Arc::default()
    }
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
    /// Taken before a turn, so that a flood of SRV and TXT queries holds up no connection.
    record_turns: Budget,
    cache: Mutex<LruCache<Host, Cached>>,
    /// One look-up for each name, however many wait for it: a name that stalls holds one turn.
    under_way: Mutex<HashMap<Host, Weak<Flight>>>,
}

type Flight = OnceCell<Result<Arc<[IpAddr]>, Unreachable>>;

struct Cached {
    addresses: Arc<[IpAddr]>,
    expiry: Instant,
    /// The version of the source's configuration that gave the answer.
    version: u64,
}

impl Resolver {
    pub(crate) fn new(source: Box<dyn Lookup>, limits: &Limits) -> Self {
        let turns = Budget::with_line(limits, LOOKUPS, LOOKUP_WAITERS, LOOKUP);
        Self {
            limits: limits.clone(),
            source,
            turns,
            record_turns: Budget::with_line(limits, RECORD_LOOKUPS, SLOW_QUERIES, LOOKUP),
            cache: Mutex::new(LruCache::unbounded()),
            under_way: Mutex::default(),
        }
    }

    pub(crate) async fn resolve(&self, host: &Host) -> Result<Arc<[IpAddr]>, Unreachable> {
        let deadline = Deadline::total(&self.limits, LOOKUP);
        let version = deadline.run(self.source.refresh()).await??;
        if let Some(addresses) = self.cached(host, version) {
            return Ok(addresses);
        }
        let flight = self.flight(host);
        deadline.run(flight.get_or_init(|| self.look_up(host, version))).await?.clone()
    }

    /// Looks up SRV or TXT records. They are not cached, since clients ask for them only as they start.
    pub(crate) async fn records(&self, name: &Host, kind: RecordType) -> Result<Reply, Unreachable> {
        let look_up = async {
            self.source.refresh().await?;
            let _record_turn = self.record_turns.acquire(1).await?;
            let _turn = self.turns.acquire(1).await?;
            Ok::<_, Unreachable>(self.source.records(name, kind).await)
        };
        let reply = Deadline::total(&self.limits, LOOKUP).run(look_up).await??;
        match &reply {
            Reply::Records(records) => {
                let sizes = records.iter().map(|data| data.to_bytes().map_or(0, |bytes| bytes.len()));
                self.limits.check(RECORD_BYTES, sizes.sum())?;
            }
            Reply::NoSuchName => {}
            Reply::Failure => return Err(Unreachable::Unresolved),
        }
        Ok(reply)
    }

    /// Reads the source's configuration. A failure shows at the next look-up, which tries again.
    pub(crate) async fn load(&self) {
        let _ = Deadline::total(&self.limits, LOOKUP).run(self.source.refresh()).await;
    }

    pub(crate) fn search_domains(&self) -> Arc<[Host]> {
        self.source.search_domains()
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

    async fn look_up(&self, host: &Host, version: u64) -> Result<Arc<[IpAddr]>, Unreachable> {
        let _turn = self.turns.acquire(1).await?;
        let answer = self.source.lookup(host).await;
        let answer = answer.filter(|answer| !answer.addresses.is_empty()).ok_or(Unreachable::Unresolved)?;
        let addresses: Arc<[IpAddr]> = answer.addresses.into();
        if addresses.len() <= CACHED_ADDRESSES {
            let mut cache = lock(&self.cache);
            let expiry = Instant::now() + answer.lifetime;
            cache.put(host.clone(), Cached { addresses: Arc::clone(&addresses), expiry, version });
            while self.limits.check(DNS_CACHE, cache.len()).is_err() {
                cache.pop_lru();
            }
            self.limits.level(DNS_CACHE, cache.len());
        }
        Ok(addresses)
    }

    fn cached(&self, host: &Host, version: u64) -> Option<Arc<[IpAddr]>> {
        let mut cache = lock(&self.cache);
        let cached = cache.get(host)?;
        (cached.version == version && Instant::now() < cached.expiry).then(|| Arc::clone(&cached.addresses))
    }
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

        fn records<'a>(&'a self, name: &'a Host, _: RecordType) -> Pending<'a, Reply> {
            Box::pin(async { self.lookup(name).await.map_or(Reply::Failure, |_| Reply::EMPTY) })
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
    async fn lookups_of_records_leave_turns_for_addresses() {
        let (resolver, _) = resolver(1000, &[("dns.concurrent_lookups", "3")]);
        let (name, began) = (Host::parse("a").unwrap(), Instant::now());
        let records = async || resolver.records(&name, RecordType::TXT).await.map(|_| began.elapsed().as_secs());
        let address = async || resolver.resolve(&name).await.map(|_| began.elapsed().as_secs());
        assert_eq!(tokio::join!(biased; records(), records(), records(), address()), (Ok(1), Ok(1), Ok(2), Ok(1)));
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

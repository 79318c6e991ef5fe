//! Looking names up, a bounded number at a time, through a bounded cache.

mod name_servers;
mod service;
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
use weir_l7::dns::{DnsReply, RecordType};
use weir_limits::egress::{DNS_CACHE, LOOKUP, LOOKUP_WAITERS, LOOKUPS, RECORD_BYTES, RECORD_LOOKUPS, SLOW_QUERIES};
use weir_limits::{Budget, Deadline, Limits};

pub use self::service::ServiceResolver;
pub(crate) use self::system::SystemLookup;
use crate::address::DestinationError;
use crate::dial::BoxedFuture;
use crate::lock;

/// A larger answer is used once and not kept, so that the cache's size follows from its count.
const MAX_CACHED_ADDRESSES: usize = 64;

/// Where addresses come from.
pub trait DnsLookup: Send + Sync + 'static {
    /// The addresses of `host`, or `None`. The caller supplies the deadline.
    fn lookup<'a>(&'a self, host: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>>;

    /// The SRV or TXT records of `name`. The caller supplies the deadline.
    fn records<'a>(&'a self, _name: &'a Host, _record_type: RecordType) -> BoxedFuture<'a, DnsReply> {
        Box::pin(async { DnsReply::EMPTY })
    }

    /// Brings the source's configuration up to date, and gives a number that changes whenever that does.
    fn refresh(&self) -> BoxedFuture<'_, Result<u64, DestinationError>> {
        Box::pin(async { Ok(0) })
    }

    /// The domains that a short name may be in, as of the last refresh.
    fn search_domains(&self) -> Arc<[Host]> {
        Arc::default()
    }
}

/// What a name resolved to.
#[derive(Clone, Debug)]
pub struct ResolvedAddresses {
    /// In the order to try them.
    pub addresses: Vec<IpAddr>,
    /// How long they may be reused.
    pub ttl: Duration,
}

pub(crate) struct Resolver {
    limits: Limits,
    source: Box<dyn DnsLookup>,
    lookup_permits: Budget,
    /// Taken before a turn, so that a flood of SRV and TXT queries holds up no connection.
    record_permits: Budget,
    cache: Mutex<LruCache<Host, CacheEntry>>,
    /// One look-up for each name, however many wait for it: a name that stalls holds one turn.
    in_flight: Mutex<HashMap<Host, Weak<SharedLookup>>>,
}

type SharedLookup = OnceCell<Result<Arc<[IpAddr]>, DestinationError>>;

struct CacheEntry {
    addresses: Arc<[IpAddr]>,
    expiry: Instant,
    /// The version of the source's configuration that gave the answer.
    version: u64,
}

impl Resolver {
    pub(crate) fn new(source: Box<dyn DnsLookup>, limits: &Limits) -> Self {
        let lookup_permits = Budget::with_wait_queue(limits, LOOKUPS, LOOKUP_WAITERS, LOOKUP);
        Self {
            limits: limits.clone(),
            source,
            lookup_permits,
            record_permits: Budget::with_wait_queue(limits, RECORD_LOOKUPS, SLOW_QUERIES, LOOKUP),
            cache: Mutex::new(LruCache::unbounded()),
            in_flight: Mutex::default(),
        }
    }

    pub(crate) async fn resolve(&self, host: &Host) -> Result<Arc<[IpAddr]>, DestinationError> {
        let deadline = Deadline::total(&self.limits, LOOKUP);
        let version = deadline.run(self.source.refresh()).await??;
        if let Some(addresses) = self.cached(host, version) {
            return Ok(addresses);
        }
        let flight = self.shared_lookup(host);
        deadline.run(flight.get_or_init(|| self.look_up(host, version))).await?.clone()
    }

    /// Looks up SRV or TXT records. They are not cached, since clients ask for them only as they start.
    pub(crate) async fn records(&self, name: &Host, record_type: RecordType) -> Result<DnsReply, DestinationError> {
        let look_up = async {
            self.source.refresh().await?;
            let _record_permit = self.record_permits.acquire(1).await?;
            let _permit = self.lookup_permits.acquire(1).await?;
            Ok::<_, DestinationError>(self.source.records(name, record_type).await)
        };
        let reply = Deadline::total(&self.limits, LOOKUP).run(look_up).await??;
        match &reply {
            DnsReply::Records(records) => {
                let sizes = records.iter().map(|data| data.to_bytes().map_or(0, |bytes| bytes.len()));
                self.limits.check(RECORD_BYTES, sizes.sum())?;
            }
            DnsReply::NoSuchName => {}
            DnsReply::ServerFailure => return Err(DestinationError::Unresolved),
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

    fn shared_lookup(&self, host: &Host) -> Arc<SharedLookup> {
        let mut in_flight = lock(&self.in_flight);
        in_flight.get(host).and_then(Weak::upgrade).filter(|flight| !flight.initialized()).unwrap_or_else(|| {
            let flight = Arc::default();
            in_flight.retain(|_, flight| flight.strong_count() > 0);
            in_flight.insert(host.clone(), Arc::downgrade(&flight));
            flight
        })
    }

    async fn look_up(&self, host: &Host, version: u64) -> Result<Arc<[IpAddr]>, DestinationError> {
        let _permit = self.lookup_permits.acquire(1).await?;
        let answer = self.source.lookup(host).await;
        let answer = answer.filter(|answer| !answer.addresses.is_empty()).ok_or(DestinationError::Unresolved)?;
        let addresses: Arc<[IpAddr]> = answer.addresses.into();
        if addresses.len() <= MAX_CACHED_ADDRESSES {
            let mut cache = lock(&self.cache);
            let expiry = Instant::now() + answer.ttl;
            cache.put(host.clone(), CacheEntry { addresses: Arc::clone(&addresses), expiry, version });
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
    struct SlowLookup(Duration, Arc<AtomicUsize>);

    impl DnsLookup for SlowLookup {
        fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
            Box::pin(async {
                self.1.fetch_add(1, Relaxed);
                tokio::time::sleep(self.0).await;
                Some(ResolvedAddresses { addresses: vec![[192, 0, 2, 1].into()], ttl: Duration::from_secs(60) })
            })
        }

        fn records<'a>(&'a self, name: &'a Host, _: RecordType) -> BoxedFuture<'a, DnsReply> {
            Box::pin(async { self.lookup(name).await.map_or(DnsReply::ServerFailure, |_| DnsReply::EMPTY) })
        }
    }

    fn resolver(milliseconds: u64, values: &[(&str, &str)]) -> (Resolver, Arc<AtomicUsize>) {
        let (mut settings, query_count) = (Settings::default(), Arc::default());
        values.iter().for_each(|(id, value)| settings.set(Layer::Operator, id, value).unwrap());
        let source = SlowLookup(Duration::from_millis(milliseconds), Arc::clone(&query_count));
        (Resolver::new(Box::new(source), &Limits::new(&settings)), query_count)
    }

    async fn exceeded_limit(resolver: &Resolver, name: &str) -> Option<&'static str> {
        match resolver.resolve(&Host::parse(name).unwrap()).await {
            Err(DestinationError::Limit(exceeded)) => Some(exceeded.limit().id()),
            other => other.map(|_| None).unwrap(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_lookup_times_out() {
        assert_eq!(exceeded_limit(&resolver(9_999, &[]).0, "a").await, None);
        assert_eq!(exceeded_limit(&resolver(10_001, &[]).0, "a").await, Some("dns.lookup"));
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_lookups_are_bounded() {
        let (resolver, _) = resolver(1000, &[("dns.concurrent_lookups", "1"), ("dns.lookup_waiters", "1")]);
        let started = Instant::now();
        let outcomes = tokio::join!(biased; exceeded_limit(&resolver, "a"), exceeded_limit(&resolver, "b"), exceeded_limit(&resolver, "c"));
        assert_eq!(outcomes, (None, None, Some("dns.concurrent_lookups")));
        assert_eq!(started.elapsed(), Duration::from_secs(2));
    }

    #[tokio::test(start_paused = true)]
    async fn record_lookups_leave_permits_for_address_lookups() {
        let (resolver, _) = resolver(1000, &[("dns.concurrent_lookups", "3")]);
        let (name, started) = (Host::parse("a").unwrap(), Instant::now());
        let records = async || resolver.records(&name, RecordType::TXT).await.map(|_| started.elapsed().as_secs());
        let address = async || resolver.resolve(&name).await.map(|_| started.elapsed().as_secs());
        assert_eq!(tokio::join!(biased; records(), records(), records(), address()), (Ok(1), Ok(1), Ok(2), Ok(1)));
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_lookups_of_one_name_are_shared() {
        let (resolver, query_count) = resolver(1000, &[("dns.concurrent_lookups", "2"), ("dns.lookup_waiters", "0")]);
        let outcomes = tokio::join!(biased; exceeded_limit(&resolver, "a"), exceeded_limit(&resolver, "a"), exceeded_limit(&resolver, "b"));
        assert_eq!((outcomes, query_count.load(Relaxed)), ((None, None, None), 2));
    }

    #[tokio::test(start_paused = true)]
    async fn the_least_recently_used_answer_is_evicted() {
        let (resolver, query_count) = resolver(0, &[("dns.cache_entries", "2")]);
        for (name, expected_queries) in [("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4)] {
            exceeded_limit(&resolver, name).await;
            assert_eq!(query_count.load(Relaxed), expected_queries, "{name}");
        }
        tokio::time::advance(Duration::from_secs(60)).await;
        exceeded_limit(&resolver, "b").await;
        assert_eq!(query_count.load(Relaxed), 5, "an expired answer is not used");
    }
}

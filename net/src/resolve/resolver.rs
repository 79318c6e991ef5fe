//! This module resolves the names that a sandbox connects to. It caches the answers, and limits how
//! many lookups run at once and how long they take.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};

use hickory_resolver::proto::serialize::binary::BinEncodable;
use lru::LruCache;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};
use weir_limits::egress::{
    DNS_CACHE, LOOKUP, LOOKUP_WAITERS, LOOKUPS, RECORD_BYTES, RECORD_LOOKUPS, SLOW_QUERIES,
};
use weir_limits::{Budget, Deadline, Limits, lock};

use super::lookup::DnsLookup;
use crate::error::DestinationError;

/// An answer with more addresses is used once and not cached, so that the number of entries bounds
/// the cache's size.
const MAX_CACHED_ADDRESSES: usize = 64;

/// A caching, rate-limited front end to a [`DnsLookup`].
pub(crate) struct Resolver {
    limits: Limits,
    source: Box<dyn DnsLookup>,
    /// Every query to `source` holds one of these permits.
    lookup_permits: Budget,
    /// An SRV or TXT query first takes one of these, so that a flood of them cannot delay any
    /// connection.
    record_permits: Budget,
    cache: Mutex<LruCache<Host, CacheEntry>>,
    /// The lookups in progress. All who wait for a name share one, so a name that stalls holds only
    /// one permit.
    in_flight: Mutex<HashMap<Host, Weak<SharedLookup>>>,
}

/// The result of one lookup, which the first of its waiters computes for all.
type SharedLookup = OnceCell<Result<Arc<[IpAddr]>, DestinationError>>;

struct CacheEntry {
    addresses: Arc<[IpAddr]>,
    expires_at: Instant,
    /// The version of the source's configuration that gave the answer.
    version: u64,
}

impl Resolver {
    /// Creates a resolver with an empty cache.
    pub(crate) fn new(source: Box<dyn DnsLookup>, limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            source,
            lookup_permits: Budget::with_wait_queue(limits, LOOKUPS, LOOKUP_WAITERS, LOOKUP),
            record_permits: Budget::with_wait_queue(limits, RECORD_LOOKUPS, SLOW_QUERIES, LOOKUP),
            cache: Mutex::new(LruCache::unbounded()),
            in_flight: Mutex::default(),
        }
    }

    /// Returns at least one address of `host`, within the timeout `dns.lookup`.
    pub(crate) async fn resolve(&self, host: &Host) -> Result<Arc<[IpAddr]>, DestinationError> {
        let deadline = Deadline::total(&self.limits, LOOKUP);
        let version = deadline.run(self.source.refresh()).await??;
        if let Some(addresses) = self.cached(host, version) {
            return Ok(addresses);
        }

        let lookup = self.shared_lookup(host);
        let result = deadline
            .run(lookup.get_or_init(|| self.look_up(host, version)))
            .await?;
        result.clone()
    }

    /// Looks up SRV or TXT records. They are not cached, because clients ask for them only when
    /// they start.
    pub(crate) async fn records(
        &self,
        name: &Host,
        record_type: RecordType,
    ) -> Result<DnsReply, DestinationError> {
        let query = async {
            self.source.refresh().await?;
            let _record_permit = self.record_permits.acquire(1).await?;
            let _permit = self.lookup_permits.acquire(1).await?;
            Ok::<_, DestinationError>(self.source.records(name, record_type).await)
        };
        let reply = Deadline::total(&self.limits, LOOKUP).run(query).await??;

        match &reply {
            DnsReply::Records(records) => {
                let sizes = records
                    .iter()
                    .map(|data| data.to_bytes().map_or(0, |bytes| bytes.len()));
                self.limits.check(RECORD_BYTES, sizes.sum())?;
            }
            DnsReply::NoSuchName => {}
            DnsReply::ServerFailure => return Err(DestinationError::Unresolved),
        }
        Ok(reply)
    }

    /// Reads the source's configuration. A failure is ignored here, because the next lookup retries
    /// and reports it.
    pub(crate) async fn load(&self) {
        let _ = Deadline::total(&self.limits, LOOKUP)
            .run(self.source.refresh())
            .await;
    }

    /// Returns the source's search domains.
    pub(crate) fn search_domains(&self) -> Arc<[Host]> {
        self.source.search_domains()
    }

    /// Returns the unfinished lookup of `host`, or registers a new one.
    fn shared_lookup(&self, host: &Host) -> Arc<SharedLookup> {
        let mut in_flight = lock(&self.in_flight);
        if let Some(lookup) = in_flight.get(host).and_then(Weak::upgrade)
            && !lookup.initialized()
        {
            return lookup;
        }

        let lookup = Arc::default();
        in_flight.retain(|_, other| other.strong_count() > 0);
        in_flight.insert(host.clone(), Arc::downgrade(&lookup));
        lookup
    }

    /// Queries the source, and caches its answer.
    async fn look_up(&self, host: &Host, version: u64) -> Result<Arc<[IpAddr]>, DestinationError> {
        let _permit = self.lookup_permits.acquire(1).await?;
        let resolved = match self.source.lookup(host).await {
            Some(resolved) if !resolved.addresses.is_empty() => resolved,
            _ => return Err(DestinationError::Unresolved),
        };

        let addresses: Arc<[IpAddr]> = resolved.addresses.into();
        if addresses.len() <= MAX_CACHED_ADDRESSES {
            let expires_at = Instant::now() + resolved.ttl;
            self.insert(
                host,
                CacheEntry {
                    addresses: Arc::clone(&addresses),
                    expires_at,
                    version,
                },
            );
        }
        Ok(addresses)
    }

    fn insert(&self, host: &Host, entry: CacheEntry) {
        let mut cache = lock(&self.cache);
        cache.put(host.clone(), entry);
        while self.limits.check(DNS_CACHE, cache.len()).is_err() {
            cache.pop_lru();
        }
        self.limits.level(DNS_CACHE, cache.len());
    }

    fn cached(&self, host: &Host, version: u64) -> Option<Arc<[IpAddr]>> {
        let mut cache = lock(&self.cache);
        let entry = cache.get(host)?;
        if entry.version != version || Instant::now() >= entry.expires_at {
            return None;
        }
        Some(Arc::clone(&entry.addresses))
    }
}

//! These tests check the resolver's cache and limits against a mock, and the system lookup against
//! files of their own.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};
use weir_limits::{Layer, Limits, Settings};

use super::*;
use crate::{BoxedFuture, DestinationError};

/// Answers every query after a delay, and counts the queries.
struct SlowLookup {
    delay: Duration,
    query_count: Arc<AtomicUsize>,
}

impl DnsLookup for SlowLookup {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async {
            self.query_count.fetch_add(1, Relaxed);
            tokio::time::sleep(self.delay).await;
            Some(ResolvedAddresses {
                addresses: vec![[192, 0, 2, 1].into()],
                ttl: Duration::from_secs(60),
            })
        })
    }

    fn records<'a>(&'a self, name: &'a Host, _: RecordType) -> BoxedFuture<'a, DnsReply> {
        Box::pin(async {
            self.lookup(name).await;
            DnsReply::EMPTY
        })
    }
}

/// Returns a resolver over a [`SlowLookup`], with these values for its limits, and the lookup's
/// count of queries.
fn slow_resolver(delay_ms: u64, limit_values: &[(&str, &str)]) -> (Resolver, Arc<AtomicUsize>) {
    let mut settings = Settings::default();
    for (id, value) in limit_values {
        settings.set(Layer::Operator, id, value).unwrap();
    }
    let query_count = Arc::default();
    let source = SlowLookup {
        delay: Duration::from_millis(delay_ms),
        query_count: Arc::clone(&query_count),
    };
    (
        Resolver::new(Box::new(source), &Limits::new(&settings)),
        query_count,
    )
}

/// Resolves `name`, and returns the id of the limit that stopped the lookup, if any did.
async fn exceeded_limit(resolver: &Resolver, name: &str) -> Option<&'static str> {
    match resolver.resolve(&Host::parse(name).unwrap()).await {
        Ok(_) => None,
        Err(DestinationError::Limit(exceeded)) => Some(exceeded.limit().id()),
        Err(other) => panic!("{other}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_times_out() {
    // The default timeout is 10 seconds.
    for (delay_ms, expected) in [(9_999, None), (10_001, Some("dns.lookup"))] {
        let (resolver, _) = slow_resolver(delay_ms, &[]);
        assert_eq!(exceeded_limit(&resolver, "a").await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_lookups_are_bounded() {
    let (resolver, _) = slow_resolver(
        1000,
        &[("dns.concurrent_lookups", "1"), ("dns.lookup_waiters", "1")],
    );
    let started = Instant::now();
    let look_up = |name| exceeded_limit(&resolver, name);
    // `a` runs, `b` waits for it, and `c` finds the queue full.
    let outcomes = tokio::join!(biased; look_up("a"), look_up("b"), look_up("c"));
    assert_eq!(outcomes, (None, None, Some("dns.concurrent_lookups")));
    assert_eq!(started.elapsed(), Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn record_lookups_leave_permits_for_address_lookups() {
    let (resolver, _) = slow_resolver(1000, &[("dns.concurrent_lookups", "3")]);
    let name = Host::parse("a").unwrap();
    let started = Instant::now();
    let records = async || {
        resolver
            .records(&name, RecordType::TXT)
            .await
            .map(|_| started.elapsed().as_secs())
    };
    let address = async || {
        resolver
            .resolve(&name)
            .await
            .map(|_| started.elapsed().as_secs())
    };
    // Only two record lookups run at once, so the third waits for a second while the address lookup
    // does not.
    let seconds = tokio::join!(biased; records(), records(), records(), address());
    assert_eq!(seconds, (Ok(1), Ok(1), Ok(2), Ok(1)));
}

#[tokio::test(start_paused = true)]
async fn concurrent_lookups_of_one_name_are_shared() {
    let (resolver, query_count) = slow_resolver(
        1000,
        &[("dns.concurrent_lookups", "2"), ("dns.lookup_waiters", "0")],
    );
    let look_up = |name| exceeded_limit(&resolver, name);
    // There are two permits and no queue, so all three succeed only if the lookups of `a` share
    // one.
    let outcomes = tokio::join!(biased; look_up("a"), look_up("a"), look_up("b"));
    assert_eq!(outcomes, (None, None, None));
    assert_eq!(query_count.load(Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn the_least_recently_used_answer_is_evicted() {
    let (resolver, query_count) = slow_resolver(0, &[("dns.cache_entries", "2")]);
    // The count of queries rises on each cache miss. `c` evicts `b`, because `a` was used since.
    for (name, expected_queries) in [("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4)] {
        exceeded_limit(&resolver, name).await;
        assert_eq!(query_count.load(Relaxed), expected_queries, "{name}");
    }

    // The mock's answers have a TTL of 60 seconds.
    tokio::time::advance(Duration::from_secs(60)).await;
    exceeded_limit(&resolver, "b").await;
    assert_eq!(
        query_count.load(Relaxed),
        5,
        "an expired answer is not used"
    );
}

/// Returns a resolver over a [`SystemLookup`] that has this hosts file, and an empty resolv.conf.
fn system_resolver(hosts: &Path) -> Resolver {
    let limits = Limits::default();
    let system = SystemLookup::with_paths(hosts.into(), "/dev/null".into(), &limits);
    Resolver::new(Box::new(system), &limits)
}

/// Resolves `name`, and returns its addresses or the error as text.
async fn resolve(resolver: &Resolver, name: &str) -> String {
    match resolver.resolve(&Host::parse(name).unwrap()).await {
        Ok(addresses) => format!("{addresses:?}"),
        Err(error) => error.to_string(),
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_hosts_file_is_reloaded() {
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &hosts,
        "2001:db8::1 a.test\n192.0.2.1 b.test A.test # 192.0.2.9 a.test\nbad line\n",
    )
    .unwrap();
    let resolver = system_resolver(hosts.path());
    // Names match in any case, a comment is ignored, and IPv4 addresses come first.
    assert_eq!(
        resolve(&resolver, "a.test").await,
        "[192.0.2.1, 2001:db8::1]"
    );
    std::fs::write(&hosts, "192.0.2.2 a.test\n").unwrap();
    // The file is checked for changes at most every 100 ms.
    for (milliseconds, expected) in [(99, "[192.0.2.1, 2001:db8::1]"), (1, "[192.0.2.2]")] {
        tokio::time::advance(Duration::from_millis(milliseconds)).await;
        assert_eq!(resolve(&resolver, "a.test").await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resolver_file_is_read_within_its_bound() {
    const MAX_FILE_BYTES: u64 = 16 << 20;
    let hosts = tempfile::NamedTempFile::new().unwrap();
    // The zeros that extend the file are part of the comment at its end.
    std::fs::write(&hosts, "192.0.2.1 a.test\n#").unwrap();
    hosts.as_file().set_len(MAX_FILE_BYTES).unwrap();
    assert_eq!(
        resolve(&system_resolver(hosts.path()), "a.test").await,
        "[192.0.2.1]"
    );
    hosts.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    for path in [hosts.path(), "/dev/zero".as_ref()] {
        assert_eq!(
            resolve(&system_resolver(path), "a.test").await,
            "/etc/hosts cannot be read: file too large"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn names_with_a_special_use_need_no_server() {
    let resolver = system_resolver("/dev/null".as_ref());
    // RFC 6761 reserves `.localhost` for loopback, and `.invalid` for names that never resolve.
    assert_eq!(
        resolve(&resolver, "app.localhost").await,
        "[127.0.0.1, ::1]"
    );
    assert_eq!(
        resolve(&resolver, "app.invalid").await,
        "the name does not resolve"
    );
}

//! Asking the name servers of resolv.conf(5) as the C library does: one at a time, in order, along the search list.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::rr::Name;
use tokio::time::{Instant, timeout};
use weir_l7::Host;
use weir_l7::dns::{RData, RecordType};
use weir_limits::Limits;
use weir_limits::egress::LOOKUP;

/// The C library's bounds on what resolv.conf may ask for.
const MAX_SERVERS: usize = 3;
const MAX_ATTEMPTS: u32 = 5;

pub(super) struct NameServers {
    /// One resolver for each server. Given several, hickory races them, and takes the first "no such name".
    servers: Vec<TokioResolver>,
    pub(super) search: Arc<[Host]>,
    ndots: usize,
    timeout: Duration,
    attempts: u32,
}

/// What came of a question.
pub(super) enum QueryOutcome {
    Found {
        records: Vec<RData>,
        ttl: Duration,
    },
    /// The name exists, and has no record of the type.
    NoData,
    NoSuchName,
    /// The server refused the question, or failed.
    Failed,
    /// The server did not answer.
    NoResponse,
}

impl NameServers {
    /// Reads the text of resolv.conf. Lines that make no sense are skipped.
    pub(super) fn parse(text: &[u8]) -> Self {
        let (config, _skipped) = resolv_conf::Config::parse_with_errors(text);
        let timeout = Duration::from_secs(config.timeout.max(1).into());
        let mut addresses: Vec<IpAddr> = config.nameservers.iter().take(MAX_SERVERS).map(IpAddr::from).collect();
        if addresses.is_empty() {
            addresses.push(Ipv4Addr::LOCALHOST.into());
        }
        let resolver = |address| {
            let server =
                if config.use_vc { NameServerConfig::tcp(address) } else { NameServerConfig::udp_and_tcp(address) };
            let servers = ResolverConfig::from_name_servers(vec![server]);
            let mut builder = TokioResolver::builder_with_config(servers, TokioRuntimeProvider::default());
            let options = builder.options_mut();
            options.use_hosts_file = ResolveHosts::Never;
            options.cache_size = 0;
            options.attempts = 0;
            options.timeout = timeout;
            options.edns0 = config.edns0;
            builder.build().ok()
        };
        Self {
            servers: addresses.into_iter().filter_map(resolver).collect(),
            search: config.get_last_search_or_domain().filter_map(|domain| Host::parse(domain).ok()).collect(),
            ndots: config.ndots as usize,
            timeout,
            attempts: config.attempts.clamp(1, MAX_ATTEMPTS),
        }
    }

    /// Asks about `host` as it is and under each search domain, until one has records. A includes AAAA.
    pub(super) async fn search(&self, host: &Host, record_type: RecordType, limits: &Limits) -> QueryOutcome {
        // A silent server must leave time for the others.
        let shares = u32::try_from(self.servers.len() + 1).unwrap_or(u32::MAX);
        let query_timeout = self.timeout.min(limits.time(LOOKUP) / shares);
        let mut servers: Vec<_> = self.servers.iter().collect();
        let mut best_outcome = QueryOutcome::NoSuchName;
        for name in self.candidates(host) {
            match self.query_in_order(&mut servers, &name, record_type, query_timeout).await {
                outcome @ (QueryOutcome::Found { .. } | QueryOutcome::NoResponse) => return outcome,
                QueryOutcome::Failed if matches!(best_outcome, QueryOutcome::NoData) => {}
                outcome @ (QueryOutcome::NoData | QueryOutcome::Failed) => best_outcome = outcome,
                QueryOutcome::NoSuchName => {}
            }
        }
        best_outcome
    }

    /// The absolute names that `host` may stand for, in the order to try them.
    fn candidates(&self, host: &Host) -> Vec<Name> {
        let mut names: Vec<_> = self.search.iter().map(|domain| format!("{host}.{domain}")).collect();
        let is_likely_absolute = host.as_str().matches('.').count() >= self.ndots;
        names.insert(if is_likely_absolute { 0 } else { names.len() }, host.to_string());
        names.iter().filter_map(|name| Name::from_labels(name.split('.').map(str::as_bytes)).ok()).collect()
    }

    /// Takes the first server's answer, even a negative one, and goes to the next only if there is none.
    ///
    /// Servers that were silent while a later one answered are removed, so that they delay a search only once.
    async fn query_in_order(
        &self,
        servers: &mut Vec<&TokioResolver>,
        name: &Name,
        record_type: RecordType,
        query_timeout: Duration,
    ) -> QueryOutcome {
        for _ in 0..self.attempts {
            let mut failing = Vec::new();
            for (position, server) in servers.iter().enumerate() {
                match query_server(server, name, record_type, query_timeout).await {
                    QueryOutcome::NoResponse => {}
                    QueryOutcome::Failed => failing.push(*server),
                    answer => {
                        failing.extend(&servers[position..]);
                        *servers = failing;
                        return answer;
                    }
                }
            }
            if !failing.is_empty() {
                *servers = failing;
                return QueryOutcome::Failed;
            }
        }
        QueryOutcome::NoResponse
    }
}

async fn query_server(
    server: &TokioResolver,
    name: &Name,
    record_type: RecordType,
    query_timeout: Duration,
) -> QueryOutcome {
    if record_type != RecordType::A {
        return query_one_type(server, name, record_type, query_timeout).await;
    }
    let both = tokio::join!(
        query_one_type(server, name, record_type, query_timeout),
        query_one_type(server, name, RecordType::AAAA, query_timeout)
    );
    match both {
        (QueryOutcome::Found { mut records, ttl }, QueryOutcome::Found { records: more, ttl: other }) => {
            records.extend(more);
            QueryOutcome::Found { records, ttl: ttl.min(other) }
        }
        (_, found @ QueryOutcome::Found { .. }) => found,
        (ipv4, _) => ipv4,
    }
}

async fn query_one_type(
    server: &TokioResolver,
    name: &Name,
    record_type: RecordType,
    query_timeout: Duration,
) -> QueryOutcome {
    match timeout(query_timeout, server.lookup(name.clone(), record_type)).await {
        Ok(Ok(found)) => {
            // The aliases that led to the records are left out.
            let wanted = found.answers().iter().filter(|record| record.record_type() == record_type);
            let records: Vec<_> = wanted.map(|record| record.data.clone()).collect();
            let ttl = found.valid_until().saturating_duration_since(Instant::now().into_std());
            if records.is_empty() { QueryOutcome::NoData } else { QueryOutcome::Found { records, ttl } }
        }
        Ok(Err(error)) if error.is_nx_domain() => QueryOutcome::NoSuchName,
        Ok(Err(error)) if error.is_no_records_found() => QueryOutcome::NoData,
        Ok(Err(NetError::Dns(DnsError::ResponseCode(_)))) => QueryOutcome::Failed,
        Ok(Err(_)) | Err(_) => QueryOutcome::NoResponse,
    }
}

//! This module queries the name servers in resolv.conf(5) as the C library does: one server at a
//! time, in order, and for each name of the search list.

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

// The C library applies these bounds to what resolv.conf asks for.
const MAX_SERVERS: usize = 3;
const MAX_ATTEMPTS: u32 = 5;

/// The name servers and the options of one resolv.conf.
pub(super) struct NameServers {
    /// One resolver for each server. Given several servers, hickory would race them and take the
    /// first NXDOMAIN.
    servers: Vec<TokioResolver>,
    /// The domains that are appended to a short name.
    pub(super) search_domains: Arc<[Host]>,
    /// A name with at least this many dots is tried as it is before any search domain.
    ndots: usize,
    timeout: Duration,
    attempts: u32,
}

/// The result of a DNS query.
pub(super) enum QueryOutcome {
    /// The name has these records, which may be cached for `ttl`.
    Found { records: Vec<RData>, ttl: Duration },
    /// The name exists, but has no record of the requested type.
    NoData,
    /// The name does not exist.
    NoSuchName,
    /// The server refused the query, or reported a failure.
    Failed,
    /// The server did not respond.
    NoResponse,
}

impl NameServers {
    /// Parses the text of resolv.conf, and skips any invalid line.
    pub(super) fn parse(text: &[u8]) -> Self {
        let (config, _skipped) = resolv_conf::Config::parse_with_errors(text);
        let timeout = Duration::from_secs(config.timeout.max(1).into());
        let mut addresses: Vec<IpAddr> = config
            .nameservers
            .iter()
            .take(MAX_SERVERS)
            .map(IpAddr::from)
            .collect();
        if addresses.is_empty() {
            addresses.push(Ipv4Addr::LOCALHOST.into());
        }

        Self {
            servers: addresses
                .into_iter()
                .filter_map(|address| resolver_for(address, &config, timeout))
                .collect(),
            search_domains: config
                .get_last_search_or_domain()
                .filter_map(|domain| Host::parse(domain).ok())
                .collect(),
            ndots: config.ndots as usize,
            timeout,
            attempts: config.attempts.clamp(1, MAX_ATTEMPTS),
        }
    }

    /// Queries `host` as it is and under each search domain, until one of those names has records.
    ///
    /// A query for A records also asks for AAAA.
    pub(super) async fn search(
        &self,
        host: &Host,
        record_type: RecordType,
        limits: &Limits,
    ) -> QueryOutcome {
        // An unresponsive server must leave time for the others.
        let shares = u32::try_from(self.servers.len() + 1).unwrap_or(u32::MAX);
        let query_timeout = self.timeout.min(limits.time(LOOKUP) / shares);

        // If no name has records, `NoData` is the most informative outcome, and `NoSuchName` the
        // least.
        let mut servers: Vec<_> = self.servers.iter().collect();
        let mut best_outcome = QueryOutcome::NoSuchName;
        for name in self.candidates(host) {
            match self
                .query_in_order(&mut servers, &name, record_type, query_timeout)
                .await
            {
                outcome @ (QueryOutcome::Found { .. } | QueryOutcome::NoResponse) => {
                    return outcome;
                }
                // A failure does not replace the more informative `NoData`.
                QueryOutcome::Failed if matches!(best_outcome, QueryOutcome::NoData) => {}
                outcome @ (QueryOutcome::NoData | QueryOutcome::Failed) => best_outcome = outcome,
                QueryOutcome::NoSuchName => {}
            }
        }
        best_outcome
    }

    /// Returns the absolute names that `host` may stand for, in the order in which to try them.
    fn candidates(&self, host: &Host) -> Vec<Name> {
        let mut names: Vec<_> = self
            .search_domains
            .iter()
            .map(|domain| format!("{host}.{domain}"))
            .collect();
        let is_likely_absolute = host.as_str().matches('.').count() >= self.ndots;
        if is_likely_absolute {
            names.insert(0, host.to_string());
        } else {
            names.push(host.to_string());
        }
        // A name that a search domain makes too long for DNS is skipped.
        names
            .iter()
            .filter_map(|name| Name::from_labels(name.split('.').map(str::as_bytes)).ok())
            .collect()
    }

    /// Returns the first server's answer, even a negative one. The next server is tried only if
    /// there is no answer.
    ///
    /// A server that did not respond while another did is removed from `servers`, so it delays a
    /// search only once.
    async fn query_in_order(
        &self,
        servers: &mut Vec<&TokioResolver>,
        name: &Name,
        record_type: RecordType,
        query_timeout: Duration,
    ) -> QueryOutcome {
        for _ in 0..self.attempts {
            let mut responsive = Vec::new();
            for (position, server) in servers.iter().enumerate() {
                match query_server(server, name, record_type, query_timeout).await {
                    QueryOutcome::NoResponse => {}
                    QueryOutcome::Failed => responsive.push(*server),
                    answer => {
                        // The servers after this one have not been tried, so they stay too.
                        responsive.extend(&servers[position..]);
                        *servers = responsive;
                        return answer;
                    }
                }
            }
            if !responsive.is_empty() {
                *servers = responsive;
                return QueryOutcome::Failed;
            }
        }
        QueryOutcome::NoResponse
    }
}

/// Builds a hickory resolver that only sends queries to one server, without a cache, retries or a
/// hosts file.
fn resolver_for(
    address: IpAddr,
    config: &resolv_conf::Config,
    timeout: Duration,
) -> Option<TokioResolver> {
    // `use-vc` is the option of resolv.conf that forces TCP.
    let server = if config.use_vc {
        NameServerConfig::tcp(address)
    } else {
        NameServerConfig::udp_and_tcp(address)
    };
    let servers = ResolverConfig::from_name_servers(vec![server]);
    let mut builder = TokioResolver::builder_with_config(servers, TokioRuntimeProvider::default());

    let options = builder.options_mut();
    options.use_hosts_file = ResolveHosts::Never;
    options.cache_size = 0;
    options.attempts = 0;
    options.timeout = timeout;
    options.edns0 = config.edns0;
    builder
        .build()
        .inspect_err(|error| tracing::debug!(%address, %error, "skipping a name server"))
        .ok()
}

/// Queries one server. For A records, it asks for AAAA at the same time, and merges the two
/// answers.
async fn query_server(
    server: &TokioResolver,
    name: &Name,
    record_type: RecordType,
    query_timeout: Duration,
) -> QueryOutcome {
    if record_type != RecordType::A {
        return query_one_type(server, name, record_type, query_timeout).await;
    }
    let (ipv4, ipv6) = tokio::join!(
        query_one_type(server, name, RecordType::A, query_timeout),
        query_one_type(server, name, RecordType::AAAA, query_timeout)
    );
    match (ipv4, ipv6) {
        (
            QueryOutcome::Found { mut records, ttl },
            QueryOutcome::Found {
                records: ipv6_records,
                ttl: ipv6_ttl,
            },
        ) => {
            records.extend(ipv6_records);
            QueryOutcome::Found {
                records,
                ttl: ttl.min(ipv6_ttl),
            }
        }
        (_, ipv6 @ QueryOutcome::Found { .. }) => ipv6,
        (ipv4, _) => ipv4,
    }
}

async fn query_one_type(
    server: &TokioResolver,
    name: &Name,
    record_type: RecordType,
    query_timeout: Duration,
) -> QueryOutcome {
    let Ok(result) = timeout(query_timeout, server.lookup(name.clone(), record_type)).await else {
        return QueryOutcome::NoResponse;
    };
    let found = match result {
        Ok(found) => found,
        Err(error) if error.is_nx_domain() => return QueryOutcome::NoSuchName,
        Err(error) if error.is_no_records_found() => return QueryOutcome::NoData,
        Err(NetError::Dns(DnsError::ResponseCode(_))) => return QueryOutcome::Failed,
        Err(_) => return QueryOutcome::NoResponse,
    };

    // This leaves out the CNAME records that led to the answer.
    let requested = found
        .answers()
        .iter()
        .filter(|record| record.record_type() == record_type);
    let records: Vec<_> = requested.map(|record| record.data.clone()).collect();
    if records.is_empty() {
        return QueryOutcome::NoData;
    }
    let ttl = found
        .valid_until()
        .saturating_duration_since(Instant::now().into_std());
    QueryOutcome::Found { records, ttl }
}

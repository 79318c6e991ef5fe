//! This module handles SRV and TXT queries, which are the only ones that are forwarded to the
//! host's name servers.
//!
//! A query carries text that the sandbox chooses to whoever serves the domain, so it could be used
//! to leak data. It is therefore forwarded only for an allowed name, and only a few times if the
//! sandbox chooses part of the name. An answer does not allow any connection.

use std::fmt::Display;
use std::net::SocketAddr;

use weir_audit::{Activity, Outcome, Record, RuleInfo, SummaryEntry};
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};
use weir_limits::egress::WILDCARD_QUERIES;
use weir_limits::{Exceeded, Limit, lock};
use weir_net::DestinationError;
use weir_policy::{HostCoverage, Policy};

use super::matching::{NameMatch, is_builtin_host, match_name};
use super::plan::{AnswerPlan, RecordQuery};
use super::server::NameServer;

/// A service label has at most this length, including its underscore (RFC 6335, section 5.1).
const MAX_SERVICE_LABEL_BYTES: usize = 16;

/// Queries for these services are always forwarded under a name that is listed exactly. Any other
/// service label is text that the sandbox chooses.
const WELL_KNOWN_SERVICES: [&str; 6] = [
    "_mongodb._tcp.",
    "_kerberos._tcp.",
    "_kerberos._udp.",
    "_ldap._tcp.",
    "_grpclb._tcp.",
    "_xmpp-client._tcp.",
];

/// The name of a query, split as in RFC 2782: `_mongodb._tcp.db.example` is `_mongodb._tcp.` and
/// `db.example`.
struct ServiceName<'a> {
    /// The service and protocol labels with their dots, or an empty string if the name has none.
    service: &'a str,
    domain: Host,
}

/// The reason why a query is not forwarded.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum QueryDenial {
    #[error("weir looks up only addresses, SRV and TXT records")]
    UnsupportedType,
    #[error("the name is not in the policy")]
    NotListed,
    #[error(
        "only an endpoint for every host covers the name, and that allows no \
         query for records"
    )]
    OnlyCatchAll,
    #[error("the name is not listed exactly, and such names have had their queries: {0}")]
    WildcardLimit(Exceeded),
}

impl NameServer {
    /// Decides whether a query for records other than addresses is forwarded. A denied query gets
    /// no records.
    pub(super) fn plan_records(
        &self,
        name: &Host,
        record_type: RecordType,
        policy: &Policy,
        client: SocketAddr,
    ) -> AnswerPlan {
        let ServiceName { service, domain } = ServiceName::split(name, policy);
        // apt asks for these services. It would then connect to the record's target with the
        // original name as its Host header, which weir rejects.
        let is_web_service = matches!(service, "_http._tcp." | "_https._tcp.");
        if is_web_service || is_builtin_host(domain.as_str()) {
            return AnswerPlan::Reply(DnsReply::EMPTY);
        }

        let mut query = RecordQuery {
            name: name.clone(),
            record_type,
        };
        let verdict = match match_name(&domain, policy, &self.network.search_domains()) {
            NameMatch::KeepSearching => return AnswerPlan::Reply(DnsReply::NoSuchName),
            _ if !matches!(record_type, RecordType::SRV | RecordType::TXT) => {
                Err(QueryDenial::UnsupportedType)
            }
            NameMatch::Denied => Err(QueryDenial::NotListed),
            NameMatch::Allowed(allowed_domain, coverage) => {
                // The allowed domain may have gained a search domain, which can make the name too
                // long.
                let Ok(full_name) = Host::parse(&format!("{service}{allowed_domain}")) else {
                    return AnswerPlan::Reply(DnsReply::NoSuchName);
                };
                query.name = full_name;
                self.check_allowed_query(&query, service, coverage)
            }
        };

        match verdict {
            Ok(()) => AnswerPlan::Forward(query),
            Err(denial) => {
                self.audit_query(
                    &query,
                    client,
                    Outcome::Denied,
                    Some(&denial),
                    denial.limit(),
                );
                self.reporter.summary.add(&SummaryEntry {
                    attempt: format!("denied the {record_type} query for {name}"),
                    reason: denial.to_string(),
                    hint: denial.hint(&query.name, &domain),
                });
                AnswerPlan::Reply(DnsReply::EMPTY)
            }
        }
    }

    /// Checks a query under an allowed domain, according to how much of its name the sandbox can
    /// choose.
    fn check_allowed_query(
        &self,
        query: &RecordQuery,
        service: &str,
        coverage: HostCoverage<'_>,
    ) -> Result<(), QueryDenial> {
        match coverage {
            HostCoverage::Exact if service.is_empty() || WELL_KNOWN_SERVICES.contains(&service) => {
                Ok(())
            }
            HostCoverage::Pattern("**") => Err(QueryDenial::OnlyCatchAll),
            HostCoverage::Exact | HostCoverage::Pattern(_) => self.count_wildcard_query(query),
        }
    }

    /// Counts a query towards `dns.wildcard_queries`.
    ///
    /// A repeat is free, because database drivers repeat their query every minute, and it leaks
    /// nothing new.
    fn count_wildcard_query(&self, query: &RecordQuery) -> Result<(), QueryDenial> {
        let mut counted = lock(&self.wildcard_questions);
        let question = (query.name.clone(), query.record_type);
        if !counted.contains(&question) {
            self.limits
                .check(WILDCARD_QUERIES, counted.len() + 1)
                .map_err(QueryDenial::WildcardLimit)?;
            counted.insert(question);
            self.limits.level(WILDCARD_QUERIES, counted.len());
        }
        Ok(())
    }

    /// Sends an allowed query to the host's name servers, and returns their reply.
    pub(super) async fn forward_query(&self, query: &RecordQuery, client: SocketAddr) -> DnsReply {
        // The audit record comes first, because the name leaves the host whether or not an answer
        // arrives.
        self.audit_query(query, client, Outcome::Allowed, None, None);
        let error = match self
            .network
            .lookup_records(&query.name, query.record_type)
            .await
        {
            Ok(reply) => return reply,
            Err(error) => error,
        };

        let limit = match error {
            DestinationError::Limit(exceeded) => Some(exceeded.limit()),
            _ => None,
        };
        self.audit_query(query, client, Outcome::Failed, Some(&error), limit);
        self.reporter.summary.add(&SummaryEntry {
            attempt: format!(
                "could not answer the {} query for {}",
                query.record_type, query.name
            ),
            reason: error.to_string(),
            hint: None,
        });
        DnsReply::ServerFailure
    }

    /// Writes a query's audit record. `cause` and `limit` say why it was denied or failed, if it
    /// was.
    fn audit_query(
        &self,
        query: &RecordQuery,
        client: SocketAddr,
        outcome: Outcome,
        cause: Option<&dyn Display>,
        limit: Option<Limit>,
    ) {
        self.reporter.record(&Record {
            activity: Activity::DnsQuery {
                name: &query.name,
                record_type: query.record_type.into(),
            },
            outcome,
            source: client,
            destination: None,
            programs: &[],
            rule: RuleInfo {
                entry: None,
                line: None,
                engine: "dns",
            },
            cause,
            limit,
        });
    }
}

impl QueryDenial {
    fn limit(self) -> Option<Limit> {
        match self {
            Self::WildcardLimit(exceeded) => Some(exceeded.limit()),
            Self::UnsupportedType | Self::NotListed | Self::OnlyCatchAll => None,
        }
    }

    /// Returns what the user could allow in order for the query to be forwarded.
    fn hint(self, full_name: &Host, domain: &Host) -> Option<String> {
        let to_allow = match self {
            Self::UnsupportedType => return None,
            Self::WildcardLimit(_) => full_name,
            Self::NotListed | Self::OnlyCatchAll => domain,
        };
        Some(format!(
            "allow exactly {to_allow}, in the policy or with --allow"
        ))
    }
}

impl<'a> ServiceName<'a> {
    /// Splits `name`, unless it has no service labels, or the policy lists it exactly with those
    /// labels.
    fn split(name: &'a Host, policy: &Policy) -> Self {
        if policy.host_coverage(name) != Some(HostCoverage::Exact)
            && let Some(parts) = Self::parse(name)
        {
            return parts;
        }
        Self {
            service: "",
            domain: name.clone(),
        }
    }

    fn parse(name: &'a Host) -> Option<Self> {
        let (service_label, rest) = name.as_str().split_once('.')?;
        let (protocol_label, domain) = rest.split_once('.')?;
        let is_service =
            service_label.starts_with('_') && service_label.len() <= MAX_SERVICE_LABEL_BYTES;
        if !is_service || !matches!(protocol_label, "_tcp" | "_udp" | "_tls") {
            return None;
        }
        Some(Self {
            service: name.as_str().strip_suffix(domain)?,
            domain: Host::parse(domain).ok()?,
        })
    }
}

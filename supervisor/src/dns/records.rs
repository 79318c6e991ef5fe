//! SRV and TXT queries, the only ones that are passed on to this machine's name servers.
//!
//! A query carries text of the sandbox's choosing to whoever serves the domain. So it is passed on only for an allowed
//! name, and only a few times where the sandbox chooses a part of it. An answer allows nothing.

use std::fmt::Display;
use std::net::SocketAddr;

use weir_advisor::POLICY_LOCAL_HOST;
use weir_audit::{Activity, Outcome, Record, RuleInfo, SummaryEntry};
use weir_credentials::INFERENCE_HOST;
use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};
use weir_limits::egress::WILDCARD_QUERIES;
use weir_limits::{Exceeded, Limit};
use weir_net::DestinationError;
use weir_policy::{HostCoverage, Policy};

use super::NameServer;
use super::answers::{AnswerPlan, NameMatch};
use weir_limits::lock;

/// The longest name of a service, with its underscore (RFC 6335, section 5.1).
const MAX_SERVICE_LABEL_BYTES: usize = 16;

/// Under a name that is listed exactly, these are always asked for. Any other service is text of the sandbox's choosing.
const WELL_KNOWN_SERVICES: [&str; 6] =
    ["_mongodb._tcp.", "_kerberos._tcp.", "_kerberos._udp.", "_ldap._tcp.", "_grpclb._tcp.", "_xmpp-client._tcp."];

pub(super) struct RecordQuery {
    name: Host,
    record_type: RecordType,
}

/// Why a query is not passed on.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum QueryDenial {
    #[error("weir looks up only addresses, SRV and TXT records")]
    Type,
    #[error("the name is not in the policy")]
    NotListed,
    #[error("only an endpoint for every host covers the name, and that allows no query for records")]
    EveryHost,
    #[error("the name is not listed exactly, and such names have had their queries: {0}")]
    WildcardLimit(Exceeded),
}

impl NameServer {
    pub(super) fn plan_records(
        &self,
        asked: &Host,
        record_type: RecordType,
        policy: &Policy,
        client: SocketAddr,
    ) -> AnswerPlan {
        let is_listed_exactly = policy.host_coverage(asked) == Some(HostCoverage::Exact);
        let (service, domain) = split_service(asked).filter(|_| !is_listed_exactly).unwrap_or(("", asked.clone()));
        // apt asks for these, and would then dial the target with the first name as its Host, which weir refuses.
        let is_web_service = matches!(service, "_http._tcp." | "_https._tcp.");
        if is_web_service || [INFERENCE_HOST, POLICY_LOCAL_HOST].contains(&domain.as_str()) {
            return AnswerPlan::Reply(DnsReply::EMPTY);
        }

        let mut query = RecordQuery { name: asked.clone(), record_type };
        let verdict = match self.match_name(&domain, policy) {
            NameMatch::KeepSearching => return AnswerPlan::Reply(DnsReply::NoSuchName),
            _ if !matches!(record_type, RecordType::SRV | RecordType::TXT) => Err(QueryDenial::Type),
            NameMatch::Denied => Err(QueryDenial::NotListed),
            NameMatch::Allowed(name, listing) => {
                let Ok(name) = Host::parse(&format!("{service}{name}")) else {
                    return AnswerPlan::Reply(DnsReply::NoSuchName);
                };
                query.name = name;
                match listing {
                    HostCoverage::Exact if service.is_empty() || WELL_KNOWN_SERVICES.contains(&service) => Ok(()),
                    HostCoverage::Pattern("**") => Err(QueryDenial::EveryHost),
                    HostCoverage::Exact | HostCoverage::Pattern(_) => self.count_wildcard_query(&query),
                }
            }
        };
        let Err(denial) = verdict else { return AnswerPlan::Forward(query) };

        let limit = matches!(denial, QueryDenial::WildcardLimit(_)).then_some(WILDCARD_QUERIES);
        self.audit_query(&query, client, Outcome::Denied, Some(&denial), limit);
        let remedy = match denial {
            QueryDenial::Type => None,
            QueryDenial::WildcardLimit(_) => {
                Some(format!("allow exactly {}, in the policy or with --allow", query.name))
            }
            _ => Some(format!("allow exactly {domain}, in the policy or with --allow")),
        };
        let attempt = format!("denied the {record_type} query for {asked}");
        self.reporter.summary.add(&SummaryEntry { attempt, reason: denial.to_string(), hint: remedy });
        AnswerPlan::Reply(DnsReply::EMPTY)
    }

    /// Drivers repeat their query every minute, and a repeat tells the domain's servers nothing new, so it is free.
    fn count_wildcard_query(&self, query: &RecordQuery) -> Result<(), QueryDenial> {
        let mut asked = lock(&self.wildcard_questions);
        let question = (query.name.clone(), query.record_type);
        if !asked.contains(&question) {
            self.limits.check(WILDCARD_QUERIES, asked.len() + 1).map_err(QueryDenial::WildcardLimit)?;
            asked.insert(question);
            self.limits.level(WILDCARD_QUERIES, asked.len());
        }
        Ok(())
    }

    pub(super) async fn forward_query(&self, query: &RecordQuery, client: SocketAddr) -> DnsReply {
        // The record comes first, since the name leaves this machine whether or not an answer comes.
        self.audit_query(query, client, Outcome::Allowed, None, None);
        let error = match self.network.lookup_records(&query.name, query.record_type).await {
            Ok(reply) => return reply,
            Err(error) => error,
        };
        let limit = if let DestinationError::Limit(exceeded) = error { Some(exceeded.limit()) } else { None };
        self.audit_query(query, client, Outcome::Failed, Some(&error), limit);
        let attempt = format!("could not answer the {} query for {}", query.record_type, query.name);
        self.reporter.summary.add(&SummaryEntry { attempt, reason: error.to_string(), hint: None });
        DnsReply::ServerFailure
    }

    fn audit_query(
        &self,
        query: &RecordQuery,
        client: SocketAddr,
        outcome: Outcome,
        cause: Option<&dyn Display>,
        limit: Option<Limit>,
    ) {
        self.reporter.record(&Record {
            activity: Activity::DnsQuery { name: &query.name, record_type: query.record_type.into() },
            outcome,
            source: client,
            destination: None,
            programs: &[],
            rule: RuleInfo { entry: None, line: None, engine: "dns" },
            cause,
            limit,
        });
    }
}

/// Splits `_mongodb._tcp.db.example` into `_mongodb._tcp.` and `db.example` (RFC 2782).
fn split_service(name: &Host) -> Option<(&str, Host)> {
    let (service, rest) = name.as_str().split_once('.')?;
    let (protocol, domain) = rest.split_once('.')?;
    if !service.starts_with('_')
        || service.len() > MAX_SERVICE_LABEL_BYTES
        || !matches!(protocol, "_tcp" | "_udp" | "_tls")
    {
        return None;
    }
    Some((name.as_str().strip_suffix(domain)?, Host::parse(domain).ok()?))
}

//! SRV and TXT queries, the only ones that are passed on to this machine's name servers.
//!
//! A query carries text of the sandbox's choosing to whoever serves the domain. So it is passed on only for an allowed
//! name, and only a few times where the sandbox chooses a part of it. An answer allows nothing.

use std::fmt::Display;
use std::net::SocketAddr;

use weir_advisor::LOCAL_HOST;
use weir_audit::{Activity, Denial, Outcome, Record, Rule};
use weir_credentials::INFERENCE_HOST;
use weir_l7::Host;
use weir_l7::dns::{RecordType, Reply};
use weir_limits::egress::WILDCARD_QUERIES;
use weir_limits::{Exceeded, Limit};
use weir_net::Unreachable;
use weir_policy::{Listing, Policy};

use super::answers::{Match, Plan};
use crate::{Shared, lock};

/// The longest name of a service, with its underscore (RFC 6335, section 5.1).
const SERVICE_LABEL_BYTES: usize = 16;

/// Under a name that is listed exactly, these are always asked for. Any other service is text of the sandbox's choosing.
const USUAL_SERVICES: [&str; 6] =
    ["_mongodb._tcp.", "_kerberos._tcp.", "_kerberos._udp.", "_ldap._tcp.", "_grpclb._tcp.", "_xmpp-client._tcp."];

pub(super) struct RecordQuery {
    name: Host,
    kind: RecordType,
}

/// Why a query is not passed on.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Withheld {
    #[error("weir looks up only addresses, SRV and TXT records")]
    Type,
    #[error("the name is not in the policy")]
    NotListed,
    #[error("only an endpoint for every host covers the name, and that allows no query for records")]
    EveryHost,
    #[error("the name is not listed exactly, and such names have had their queries: {0}")]
    WildcardsSpent(Exceeded),
}

impl Shared {
    pub(super) fn plan_records(&self, asked: &Host, kind: RecordType, policy: &Policy, client: SocketAddr) -> Plan {
        let is_listed_whole = policy.listing(asked) == Some(Listing::Exact);
        let (service, domain) = split_service(asked).filter(|_| !is_listed_whole).unwrap_or(("", asked.clone()));
        // apt asks for these, and would then dial the target with the first name as its Host, which weir refuses.
        let is_web_service = matches!(service, "_http._tcp." | "_https._tcp.");
        if is_web_service || [INFERENCE_HOST, LOCAL_HOST].contains(&domain.as_str()) {
            return Plan::Reply(Reply::EMPTY);
        }

        let mut query = RecordQuery { name: asked.clone(), kind };
        let verdict = match self.find(&domain, policy) {
            Match::KeepSearching => return Plan::Reply(Reply::NoSuchName),
            _ if !matches!(kind, RecordType::SRV | RecordType::TXT) => Err(Withheld::Type),
            Match::Denied => Err(Withheld::NotListed),
            Match::Allowed(name, listing) => {
                let Ok(name) = Host::parse(&format!("{service}{name}")) else { return Plan::Reply(Reply::NoSuchName) };
                query.name = name;
                match listing {
                    Listing::Exact if service.is_empty() || USUAL_SERVICES.contains(&service) => Ok(()),
                    Listing::Pattern("**") => Err(Withheld::EveryHost),
                    Listing::Exact | Listing::Pattern(_) => self.count_wildcard_query(&query),
                }
            }
        };
        let Err(withheld) = verdict else { return Plan::Forward(query) };

        let limit = matches!(withheld, Withheld::WildcardsSpent(_)).then_some(WILDCARD_QUERIES);
        self.record_query(&query, client, Outcome::Denied, Some(&withheld), limit);
        let remedy = match withheld {
            Withheld::Type => None,
            Withheld::WildcardsSpent(_) => Some(format!("allow exactly {}, in the policy or with --allow", query.name)),
            _ => Some(format!("allow exactly {domain}, in the policy or with --allow")),
        };
        let attempt = format!("denied the {kind} query for {asked}");
        self.summary.add(&Denial { attempt, reason: withheld.to_string(), remedy });
        Plan::Reply(Reply::EMPTY)
    }

    /// Drivers repeat their query every minute, and a repeat tells the domain's servers nothing new, so it is free.
    fn count_wildcard_query(&self, query: &RecordQuery) -> Result<(), Withheld> {
        let mut asked = lock(&self.name_server.wildcard_questions);
        let question = (query.name.clone(), query.kind);
        if !asked.contains(&question) {
            self.limits.check(WILDCARD_QUERIES, asked.len() + 1).map_err(Withheld::WildcardsSpent)?;
            asked.insert(question);
            self.limits.level(WILDCARD_QUERIES, asked.len());
        }
        Ok(())
    }

    pub(super) async fn forward(&self, query: &RecordQuery, client: SocketAddr) -> Reply {
        // The record comes first, since the name leaves this machine whether or not an answer comes.
        self.record_query(query, client, Outcome::Allowed, None, None);
        let error = match self.network.records(&query.name, query.kind).await {
            Ok(reply) => return reply,
            Err(error) => error,
        };
        let limit = if let Unreachable::Limit(exceeded) = error { Some(exceeded.limit()) } else { None };
        self.record_query(query, client, Outcome::Failed, Some(&error), limit);
        let attempt = format!("could not answer the {} query for {}", query.kind, query.name);
        self.summary.add(&Denial { attempt, reason: error.to_string(), remedy: None });
        Reply::Failure
    }

    fn record_query(
        &self,
        query: &RecordQuery,
        client: SocketAddr,
        outcome: Outcome,
        cause: Option<&dyn Display>,
        limit: Option<Limit>,
    ) {
        self.record(&Record {
            activity: Activity::DnsQuery { name: &query.name, record_type: query.kind.into() },
            outcome,
            source: client,
            destination: None,
            programs: &[],
            rule: Rule { entry: None, line: None, engine: "dns" },
            cause,
            limit,
        });
    }
}

/// Splits `_mongodb._tcp.db.example` into `_mongodb._tcp.` and `db.example` (RFC 2782).
fn split_service(name: &Host) -> Option<(&str, Host)> {
    let (service, rest) = name.as_str().split_once('.')?;
    let (protocol, domain) = rest.split_once('.')?;
    if !service.starts_with('_') || service.len() > SERVICE_LABEL_BYTES || !matches!(protocol, "_tcp" | "_udp" | "_tls")
    {
        return None;
    }
    Some((name.as_str().strip_suffix(domain)?, Host::parse(domain).ok()?))
}

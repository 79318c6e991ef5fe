//! What a question is answered with. Every ordinary name gets a fake address, and no other server is asked for it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use weir_advisor::{POLICY_LOCAL_HOST, is_forbidden_host};
use weir_audit::SummaryEntry;
use weir_credentials::INFERENCE_HOST;
use weir_l7::Host;
use weir_l7::dns::{DnsQuestion, DnsReply, RecordType, SpecialUse};
use weir_limits::Deadline;
use weir_limits::egress::LOOKUP;
use weir_policy::{HostCoverage, Policy};

use super::NameServer;
use super::records::RecordQuery;
use crate::fake_ip::WildcardPattern;

/// How a question will be answered.
pub(super) enum AnswerPlan {
    /// At once.
    Reply(DnsReply),
    /// With this address, once the journal has it.
    Save(Ipv4Addr),
    /// With what this machine's name servers say.
    Forward(RecordQuery),
}

/// What the policy makes of a name that a client asks about, given this machine's search domains.
pub(super) enum NameMatch<'a> {
    /// It is an allowed name, or a short form of this one.
    Allowed(Host, HostCoverage<'a>),
    /// The client's resolver has appended a search domain, and will reach an allowed name if it goes on searching.
    KeepSearching,
    Denied,
}

impl NameServer {
    pub(super) async fn plan_answer(&self, question: &DnsQuestion, client: SocketAddr) -> AnswerPlan {
        self.ready.get_or_init(|| self.network.load_search_domains()).await;
        let generation = self.generations.current();
        let (name, policy) = (&question.name, &*generation.policy);

        // An operator who pins such a name, and allows it, has given it another meaning.
        let is_redefined = || self.network.is_pinned(name) && policy.lists_host(name);
        if let Some(special) = SpecialUse::of(name).filter(|_| !is_redefined()) {
            return AnswerPlan::Reply(match (special, question.record_type) {
                (SpecialUse::Loopback, RecordType::A) => DnsReply::address(Ipv4Addr::LOCALHOST),
                (SpecialUse::Loopback, RecordType::AAAA) => DnsReply::address(Ipv6Addr::LOCALHOST),
                (SpecialUse::Loopback, _) => DnsReply::EMPTY,
                (SpecialUse::Nonexistent, _) => DnsReply::NoSuchName,
            });
        }
        match question.record_type {
            RecordType::A => self.plan_address(name, policy),
            // Some resolvers end their search at an empty answer, so this must agree with the answer for A.
            RecordType::AAAA if matches!(self.match_name(name, policy), NameMatch::KeepSearching) => {
                AnswerPlan::Reply(DnsReply::NoSuchName)
            }
            // Clients ask for these along with A, and need none of them.
            RecordType::AAAA | RecordType::CNAME | RecordType::HTTPS | RecordType::SVCB => {
                AnswerPlan::Reply(DnsReply::EMPTY)
            }
            record_type => self.plan_records(name, record_type, policy, client),
        }
    }

    pub(super) async fn execute_plan(&self, plan: AnswerPlan, client: SocketAddr) -> DnsReply {
        match plan {
            AnswerPlan::Reply(reply) => reply,
            AnswerPlan::Forward(query) => self.forward_query(&query, client).await,
            AnswerPlan::Save(address) => {
                let cause = match Deadline::total(&self.limits, LOOKUP).run(self.fake_ips.save()).await {
                    Ok(Ok(())) => return DnsReply::address(address),
                    Ok(Err(error)) => error.to_string(),
                    Err(exceeded) => exceeded.to_string(),
                };
                let reason = format!("its address could not be saved in the state directory: {cause}");
                self.reporter.summary.add(&SummaryEntry {
                    attempt: "could not answer for a new name".into(),
                    reason,
                    hint: None,
                });
                DnsReply::ServerFailure
            }
        }
    }

    fn plan_address(&self, asked: &Host, policy: &Policy) -> AnswerPlan {
        let range = self.network.fake_ip_range();
        let (name, pattern): (Host, WildcardPattern) = match self.match_name(asked, policy) {
            NameMatch::Allowed(name, HostCoverage::Exact) => (name, None),
            NameMatch::Allowed(name, HostCoverage::Pattern(pattern)) => (name, Some(pattern.into())),
            NameMatch::KeepSearching => return AnswerPlan::Reply(DnsReply::NoSuchName),
            NameMatch::Denied => match self.advisor.mode().filter(|_| !is_forbidden_host(asked.as_str())) {
                // `--learn` and `--ask` may open any name, as a wildcard does.
                Some(mode) => (asked.clone(), Some(mode.flag().into())),
                None => {
                    return AnswerPlan::Reply(
                        self.fake_ips.assign_denied(asked, range).map_or(DnsReply::ServerFailure, DnsReply::address),
                    );
                }
            },
        };
        match self.fake_ips.assign_allowed(&name, &pattern, range) {
            Some(assigned) if assigned.is_unsaved => AnswerPlan::Save(assigned.address),
            Some(assigned) => AnswerPlan::Reply(DnsReply::address(assigned.address)),
            None => {
                self.reporter.summary.add(&SummaryEntry {
                    attempt: format!("could not answer for {}", pattern.as_deref().unwrap_or(name.as_str())),
                    reason: "it has used up its part of the range of fake addresses".into(),
                    hint: Some("set another `fake_ip_range` under [network] in the operator file".into()),
                });
                AnswerPlan::Reply(DnsReply::ServerFailure)
            }
        }
    }

    pub(super) fn match_name<'a>(&self, asked: &Host, policy: &'a Policy) -> NameMatch<'a> {
        if [INFERENCE_HOST, POLICY_LOCAL_HOST].contains(&asked.as_str()) {
            return NameMatch::Allowed(asked.clone(), HostCoverage::Exact);
        }
        if let Some(listing) = policy.host_coverage(asked) {
            return NameMatch::Allowed(asked.clone(), listing);
        }

        let domains = self.network.search_domains();
        let expand = |short: &str| {
            domains.iter().find_map(|domain| {
                let name = Host::parse(&format!("{short}.{domain}")).ok()?;
                let listing = policy.host_coverage(&name)?;
                // Otherwise `**.corp.example` would claim every name in the world.
                (listing == HostCoverage::Exact || !short.contains('.')).then_some(NameMatch::Allowed(name, listing))
            })
        };
        if let Some(found) = expand(asked.as_str()) {
            return found;
        }
        let is_allowed = |short: &str| {
            [INFERENCE_HOST, POLICY_LOCAL_HOST].contains(&short)
                || Host::parse(short).is_ok_and(|name| policy.lists_host(&name))
                || expand(short).is_some()
        };
        let mut short_forms =
            domains.iter().filter_map(|domain| asked.as_str().strip_suffix(domain.as_str())?.strip_suffix('.'));
        if short_forms.any(is_allowed) { NameMatch::KeepSearching } else { NameMatch::Denied }
    }
}

//! This module decides how a DNS question is answered. Every ordinary name gets a fake IP, whether
//! it is allowed or denied, and no other server is asked for its address.
//!
//! A fake IP is an address from a reserved range that only stands for the name. When the client
//! connects to it, the supervisor maps it back to the name and applies the policy.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use weir_advisor::is_forbidden_host;
use weir_audit::SummaryEntry;
use weir_l7::Host;
use weir_l7::dns::{DnsQuestion, DnsReply, RecordType, SpecialUse};
use weir_limits::Deadline;
use weir_limits::egress::LOOKUP;
use weir_policy::{HostCoverage, Policy};

use super::matching::{NameMatch, match_name};
use super::plan::AnswerPlan;
use super::server::NameServer;
use crate::fake_ip::WildcardPattern;

impl NameServer {
    /// Decides how to answer `question`. This waits only for the first query, which loads the
    /// search domains.
    pub(super) async fn plan_answer(
        &self,
        question: &DnsQuestion,
        client: SocketAddr,
    ) -> AnswerPlan {
        self.search_domains_loaded
            .get_or_init(|| self.network.load_search_domains())
            .await;
        let generation = self.generations.current();
        let policy = &*generation.policy;
        let name = &question.name;

        // An operator who both pins a name such as `app.localhost` to a fixed address and allows it
        // has given it another meaning.
        if let Some(special_use) = SpecialUse::of(name)
            && !(self.network.is_pinned(name) && policy.lists_host(name))
        {
            return AnswerPlan::Reply(special_use_reply(special_use, question.record_type));
        }

        match question.record_type {
            RecordType::A => self.plan_address(name, policy),
            // Fake IPs are IPv4 only. Some resolvers end their search at an empty answer, so where
            // the answer for A is NXDOMAIN, the one for AAAA must be too.
            RecordType::AAAA => match match_name(name, policy, &self.network.search_domains()) {
                NameMatch::KeepSearching => AnswerPlan::Reply(DnsReply::NoSuchName),
                NameMatch::Allowed(..) | NameMatch::Denied => AnswerPlan::Reply(DnsReply::EMPTY),
            },
            // Clients ask for these along with A, and can do without them.
            RecordType::CNAME | RecordType::HTTPS | RecordType::SVCB => {
                AnswerPlan::Reply(DnsReply::EMPTY)
            }
            record_type => self.plan_records(name, record_type, policy, client),
        }
    }

    /// Does whatever `plan` has to wait for, and returns the reply.
    pub(super) async fn execute_plan(&self, plan: AnswerPlan, client: SocketAddr) -> DnsReply {
        match plan {
            AnswerPlan::Reply(reply) => reply,
            AnswerPlan::Forward(query) => self.forward_query(&query, client).await,
            AnswerPlan::Save(address) => self.save_and_reply(address).await,
        }
    }

    fn plan_address(&self, name: &Host, policy: &Policy) -> AnswerPlan {
        match match_name(name, policy, &self.network.search_domains()) {
            NameMatch::Allowed(allowed, HostCoverage::Exact) => self.plan_allowed(&allowed, None),
            NameMatch::Allowed(allowed, HostCoverage::Pattern(pattern)) => {
                self.plan_allowed(&allowed, Some(pattern.into()))
            }
            NameMatch::KeepSearching => AnswerPlan::Reply(DnsReply::NoSuchName),
            NameMatch::Denied => match self.advisor.mode() {
                // `--learn` and `--ask` may come to allow any name, so the flag counts as a
                // wildcard.
                Some(mode) if !is_forbidden_host(name.as_str()) => {
                    self.plan_allowed(name, Some(mode.flag().into()))
                }
                _ => self.plan_denied(name),
            },
        }
    }

    /// Plans the answer for an allowed name. `pattern` is the wildcard that allows it, or `None` if
    /// it is listed exactly.
    fn plan_allowed(&self, name: &Host, pattern: WildcardPattern) -> AnswerPlan {
        match self
            .fake_ips
            .assign_allowed(name, &pattern, self.network.fake_ip_range())
        {
            Some(assigned) if assigned.is_unsaved => AnswerPlan::Save(assigned.address),
            Some(assigned) => AnswerPlan::Reply(DnsReply::address(assigned.address)),
            None => {
                self.reporter.summary.add(&SummaryEntry {
                    attempt: format!(
                        "could not answer for {}",
                        pattern.as_deref().unwrap_or(name.as_str())
                    ),
                    reason: "it has used up its part of the range of fake addresses".into(),
                    hint: Some(
                        "set another `fake_ip_range` under [network] in the operator file".into(),
                    ),
                });
                AnswerPlan::Reply(DnsReply::ServerFailure)
            }
        }
    }

    fn plan_denied(&self, name: &Host) -> AnswerPlan {
        match self
            .fake_ips
            .assign_denied(name, self.network.fake_ip_range())
        {
            Some(address) => AnswerPlan::Reply(DnsReply::address(address)),
            None => AnswerPlan::Reply(DnsReply::ServerFailure),
        }
    }

    /// Saves the table before a client learns of a new `address`, which a restart could otherwise
    /// give to another name.
    async fn save_and_reply(&self, address: Ipv4Addr) -> DnsReply {
        let cause = match Deadline::total(&self.limits, LOOKUP)
            .run(self.fake_ips.save())
            .await
        {
            Ok(Ok(())) => return DnsReply::address(address),
            Ok(Err(error)) => error.to_string(),
            Err(exceeded) => exceeded.to_string(),
        };
        self.reporter.summary.add(&SummaryEntry {
            attempt: "could not answer for a new name".into(),
            reason: format!("its address could not be saved in the state directory: {cause}"),
            hint: None,
        });
        DnsReply::ServerFailure
    }
}

/// Returns the fixed answer for a name such as `localhost`, whose loopback is the sandbox's own.
fn special_use_reply(special_use: SpecialUse, record_type: RecordType) -> DnsReply {
    match (special_use, record_type) {
        (SpecialUse::Loopback, RecordType::A) => DnsReply::address(Ipv4Addr::LOCALHOST),
        (SpecialUse::Loopback, RecordType::AAAA) => DnsReply::address(Ipv6Addr::LOCALHOST),
        (SpecialUse::Loopback, _) => DnsReply::EMPTY,
        (SpecialUse::Nonexistent, _) => DnsReply::NoSuchName,
    }
}

//! What a question is answered with. Every ordinary name gets a fake address, and no other server is asked for it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use weir_advisor::{LOCAL_HOST, is_off_limits};
use weir_audit::Denial;
use weir_credentials::INFERENCE_HOST;
use weir_l7::Host;
use weir_l7::dns::{Question, RecordType, Reply, SpecialUse};
use weir_limits::Deadline;
use weir_limits::egress::LOOKUP;
use weir_policy::{Listing, Policy};

use super::records::RecordQuery;
use crate::Shared;
use crate::stand_ins::Pattern;

/// How a question will be answered.
pub(super) enum Plan {
    /// At once.
    Reply(Reply),
    /// With this address, once the journal has it.
    Save(Ipv4Addr),
    /// With what this machine's name servers say.
    Forward(RecordQuery),
}

/// What the policy makes of a name that a client asks about, given this machine's search domains.
pub(super) enum Match<'a> {
    /// It is an allowed name, or a short form of this one.
    Allowed(Host, Listing<'a>),
    /// The client's resolver has appended a search domain, and will reach an allowed name if it goes on searching.
    KeepSearching,
    Denied,
}

impl Shared {
    pub(super) async fn plan(&self, question: &Question, client: SocketAddr) -> Plan {
        self.name_server.ready.get_or_init(|| self.network.load_search_domains()).await;
        let generation = self.generation();
        let (name, policy) = (&question.name, &*generation.policy);

        // An operator who pins such a name, and allows it, has given it another meaning.
        let is_redefined = || self.network.is_pinned(name) && policy.names(name);
        if let Some(special) = SpecialUse::of(name).filter(|_| !is_redefined()) {
            return Plan::Reply(match (special, question.kind) {
                (SpecialUse::Loopback, RecordType::A) => Reply::address(Ipv4Addr::LOCALHOST),
                (SpecialUse::Loopback, RecordType::AAAA) => Reply::address(Ipv6Addr::LOCALHOST),
                (SpecialUse::Loopback, _) => Reply::EMPTY,
                (SpecialUse::Nonexistent, _) => Reply::NoSuchName,
            });
        }
        match question.kind {
            RecordType::A => self.plan_address(name, policy),
            // Some resolvers end their search at an empty answer, so this must agree with the answer for A.
            RecordType::AAAA if matches!(self.find(name, policy), Match::KeepSearching) => {
                Plan::Reply(Reply::NoSuchName)
            }
            // Clients ask for these along with A, and need none of them.
            RecordType::AAAA | RecordType::CNAME | RecordType::HTTPS | RecordType::SVCB => Plan::Reply(Reply::EMPTY),
            kind => self.plan_records(name, kind, policy, client),
        }
    }

    pub(super) async fn carry_out(&self, plan: Plan, client: SocketAddr) -> Reply {
        match plan {
            Plan::Reply(reply) => reply,
            Plan::Forward(query) => self.forward(&query, client).await,
            Plan::Save(address) => {
                let cause = match Deadline::total(&self.limits, LOOKUP).run(self.stand_ins.save()).await {
                    Ok(Ok(())) => return Reply::address(address),
                    Ok(Err(error)) => error.to_string(),
                    Err(exceeded) => exceeded.to_string(),
                };
                let reason = format!("its address could not be saved in the state directory: {cause}");
                self.summary.add(&Denial { attempt: "could not answer for a new name".into(), reason, remedy: None });
                Reply::Failure
            }
        }
    }

    fn plan_address(&self, asked: &Host, policy: &Policy) -> Plan {
        let range = self.network.fake_ip_range();
        let (name, pattern): (Host, Pattern) = match self.find(asked, policy) {
            Match::Allowed(name, Listing::Exact) => (name, None),
            Match::Allowed(name, Listing::Pattern(pattern)) => (name, Some(pattern.into())),
            Match::KeepSearching => return Plan::Reply(Reply::NoSuchName),
            Match::Denied => match self.advisor.mode().filter(|_| !is_off_limits(asked.as_str())) {
                // `--learn` and `--ask` may open any name, as a wildcard does.
                Some(mode) => (asked.clone(), Some(mode.flag().into())),
                None => return Plan::Reply(self.stand_ins.denied(asked, range).map_or(Reply::Failure, Reply::address)),
            },
        };
        match self.stand_ins.allowed(&name, &pattern, range) {
            Some(assigned) if assigned.is_unsaved => Plan::Save(assigned.address),
            Some(assigned) => Plan::Reply(Reply::address(assigned.address)),
            None => {
                self.summary.add(&Denial {
                    attempt: format!("could not answer for {}", pattern.as_deref().unwrap_or(name.as_str())),
                    reason: "it has used up its part of the range of fake addresses".into(),
                    remedy: Some("set another `fake_ip_range` under [network] in the operator file".into()),
                });
                Plan::Reply(Reply::Failure)
            }
        }
    }

    pub(super) fn find<'a>(&self, asked: &Host, policy: &'a Policy) -> Match<'a> {
        if [INFERENCE_HOST, LOCAL_HOST].contains(&asked.as_str()) {
            return Match::Allowed(asked.clone(), Listing::Exact);
        }
        if let Some(listing) = policy.listing(asked) {
            return Match::Allowed(asked.clone(), listing);
        }

        let domains = self.network.search_domains();
        let expand = |short: &str| {
            domains.iter().find_map(|domain| {
                let name = Host::parse(&format!("{short}.{domain}")).ok()?;
                let listing = policy.listing(&name)?;
                // Otherwise `**.corp.example` would claim every name in the world.
                (listing == Listing::Exact || !short.contains('.')).then_some(Match::Allowed(name, listing))
            })
        };
        if let Some(found) = expand(asked.as_str()) {
            return found;
        }
        let is_allowed = |short: &str| {
            [INFERENCE_HOST, LOCAL_HOST].contains(&short)
                || Host::parse(short).is_ok_and(|name| policy.names(&name))
                || expand(short).is_some()
        };
        let mut short_forms =
            domains.iter().filter_map(|domain| asked.as_str().strip_suffix(domain.as_str())?.strip_suffix('.'));
        if short_forms.any(is_allowed) { Match::KeepSearching } else { Match::Denied }
    }
}

//! What an addition to a policy means, in plain words, and what about it deserves a second look.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weir_l7::Host;
use weir_net::AddressClass;
use weir_policy::hosts_overlap;
use weir_text::escape_to_ascii;

use crate::draft::{ANY_PROGRAM, EndpointDraft, RuleDraft};
use crate::edit::AmendedPolicy;

/// What the operator has set, beside the policy, that bears on an addition.
#[derive(Clone, Debug, Default)]
pub struct OperatorContext {
    /// Each attached provider, with a pattern of the hosts that its credentials go to.
    pub credentials: Vec<(String, String)>,
    /// `[network.hosts]`.
    pub pins: Vec<(Host, IpAddr)>,
}

/// The difference that an addition makes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeReview {
    /// Who may then do what: a line for each endpoint, and an indented one for each rule.
    pub changes: Vec<String>,
    /// New reach for a credential or to an internal address, and whatever allows more than it seems to.
    pub flags: Vec<String>,
    /// The lines that the policy would gain.
    pub added: String,
    /// Why it can't be added to the policy as that is now.
    pub problem: Option<String>,
}

impl ChangeReview {
    /// What `amended` gained, in plain words.
    pub fn new(amended: &AmendedPolicy, surroundings: &OperatorContext) -> Self {
        let programs: Vec<_> = amended.entry.binaries.iter().map(|path| program(path)).collect();
        let mut changes = Vec::new();
        for endpoint in &amended.entry.endpoints {
            changes.push(format!("{} may reach {}, to", programs.join(" and "), endpoint.place()));
            changes.extend(endpoint.rights().iter().map(|right| format!("  {right}")));
            changes.extend(endpoint.deny_rules.iter().map(|rule| format!("  but never {}", rule.words())));
        }
        let changes = changes.iter().map(|line| escape_to_ascii(line)).collect();
        Self { changes, flags: flags(amended, surroundings), added: amended.added.clone(), problem: None }
    }
}

pub(crate) fn program(path: &str) -> String {
    match path {
        ANY_PROGRAM | "**" => "any program".into(),
        _ if path.contains('*') => format!("any program that matches {}", escape_to_ascii(path)),
        _ => escape_to_ascii(path),
    }
}

pub(crate) fn flags(amended: &AmendedPolicy, surroundings: &OperatorContext) -> Vec<String> {
    let mut flags = Vec::new();
    for endpoint in &amended.entry.endpoints {
        let (host, mut flag) = (&endpoint.host, |text: String| flags.push(escape_to_ascii(&text)));
        for (provider, _) in surroundings.credentials.iter().filter(|(_, hosts)| hosts_overlap(hosts, host)) {
            flag(format!("new reach for a credential: requests to {host} can carry that of {provider}"));
        }
        if endpoint.more.iter().any(|(key, _)| key == "credential_binding" || key == "credential_signing") {
            flag(format!("new reach for a credential: the policy has weir add one to requests to {host}"));
        }
        if Host::parse(host)
            .ok()
            .and_then(|host| host.ip())
            .is_some_and(|ip| AddressClass::of(ip) != AddressClass::Public)
        {
            flag(format!("new reach to an internal address: {host}"));
        }
        for range in endpoint.allowed_ips.iter().filter(|range| !is_public(range)) {
            flag(format!("new reach to an internal address: {host} may be anywhere in {range}"));
        }
        let pins = surroundings.pins.iter().filter(|(_, address)| AddressClass::of(*address) != AddressClass::Public);
        for (name, address) in pins.filter(|(name, _)| hosts_overlap(name.as_str(), host)) {
            flag(format!("new reach to an internal address: the operator file pins {name} to {address}"));
        }
        if host.contains('*') {
            flag(format!("{host} is a pattern, and covers hosts that others may own"));
        }
        if !endpoint.is_inspected() {
            flag(format!("no rule judges what is sent to {host}"));
        } else if endpoint.enforcement != "enforce" {
            flag(format!("the rules for {host} are only audited: whatever breaks them goes through too"));
        }
    }
    let narrowed = amended.narrowed.iter().map(|host| escape_to_ascii(host));
    flags.extend(narrowed.map(|host| format!("{host} had no rules, so these programs may lose other requests to it")));
    let mut seen = std::collections::HashSet::new();
    flags.retain(|flag| seen.insert(flag.clone()));
    flags
}

pub(crate) fn range(text: &str) -> Option<IpNet> {
    text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from)).ok()
}

/// Only a small range is known by its ends.
fn is_public(text: &str) -> bool {
    range(text).is_some_and(|range| {
        range.prefix_len() >= 24
            && [range.network(), range.broadcast()].map(AddressClass::of) == [AddressClass::Public; 2]
    })
}

impl EndpointDraft {
    pub(crate) fn place(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(ToString::to_string).collect();
        format!("{}:{}{}", self.host, ports.join(","), self.path)
    }

    fn rights(&self) -> Vec<String> {
        let preset = match (&*self.protocol, &*self.access) {
            _ if self.is_tunnel() => "send anything, unseen by weir",
            ("", _) => "send anything",
            (_, "") => return self.rules.iter().map(RuleDraft::words).collect(),
            (_, "full") => "send any request",
            ("graphql", "read-only") => "run any query",
            ("graphql", _) => "run any query or mutation",
            ("websocket", "read-only") => "open a WebSocket on any path, and send no text",
            ("websocket", _) => "open a WebSocket on any path, and send any text",
            (_, "read-only") => "send GET, HEAD and OPTIONS for any path",
            _ => "send GET, HEAD, OPTIONS, POST, PUT and PATCH for any path",
        };
        vec![preset.into()]
    }
}

impl RuleDraft {
    /// Such as `call the tool search`.
    pub(crate) fn words(&self) -> String {
        let method = if matches!(&*self.method, "" | "*") { "any method" } else { &self.method };
        match (&*self.path, &*self.operation_type) {
            _ if !self.tool.is_empty() => format!("call the tool {}", self.tool),
            ("", "") if !self.command.is_empty() => format!("run {}", self.command),
            ("", "") if self.method == "tools/call" => "call any tool".into(),
            ("", "") => format!("use {method}"),
            ("/**" | "**", _) => format!("send {method} for any path"),
            (path, "") if path.contains(['*', '?', '[', '{']) => format!("send {method} for any path like {path}"),
            (path, "") => format!("send {method} {path}"),
            (_, kind) => format!("run a {kind} of {}", self.fields.join(", ")),
        }
    }
}

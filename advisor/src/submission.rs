//! Reading what an agent proposes, and refusing what nobody may approve.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;
use weir_l7::Host;
use weir_net::{AddressClass, HOST_LOOPBACK_NAME};
use weir_policy::{AllowFlag, hosts_overlap};

use crate::draft::{EndpointDraft, EntryDraft, RuleDraft};
use crate::learn::key;
use crate::review::range;
use crate::text::clipped;

const INTENT_COLUMNS: usize = 1000;

/// The body of `POST /v1/proposals`.
pub struct Submission {
    /// The agent's own words.
    pub intent: String,
    /// One for each operation.
    pub entries: Vec<EntryDraft>,
}

// OpenShell's names, in both of the spellings that protobuf's JSON has. Other keys are dropped, as they are there.
#[derive(Deserialize)]
struct Body {
    #[serde(default, alias = "intentSummary")]
    intent_summary: String,
    operations: Vec<Operation>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Operation {
    #[serde(rename = "addRule", alias = "add_rule")]
    add_rule: AddRule,
}

#[derive(Deserialize)]
struct AddRule {
    #[serde(default, rename = "ruleName", alias = "rule_name")]
    rule_name: String,
    rule: Named,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default)]
    name: String,
    endpoints: Vec<Wanted>,
    #[serde(default)]
    binaries: Vec<Binary>,
}

#[derive(Deserialize)]
struct Binary {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wanted {
    host: String,
    port: u16,
    ports: Vec<u16>,
    path: String,
    protocol: String,
    tls: String,
    enforcement: String,
    access: String,
    #[serde(alias = "allowedIps")]
    allowed_ips: Vec<String>,
    #[serde(alias = "allowEncodedSlash")]
    allow_encoded_slash: bool,
    rules: Vec<Allowing>,
    #[serde(alias = "denyRules")]
    deny_rules: Vec<Matching>,
}

#[derive(Deserialize)]
struct Allowing {
    allow: Matching,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Matching {
    method: String,
    path: String,
    command: String,
    tool: String,
}

impl Submission {
    /// A rule that names no `binaries` is for `proposer`.
    pub fn parse(body: &[u8], proposer: &str) -> Result<Self, String> {
        let body: Body = serde_json::from_slice(body).map_err(|error| clipped(&error.to_string(), 300))?;
        if body.operations.is_empty() {
            return Err("`operations` is empty".into());
        }
        let entries = body.operations.into_iter().map(|operation| operation.add_rule.entry(proposer));
        Ok(Self { intent: clipped(&body.intent_summary, INTENT_COLUMNS), entries: entries.collect::<Result<_, _>>()? })
    }
}

impl AddRule {
    fn entry(self, proposer: &str) -> Result<EntryDraft, String> {
        let Self { rule_name, rule: Named { name, endpoints, binaries } } = self;
        let name = [rule_name, name].into_iter().find(|name| !name.trim().is_empty());
        let name = key(&name.ok_or("`addRule` needs `ruleName` or `rule.name`")?);
        if endpoints.is_empty() {
            return Err("`rule.endpoints` is empty".into());
        }
        let mut binaries: Vec<_> = binaries.into_iter().map(|binary| binary.path).collect();
        if binaries.is_empty() {
            binaries.push(proposer.into());
        }
        let endpoints = endpoints.into_iter().map(Wanted::endpoint).collect::<Result<_, _>>()?;
        Ok(EntryDraft { name, binaries, endpoints, extends: None })
    }
}

impl Wanted {
    fn endpoint(self) -> Result<EndpointDraft, String> {
        let word = |text: &str| text.trim().to_ascii_lowercase();
        let rule = |Matching { method, path, command, tool }| RuleDraft {
            method,
            path,
            command,
            tool,
            ..RuleDraft::default()
        };
        let mut endpoint = EndpointDraft {
            host: Host::parse(self.host.trim()).map_or_else(|_| word(&self.host), |host| host.to_string()),
            ports: if self.ports.is_empty() { vec![self.port] } else { self.ports },
            path: self.path,
            protocol: word(&self.protocol),
            tls: Some(word(&self.tls)).filter(|tls| tls == "skip").unwrap_or_default(),
            enforcement: word(&self.enforcement),
            access: word(&self.access),
            allowed_ips: self.allowed_ips,
            allow_encoded_slash: self.allow_encoded_slash,
            proposed: true,
            rules: self.rules.into_iter().map(|allowing| rule(allowing.allow)).collect(),
            deny_rules: self.deny_rules.into_iter().map(rule).collect(),
            more: Vec::new(),
        };
        if endpoint.host.is_empty() || endpoint.ports.contains(&0) {
            return Err("an endpoint needs `host`, and `port` or `ports`".into());
        }
        if endpoint.rules.iter().any(|rule| rule.path.contains('?')) {
            return Err("the `path` of a rule holds no query".into());
        }
        // Left out, these two would make rules that look strict allow everything.
        let has_rules = !(endpoint.rules.is_empty() && endpoint.deny_rules.is_empty() && endpoint.access.is_empty());
        if endpoint.protocol.is_empty() && has_rules {
            endpoint.protocol = "rest".into();
        }
        if endpoint.enforcement.is_empty() && endpoint.is_inspected() {
            endpoint.enforcement = "enforce".into();
        }
        Ok(endpoint)
    }
}

impl EntryDraft {
    /// Refuses a proposal that names this machine's loopback or a blocked address, or that could never apply.
    pub fn validate_proposal(&self) -> Result<(), String> {
        if let Some(path) = self.binaries.iter().find(|path| !path.starts_with(['/', '*'])) {
            return Err(format!("a program is known by its absolute path, which {} is not", clipped(path, 100)));
        }
        for EndpointDraft { host, allowed_ips, access, proposed, .. } in &self.endpoints {
            let shown = clipped(host, 300);
            if is_forbidden_host(host) {
                return Err(format!(
                    "{shown} is this machine's loopback or a blocked address, which no proposal opens"
                ));
            }
            format!("{host}:1").parse::<AllowFlag>().map_err(|error| format!("{shown} is not a host: {error}"))?;
            if let Some(text) = allowed_ips.iter().find(|text| !is_open(text)) {
                let text = clipped(text, 100);
                return Err(format!("{text} is no range of addresses, or takes in loopback or blocked ones"));
            }
            if !["", "read-only", "read-write", "full"].contains(&access.as_str()) {
                return Err("`access` is read-only, read-write or full".into());
            }
            if !proposed {
                return Err("each endpoint of a proposal has `proposed: true`".into());
            }
        }
        Ok(())
    }
}

/// Whether only a person who writes the policy may open this host or pattern, if anyone may.
pub fn is_forbidden_host(host: &str) -> bool {
    let literal = Host::parse(host).ok().and_then(|host| host.ip());
    literal.is_some_and(is_closed)
        || host == "localhost"
        || host.ends_with(".localhost")
        || hosts_overlap(host, HOST_LOOPBACK_NAME)
}

fn is_closed(address: IpAddr) -> bool {
    matches!(AddressClass::of(address), AddressClass::Loopback | AddressClass::Blocked)
}

fn is_open(text: &str) -> bool {
    let closed: [IpAddr; 3] =
        [Ipv4Addr::LOCALHOST.into(), Ipv4Addr::new(169, 254, 0, 0).into(), Ipv6Addr::LOCALHOST.into()];
    range(text).is_some_and(|range| {
        !is_closed(range.network()) && !is_closed(range.broadcast()) && !closed.iter().any(|ip| range.contains(ip))
    })
}

//! What is to be added to a policy, whether it was learnt, asked about or proposed.

use serde::{Deserialize, Serialize};

use crate::yaml_value::Item;

/// The `binaries` pattern for every program.
pub(crate) const ANY_PROGRAM: &str = "/**";

/// One entry of `network_policies`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryDraft {
    /// Its key. A number is added if the policy has that key already.
    pub name: String,
    /// The programs that it is for.
    pub binaries: Vec<String>,
    /// What they may reach.
    pub endpoints: Vec<EndpointDraft>,
    /// The entry whose rules fell short. Its endpoint takes the new rules, if that gives them to no other destination.
    #[serde(skip)]
    pub(crate) extends: Option<String>,
}

/// An endpoint, with the keys that it has in a policy. An empty text is a key that is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "docs/policy.md describes each key")]
pub struct EndpointDraft {
    pub host: String,
    pub ports: Vec<u16>,
    pub path: String,
    pub protocol: String,
    pub tls: String,
    pub enforcement: String,
    pub access: String,
    pub allowed_ips: Vec<String>,
    pub allow_encoded_slash: bool,
    pub proposed: bool,
    pub rules: Vec<RuleDraft>,
    pub deny_rules: Vec<RuleDraft>,
    /// Body sizes, and settings that it must share with an endpoint that it overlaps.
    #[serde(skip)]
    pub(crate) more: Vec<(String, Item)>,
}

/// An allow rule or a deny rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "docs/policy.md and docs/protocols.md describe each key")]
pub struct RuleDraft {
    pub method: String,
    pub path: String,
    pub command: String,
    pub tool: String,
    pub operation_type: String,
    pub operation_name: String,
    pub fields: Vec<String>,
}

impl EntryDraft {
    /// How much of it there is to read.
    pub(crate) fn parts(&self) -> usize {
        let parts =
            |one: &EndpointDraft| one.ports.len() + one.allowed_ips.len() + one.rules.len() + one.deny_rules.len();
        self.binaries.len() + self.endpoints.iter().map(parts).sum::<usize>()
    }

    pub(crate) fn item(&self) -> Item {
        let binaries = self.binaries.iter().map(|path| Item::pair("path", Item::Text(path.clone())));
        Item::Map(vec![
            ("binaries".into(), Item::List(binaries.collect())),
            ("endpoints".into(), Item::List(self.endpoints.iter().map(EndpointDraft::item).collect())),
        ])
    }
}

impl EndpointDraft {
    /// Whether it is relayed unseen.
    pub(crate) fn is_tunnel(&self) -> bool {
        self.tls == "skip" || self.protocol == "tcp"
    }

    pub(crate) fn is_inspected(&self) -> bool {
        !self.protocol.is_empty() && !self.is_tunnel()
    }

    fn item(&self) -> Item {
        let mut pairs = filled([("host", &self.host)]);
        let mut ports: Vec<_> = self.ports.iter().map(|port| Item::Bare(port.to_string())).collect();
        pairs.push(if ports.len() == 1 {
            ("port".into(), ports.remove(0))
        } else {
            ("ports".into(), Item::List(ports))
        });
        pairs.extend(filled([
            ("path", &self.path),
            ("protocol", &self.protocol),
            ("tls", &self.tls),
            ("enforcement", &self.enforcement),
            ("access", &self.access),
        ]));
        for (key, is_set) in [("allow_encoded_slash", self.allow_encoded_slash), ("proposed", self.proposed)] {
            pairs.extend(is_set.then(|| (key.into(), Item::Bare("true".into()))));
        }
        pairs.extend(self.more.iter().cloned());
        let lists = [
            ("allowed_ips", Item::texts(&self.allowed_ips)),
            ("rules", Item::List(self.rules.iter().map(RuleDraft::allow).collect())),
            ("deny_rules", Item::List(self.deny_rules.iter().map(RuleDraft::item).collect())),
        ];
        let lists = lists.into_iter().filter(|(_, list)| *list != Item::List(Vec::new()));
        pairs.extend(lists.map(|(key, list)| (key.into(), list)));
        Item::Map(pairs)
    }
}

impl RuleDraft {
    pub(crate) fn request(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: path.into(), ..Self::default() }
    }

    /// As an item of `rules`.
    pub(crate) fn allow(&self) -> Item {
        Item::pair("allow", self.item())
    }

    fn item(&self) -> Item {
        let mut pairs = filled([
            ("method", &self.method),
            ("path", &self.path),
            ("command", &self.command),
            ("tool", &self.tool),
            ("operation_type", &self.operation_type),
            ("operation_name", &self.operation_name),
        ]);
        pairs.extend((!self.fields.is_empty()).then(|| ("fields".into(), Item::texts(&self.fields))));
        Item::Map(pairs)
    }
}

fn filled<const N: usize>(pairs: [(&str, &String); N]) -> Vec<(String, Item)> {
    let filled = pairs.into_iter().filter(|(_, text)| !text.is_empty());
    filled.map(|(key, text)| (key.into(), Item::Text(text.clone()))).collect()
}

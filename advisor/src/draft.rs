//! A draft is a policy entry that has not been added to the policy yet.
//!
//! An entry is one key of `network_policies`: a list of programs, and the endpoints (hosts with
//! their rules) that those programs may reach. Drafts come from traffic seen under `--learn` or
//! `--ask`, and from the proposals of the AI agent in the sandbox. They are serialized as part of a
//! proposal, so their field names are a stored format.

use serde::{Deserialize, Serialize};

use crate::yaml_value::YamlValue;

/// This `binaries` pattern matches every program.
pub(crate) const ANY_PROGRAM: &str = "/**";

const MAX_ENTRY_KEY_CHARS: usize = 64;

/// A new entry for `network_policies`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryDraft {
    /// Gives the entry's key. A number is appended if the policy already has that key.
    pub name: String,
    /// Lists the programs that the entry applies to.
    pub binaries: Vec<String>,
    /// Lists the destinations that those programs may reach.
    pub endpoints: Vec<EndpointDraft>,
    /// Names the existing entry that allowed the connection but had no rule for the request. The
    /// new rules are added to that entry's endpoint, unless they would then apply to other
    /// destinations too.
    #[serde(skip)]
    pub(crate) extends: Option<String>,
}

/// A new endpoint. The fields have the names of a policy's keys, and an empty field is omitted from
/// the policy.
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
    /// Marks an endpoint that an agent proposed. Its host is then not allowed to resolve to an
    /// internal address.
    pub proposed: bool,
    pub rules: Vec<RuleDraft>,
    pub deny_rules: Vec<RuleDraft>,
    /// Holds body size limits, and the settings inherited from an endpoint that this one overlaps.
    #[serde(skip)]
    pub(crate) extra_settings: Vec<(String, YamlValue)>,
}

/// A new allow rule or deny rule. An empty field is omitted from the policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[expect(
    missing_docs,
    reason = "docs/policy.md and docs/protocols.md describe each key"
)]
pub struct RuleDraft {
    pub method: String,
    pub path: String,
    pub command: String,
    pub tool: String,
    pub operation_type: String,
    pub operation_name: String,
    pub fields: Vec<String>,
}

/// Derives a key for `network_policies` from `name`. The key never starts with `_` or `-`, as the
/// reserved keys do.
pub(crate) fn entry_key(name: &str) -> String {
    let sanitize = |c: char| {
        if c.is_ascii_alphanumeric() || c == '-' {
            c
        } else {
            '_'
        }
    };
    let sanitized: String = name
        .chars()
        .take(MAX_ENTRY_KEY_CHARS)
        .map(sanitize)
        .collect();
    match sanitized.trim_matches(['_', '-']) {
        "" => "entry".into(),
        key => key.into(),
    }
}

impl EntryDraft {
    /// Counts the programs, ports, address ranges and rules, as a measure of how much a reviewer
    /// has to read.
    pub(crate) fn part_count(&self) -> usize {
        let endpoint_parts = |endpoint: &EndpointDraft| {
            endpoint.ports.len()
                + endpoint.allowed_ips.len()
                + endpoint.rules.len()
                + endpoint.deny_rules.len()
        };
        self.binaries.len() + self.endpoints.iter().map(endpoint_parts).sum::<usize>()
    }

    /// Returns a copy of the entry that has these endpoints instead of its own.
    pub(crate) fn with_endpoints(&self, endpoints: Vec<EndpointDraft>) -> Self {
        Self {
            name: self.name.clone(),
            binaries: self.binaries.clone(),
            endpoints,
            extends: self.extends.clone(),
        }
    }

    /// Returns the YAML that goes under the entry's key.
    pub(crate) fn to_yaml(&self) -> YamlValue {
        let binaries = self
            .binaries
            .iter()
            .map(|path| YamlValue::pair("path", YamlValue::String(path.clone())));
        let endpoints = self.endpoints.iter().map(EndpointDraft::to_yaml);
        YamlValue::Map(vec![
            ("binaries".into(), YamlValue::List(binaries.collect())),
            ("endpoints".into(), YamlValue::List(endpoints.collect())),
        ])
    }
}

impl EndpointDraft {
    /// Returns whether connections to the endpoint are relayed without being parsed.
    pub(crate) fn is_tunnel(&self) -> bool {
        self.tls == "skip" || self.protocol == "tcp"
    }

    /// Returns whether rules apply to the endpoint's requests.
    pub(crate) fn is_inspected(&self) -> bool {
        !self.protocol.is_empty() && !self.is_tunnel()
    }

    /// Formats the host, ports and path, such as `api.test:443,8443/v1`.
    pub(crate) fn destination(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(ToString::to_string).collect();
        format!("{}:{}{}", self.host, ports.join(","), self.path)
    }

    fn to_yaml(&self) -> YamlValue {
        let mut map = MapBuilder::default();
        map.add_string("host", &self.host);
        let port_to_yaml = |port: &u16| YamlValue::Literal(port.to_string());
        match &self.ports[..] {
            [port] => map.add("port", port_to_yaml(port)),
            ports => map.add(
                "ports",
                YamlValue::List(ports.iter().map(port_to_yaml).collect()),
            ),
        }
        map.add_string("path", &self.path);
        map.add_string("protocol", &self.protocol);
        map.add_string("tls", &self.tls);
        map.add_string("enforcement", &self.enforcement);
        map.add_string("access", &self.access);
        map.add_flag("allow_encoded_slash", self.allow_encoded_slash);
        map.add_flag("proposed", self.proposed);
        map.pairs.extend(self.extra_settings.iter().cloned());
        map.add_unless_empty("allowed_ips", YamlValue::strings(&self.allowed_ips));
        map.add_unless_empty("rules", allow_rules_to_yaml(&self.rules));
        map.add_unless_empty(
            "deny_rules",
            YamlValue::List(self.deny_rules.iter().map(RuleDraft::to_yaml).collect()),
        );
        YamlValue::Map(map.pairs)
    }
}

/// Returns the list that goes under `rules`, in which each rule is wrapped in `allow`.
pub(crate) fn allow_rules_to_yaml(rules: &[RuleDraft]) -> YamlValue {
    YamlValue::List(
        rules
            .iter()
            .map(|rule| YamlValue::pair("allow", rule.to_yaml()))
            .collect(),
    )
}

impl RuleDraft {
    /// Creates a rule on an HTTP method and a path.
    pub(crate) fn request(method: &str, path: &str) -> Self {
        Self {
            method: method.into(),
            path: path.into(),
            ..Self::default()
        }
    }

    /// Creates a rule on a JSON-RPC or MCP method.
    pub(crate) fn call(method: &str) -> Self {
        Self::request(method, "")
    }

    /// Returns how much the rule counts towards limits: one for each GraphQL root field, and at
    /// least one.
    pub(crate) fn name_count(&self) -> usize {
        self.fields.len().max(1)
    }

    /// Describes what the rule matches, such as `call the tool search`.
    pub(crate) fn describe(&self) -> String {
        if !self.tool.is_empty() {
            return format!("call the tool {}", self.tool);
        }
        let method = if matches!(&*self.method, "" | "*") {
            "any method"
        } else {
            &self.method
        };
        match (&*self.path, &*self.operation_type) {
            ("", "") if !self.command.is_empty() => format!("run {}", self.command),
            ("", "") if self.method == "tools/call" => "call any tool".into(),
            ("", "") => format!("use {method}"),
            ("/**" | "**", _) => format!("send {method} for any path"),
            (path, "") if path.contains(['*', '?', '[', '{']) => {
                format!("send {method} for any path like {path}")
            }
            (path, "") => format!("send {method} {path}"),
            (_, operation_type) => format!("run a {operation_type} of {}", self.fields.join(", ")),
        }
    }

    fn to_yaml(&self) -> YamlValue {
        let mut map = MapBuilder::default();
        map.add_string("method", &self.method);
        map.add_string("path", &self.path);
        map.add_string("command", &self.command);
        map.add_string("tool", &self.tool);
        map.add_string("operation_type", &self.operation_type);
        map.add_string("operation_name", &self.operation_name);
        map.add_unless_empty("fields", YamlValue::strings(&self.fields));
        YamlValue::Map(map.pairs)
    }
}

/// Collects the pairs of a YAML map. Empty strings and false flags are omitted, since they are the
/// defaults.
#[derive(Default)]
struct MapBuilder {
    pairs: Vec<(String, YamlValue)>,
}

impl MapBuilder {
    fn add(&mut self, key: &str, value: YamlValue) {
        self.pairs.push((key.into(), value));
    }

    fn add_unless_empty(&mut self, key: &str, value: YamlValue) {
        if !value.is_empty() {
            self.add(key, value);
        }
    }

    fn add_string(&mut self, key: &str, text: &str) {
        self.add_unless_empty(key, YamlValue::String(text.into()));
    }

    fn add_flag(&mut self, key: &str, is_set: bool) {
        if is_set {
            self.add(key, YamlValue::Literal("true".into()));
        }
    }
}

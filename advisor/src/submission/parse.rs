//! This module converts the JSON body of `POST /v1/proposals`, in which the AI agent in the sandbox
//! asks for new rules, into draft policy entries.
//!
//! The JSON has the field names of OpenShell, the sandbox whose formats weir is compatible with, in
//! both of the spellings that protobuf's JSON mapping allows. Unknown keys are ignored, as they are
//! in OpenShell.

use serde::Deserialize;
use weir_l7::Host;

use super::error::ProposalError;
use crate::draft::{EndpointDraft, EntryDraft, RuleDraft, entry_key};
use crate::text::clipped;

const INTENT_COLUMNS: usize = 1000;

/// The parsed body of `POST /v1/proposals`.
pub struct Submission {
    /// Holds the agent's explanation, escaped and cut to a readable length.
    pub intent: String,
    /// Holds one entry for each operation in the body.
    pub entries: Vec<EntryDraft>,
}

#[derive(Deserialize)]
struct SubmissionJson {
    #[serde(default, alias = "intentSummary")]
    intent_summary: String,
    operations: Vec<OperationJson>,
}

/// Only `addRule` is supported, so here an unknown key is an error.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OperationJson {
    #[serde(rename = "addRule", alias = "add_rule")]
    add_rule: AddRuleJson,
}

#[derive(Deserialize)]
struct AddRuleJson {
    #[serde(default, rename = "ruleName", alias = "rule_name")]
    rule_name: String,
    /// OpenShell calls an entry of `network_policies` a rule.
    rule: EntryJson,
}

#[derive(Deserialize)]
struct EntryJson {
    #[serde(default)]
    name: String,
    endpoints: Vec<EndpointJson>,
    #[serde(default)]
    binaries: Vec<BinaryJson>,
}

#[derive(Deserialize)]
struct BinaryJson {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EndpointJson {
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
    rules: Vec<AllowRuleJson>,
    #[serde(alias = "denyRules")]
    deny_rules: Vec<RuleJson>,
}

#[derive(Deserialize)]
struct AllowRuleJson {
    allow: RuleJson,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RuleJson {
    method: String,
    path: String,
    command: String,
    tool: String,
}

impl Submission {
    /// Parses a request body. An entry that names no `binaries` applies to the program `proposer`.
    pub fn parse(body: &[u8], proposer: &str) -> Result<Self, ProposalError> {
        let json: SubmissionJson = serde_json::from_slice(body)?;
        if json.operations.is_empty() {
            return Err(ProposalError::NoOperations);
        }
        let entries = json
            .operations
            .into_iter()
            .map(|operation| operation.add_rule.into_draft(proposer));
        Ok(Self {
            intent: clipped(&json.intent_summary, INTENT_COLUMNS),
            entries: entries.collect::<Result<_, _>>()?,
        })
    }
}

impl AddRuleJson {
    fn into_draft(self, proposer: &str) -> Result<EntryDraft, ProposalError> {
        let EntryJson {
            name,
            endpoints,
            binaries,
        } = self.rule;
        let name = if self.rule_name.trim().is_empty() {
            name
        } else {
            self.rule_name
        };
        if name.trim().is_empty() {
            return Err(ProposalError::NoName);
        }
        if endpoints.is_empty() {
            return Err(ProposalError::NoEndpoints);
        }

        let mut binaries: Vec<_> = binaries.into_iter().map(|binary| binary.path).collect();
        if binaries.is_empty() {
            binaries.push(proposer.into());
        }
        let endpoints = endpoints
            .into_iter()
            .map(EndpointJson::into_draft)
            .collect::<Result<_, _>>()?;
        Ok(EntryDraft {
            name: entry_key(&name),
            binaries,
            endpoints,
            extends: None,
        })
    }
}

impl EndpointJson {
    fn into_draft(self) -> Result<EndpointDraft, ProposalError> {
        let normalize = |text: &str| text.trim().to_ascii_lowercase();
        let host = match Host::parse(self.host.trim()) {
            Ok(host) => host.to_string(),
            // It may be a pattern, which validation checks later.
            Err(_) => normalize(&self.host),
        };
        let mut endpoint = EndpointDraft {
            host,
            ports: if self.ports.is_empty() {
                vec![self.port]
            } else {
                self.ports
            },
            path: self.path,
            protocol: normalize(&self.protocol),
            tls: if normalize(&self.tls) == "skip" {
                "skip"
            } else {
                ""
            }
            .into(),
            enforcement: normalize(&self.enforcement),
            access: normalize(&self.access),
            allowed_ips: self.allowed_ips,
            allow_encoded_slash: self.allow_encoded_slash,
            proposed: true,
            rules: self
                .rules
                .into_iter()
                .map(|rule| rule.allow.into_draft())
                .collect(),
            deny_rules: self
                .deny_rules
                .into_iter()
                .map(RuleJson::into_draft)
                .collect(),
            extra_settings: Vec::new(),
        };
        if endpoint.host.is_empty() || endpoint.ports.contains(&0) {
            return Err(ProposalError::NoDestination);
        }
        if endpoint.rules.iter().any(|rule| rule.path.contains('?')) {
            return Err(ProposalError::QueryInPath);
        }

        // Without `protocol` and `enforcement`, rules that look strict could allow everything.
        let has_rules = !endpoint.rules.is_empty()
            || !endpoint.deny_rules.is_empty()
            || !endpoint.access.is_empty();
        if endpoint.protocol.is_empty() && has_rules {
            endpoint.protocol = "rest".into();
        }
        if endpoint.enforcement.is_empty() && endpoint.is_inspected() {
            endpoint.enforcement = "enforce".into();
        }
        Ok(endpoint)
    }
}

impl RuleJson {
    fn into_draft(self) -> RuleDraft {
        let Self {
            method,
            path,
            command,
            tool,
        } = self;
        RuleDraft {
            method,
            path,
            command,
            tool,
            ..RuleDraft::default()
        }
    }
}

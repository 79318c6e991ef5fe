//! This module adds a draft entry to the text of a policy, keeping the text's comments, order and
//! layout.

mod lookup;
mod overlap;
mod splice;

use weir_limits::policy::DEPTH;
use weir_policy::WEBSOCKET_TEXT;
use weir_policy::yaml::{YamlDocument, YamlNode, YamlOptions};
use weir_text::escape_to_ascii;

use self::lookup::NodeLookup;
use crate::draft::{EndpointDraft, EntryDraft, RuleDraft, allow_rules_to_yaml};
use crate::yaml_value::{Quoting, YamlValue};

/// This text stands in for the policy of a supervisor that has none.
pub(crate) const EMPTY_POLICY: &str = "version: 1\n";

const ENTRIES_KEY: &str = "network_policies";

/// An MCP endpoint allows these methods without a rule.
const IMPLIED_MCP_METHODS: [&str; 5] = [
    "initialize",
    "notifications/initialized",
    "server/discover",
    "ping",
    "notifications/cancelled",
];

/// The policy's text has a form that cannot be edited in place, such as an anchor on
/// `network_policies`.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("weir cannot find where to insert the rule in the policy's text; add it by hand")]
pub struct EditError;

/// The result of adding an entry to a policy. The new text has not been validated.
#[derive(Clone, Debug)]
pub struct AmendedPolicy {
    /// Holds the whole new text of the policy.
    pub text: String,
    /// Holds only the added lines, for a person to read.
    pub added: String,
    /// Holds the entry as it was added, with the settings that it inherited from overlapping
    /// endpoints.
    pub(crate) entry: EntryDraft,
    /// Lists the hosts that had no request rules before, and are now restricted to the new ones.
    pub(crate) newly_restricted_hosts: Vec<String>,
}

/// Adds `entry` to `policy`, which must be empty or a policy that loads.
///
/// The rules of each endpoint go into an existing endpoint where that is safe, and otherwise into a
/// new entry.
pub fn add_entry(policy: &str, entry: &EntryDraft) -> Result<AmendedPolicy, EditError> {
    let mut amended = AmendedPolicy {
        text: if policy.trim().is_empty() {
            EMPTY_POLICY
        } else {
            policy
        }
        .to_owned(),
        added: String::new(),
        entry: entry.with_endpoints(Vec::new()),
        newly_restricted_hosts: Vec::new(),
    };
    let mut new_entry = entry.with_endpoints(Vec::new());
    let mut remaining = entry.endpoints.iter().cloned();

    // An edit moves the positions in the tree, so the text is parsed again after each one.
    'parse: loop {
        let text = amended.text.clone();
        let options = YamlOptions {
            max_depth: DEPTH.row().ceiling,
            ..YamlOptions::UNRESTRICTED
        };
        let document = YamlDocument::parse(&text, &options).map_err(|_| EditError)?;
        let root = document.root().ok_or(EditError)?;
        let entries = root.get(ENTRIES_KEY);

        for mut endpoint in remaining.by_ref() {
            amended.reconcile(&mut endpoint, entries);
            amended.entry.endpoints.push(endpoint.clone());
            if let Some(key) = &entry.extends
                && let Some(existing_entry) = entries.and_then(|entries| entries.get(key))
                && let Some(existing) = overlap::find_extendable_endpoint(existing_entry, &endpoint)
            {
                amended
                    .extend_endpoint(key, existing, &endpoint)
                    .ok_or(EditError)?;
                continue 'parse;
            }
            new_entry
                .endpoints
                .push(without_implied_mcp_rules(endpoint));
        }

        if !new_entry.endpoints.is_empty() {
            amended.append_entry(root, &new_entry).ok_or(EditError)?;
        }
        return Ok(amended);
    }
}

impl AmendedPolicy {
    /// Makes `endpoint` agree with the endpoints that it overlaps, and records whether it restricts
    /// their host.
    fn reconcile(&mut self, endpoint: &mut EndpointDraft, entries: Option<YamlNode<'_>>) {
        let overlapping = overlap::overlapping_endpoints(entries, endpoint);
        overlap::inherit_settings(endpoint, &overlapping);

        let was_unrestricted = !overlapping.is_empty()
            && overlapping
                .iter()
                .all(|other| other.text_of("protocol").is_empty());
        if was_unrestricted && endpoint.is_inspected() {
            self.newly_restricted_hosts.push(endpoint.host.clone());
        }
    }

    /// Adds the rules of `draft` to `existing`, an endpoint of the entry `entry_key`.
    fn extend_endpoint(
        &mut self,
        entry_key: &str,
        existing: YamlNode<'_>,
        draft: &EndpointDraft,
    ) -> Option<()> {
        let mut rules = draft.rules.clone();
        if existing.keyword_of("protocol") == "websocket" {
            rules.extend(
                draft
                    .rules
                    .iter()
                    .map(|rule| RuleDraft::request(WEBSOCKET_TEXT, &rule.path)),
            );
        }
        let addition = allow_rules_to_yaml(&rules);

        self.text = if existing.text_of("access").is_empty() {
            splice::append_to(&self.text, existing.get("rules")?, &addition)?
        } else {
            replace_graphql_preset(&self.text, existing, rules)?
        };
        let heading = format!(
            "# in the rules of {} for {}",
            escape_to_ascii(entry_key),
            draft.host
        );
        self.record_addition(heading, &addition);
        Some(())
    }

    /// Adds `entry` at the end of `network_policies`, under a key that is not in use.
    fn append_entry(&mut self, root: YamlNode<'_>, entry: &EntryDraft) -> Option<()> {
        let is_unused = |name: &String| {
            root.get(ENTRIES_KEY)
                .and_then(|entries| entries.get(name))
                .is_none()
        };
        let numbered_names = (2..).map(|number| format!("{}_{number}", entry.name));
        let name = std::iter::once(entry.name.clone())
            .chain(numbered_names)
            .find(is_unused)?;
        let addition = YamlValue::pair(&name, entry.to_yaml());

        let text = &self.text;
        self.text = match root.pair(ENTRIES_KEY) {
            None => splice::append_to(text, root, &YamlValue::pair(ENTRIES_KEY, addition.clone()))?,
            Some((_, entries)) if entries.is_shared() => return None,
            Some((_, entries)) if entries.pairs().next().is_some() => {
                splice::append_to(text, entries, &addition)?
            }
            // In the remaining cases the value is null or `{}`, and is replaced.
            Some((_, empty)) if root.is_flow() => {
                splice::replace_range(text, empty.extent(), &addition.to_flow(Quoting::Json))?
            }
            Some((key, empty)) => {
                let indent = splice::indent_at(text, key.extent().start)? + 2;
                let without_value = splice::replace_range(text, empty.extent(), "")?;
                splice::insert_lines_after(&without_value, key.extent().end, indent, &addition)?
            }
        };
        self.record_addition("# under network_policies".into(), &addition);
        self.entry.name = name;
        Some(())
    }

    /// Appends an edit to [`Self::added`], under a comment that says where the edit was made.
    fn record_addition(&mut self, heading: String, addition: &YamlValue) {
        let lines = std::iter::once(heading).chain(addition.to_block());
        self.added.extend(lines.map(|line| line + "\n"));
    }
}

/// Replaces the `access` preset of a GraphQL endpoint with equivalent rules followed by
/// `new_rules`, because an endpoint cannot have both keys.
fn replace_graphql_preset(
    text: &str,
    endpoint: YamlNode<'_>,
    new_rules: Vec<RuleDraft>,
) -> Option<String> {
    let operation_types: &[&str] = if endpoint.keyword_of("access") == "read-write" {
        &["query", "mutation"]
    } else {
        &["query"]
    };
    let preset_rule = |name: &&str| RuleDraft {
        operation_type: (*name).into(),
        ..RuleDraft::default()
    };
    let rules: Vec<_> = operation_types
        .iter()
        .map(preset_rule)
        .chain(new_rules)
        .collect();

    let quoting = if endpoint.is_flow() {
        Quoting::Json
    } else {
        Quoting::Minimal
    };
    let replacement =
        YamlValue::pair("rules", allow_rules_to_yaml(&rules)).to_flow_members(quoting);
    let (key, preset) = endpoint.pair("access")?;
    splice::replace_range(text, key.extent().start..preset.extent().end, &replacement)
}

/// Removes the rules for MCP methods that need none. A rule for `initialize` would make the other
/// implied methods need one too.
fn without_implied_mcp_rules(mut endpoint: EndpointDraft) -> EndpointDraft {
    // A proposed endpoint keeps every rule that the agent asked for.
    if endpoint.protocol != "mcp" || endpoint.proposed {
        return endpoint;
    }
    let names_tools = endpoint.rules.iter().any(|rule| !rule.tool.is_empty());
    let is_implied = |method: &str| {
        IMPLIED_MCP_METHODS.contains(&method) || (names_tools && method == "tools/list")
    };
    endpoint.rules.retain(|rule| !is_implied(&rule.method));

    // An MCP endpoint needs at least one rule in order to load.
    if endpoint.rules.is_empty() {
        endpoint.rules.push(RuleDraft::call("ping"));
    }
    endpoint
}

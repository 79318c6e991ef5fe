//! Adding an entry's rules to the text of a policy. Its comments, order and layout stay as they are.

pub(crate) mod splice;

use weir_policy::{WEBSOCKET_TEXT, hosts_overlap};

use crate::draft::{EndpointDraft, EntryDraft, RuleDraft};
use crate::edit::splice::{Node, below, indent_at, spliced};
use crate::yaml_value::Item;

const ENTRIES: &str = "network_policies";
const UNREADABLE: &str = "weir cannot find the place for it in the policy's text; add it by hand";

/// What endpoints that handle the same requests must agree on, beside `protocol` and `enforcement`.
const HANDLING: [&str; 9] = [
    "graphql_max_body_bytes",
    "json_rpc",
    "mcp",
    "websocket_credential_rewrite",
    "request_body_credential_rewrite",
    "credential_signing",
    "signing_service",
    "signing_region",
    "credential_binding",
];

/// A policy with something added. It has yet to be checked.
#[derive(Clone, Debug)]
pub struct AmendedPolicy {
    /// The whole policy.
    pub text: String,
    /// The new lines, for a person to read.
    pub added: String,
    /// The entry, with the settings that it took from endpoints that it overlaps.
    pub(crate) entry: EntryDraft,
    /// Destinations that had no rules, and now have only these.
    pub(crate) narrowed: Vec<String>,
}

/// Adds `entry` to `policy`, which is empty or loads.
pub fn add_entry(policy: &str, entry: &EntryDraft) -> Result<AmendedPolicy, String> {
    let text = if policy.trim().is_empty() { "version: 1\n" } else { policy }.to_owned();
    let entry_so_far = EntryDraft { endpoints: Vec::new(), ..entry.clone() };
    let mut amended = AmendedPolicy { text, added: String::new(), entry: entry_so_far, narrowed: Vec::new() };
    amended.add(entry).ok_or(UNREADABLE)?;
    Ok(amended)
}

impl AmendedPolicy {
    fn add(&mut self, entry: &EntryDraft) -> Option<()> {
        let mut root = Node::parse(&self.text)?;
        let mut fresh = EntryDraft { endpoints: Vec::new(), ..entry.clone() };
        for endpoint in &entry.endpoints {
            let mut endpoint = endpoint.clone();
            self.agree(&mut endpoint, &root);
            match entry.extends.as_deref().and_then(|key| Some((key, home(&root, key, &endpoint)?))) {
                Some((key, home)) => {
                    self.extend(key, home, &endpoint)?;
                    root = Node::parse(&self.text)?;
                }
                None => fresh.endpoints.push(without_implied(endpoint.clone())),
            }
            self.entry.endpoints.push(endpoint);
        }
        if fresh.endpoints.is_empty() { Some(()) } else { self.append(&root, &fresh) }
    }

    /// Takes over what an endpoint must share with those that it overlaps, or the policy would not load.
    fn agree(&mut self, endpoint: &mut EndpointDraft, root: &Node) {
        let all = root.get(ENTRIES).into_iter().flat_map(Node::pairs).flat_map(|(_, entry)| entry.list("endpoints"));
        let near: Vec<_> = all.filter(|other| overlaps(other, endpoint)).collect();
        let Some(first) = near.first() else { return };
        if endpoint.allowed_ips.is_empty() {
            endpoint.allowed_ips = first.list("allowed_ips").iter().map(|range| range.text().into()).collect();
        }
        let (skips, is_tcp) = (word(first, "tls") == "skip", word(first, "protocol") == "tcp");
        if skips || is_tcp {
            let EndpointDraft { host, ports, allowed_ips, proposed, .. } = std::mem::take(endpoint);
            let (tls, protocol) = (if skips { "skip" } else { "" }.into(), if is_tcp { "tcp" } else { "" }.into());
            *endpoint = EndpointDraft { host, ports, allowed_ips, proposed, tls, protocol, ..EndpointDraft::default() };
            return;
        }
        if endpoint.is_inspected() && near.iter().all(|other| other.text_of("protocol").is_empty()) {
            self.narrowed.push(endpoint.host.clone());
        }
        let is_twin = |other: &&&Node| word(other, "protocol") == endpoint.protocol && scope(other) == endpoint.path;
        let Some(twin) = near.iter().find(is_twin).filter(|_| endpoint.is_inspected()) else { return };
        endpoint.enforcement = if word(twin, "enforcement") == "audit" { "audit" } else { "enforce" }.into();
        endpoint.allow_encoded_slash |= word(twin, "allow_encoded_slash") == "true";
        let settings = HANDLING.iter().filter_map(|key| Some((key.to_string(), twin.get(key)?.setting())));
        endpoint.more = settings.collect();
        for (_, setting) in &mut endpoint.more {
            if let Item::Map(pairs) = setting {
                pairs.retain(|(key, _)| key != "allow_all_known_mcp_methods" && key != "versions");
            }
        }
        endpoint.more.retain(|(_, setting)| ![Item::Map(Vec::new()), Item::Text(String::new())].contains(setting));
    }

    fn extend(&mut self, key: &str, home: &Node, endpoint: &EndpointDraft) -> Option<()> {
        let mut rules = endpoint.rules.clone();
        if word(home, "protocol") == "websocket" {
            rules.extend(endpoint.rules.iter().map(|rule| RuleDraft::request(WEBSOCKET_TEXT, &rule.path)));
        }
        let list = Item::List(rules.iter().map(RuleDraft::allow).collect());
        self.text = match home.pair("access").filter(|(_, preset)| !preset.text().is_empty()) {
            None => home.get("rules")?.extended(&self.text, &list)?,
            // A GraphQL preset, which becomes the rules that it stands for.
            Some((name, _)) => {
                let kinds = &["query", "mutation"][..if word(home, "access") == "read-write" { 2 } else { 1 }];
                let kept =
                    kinds.iter().map(|kind| RuleDraft { operation_type: kind.to_string(), ..RuleDraft::default() });
                let all = Item::pair("rules", Item::List(kept.chain(rules).map(|rule| rule.allow()).collect()));
                spliced(&self.text, name.span.start..home.get("access")?.span.end, &all.members(home.is_flow()))?
            }
        };
        self.note(&format!("# in the rules of {} for {}", crate::escape_to_ascii(key), endpoint.host), &list);
        Some(())
    }

    fn append(&mut self, root: &Node, entry: &EntryDraft) -> Option<()> {
        let is_free = |name: &String| root.get(ENTRIES).and_then(|entries| entries.get(name)).is_none();
        let numbered = (2..).map(|number| format!("{}_{number}", entry.name));
        let name = [entry.name.clone()].into_iter().chain(numbered).find(is_free)?;
        let (text, pair) = (&self.text, Item::pair(&name, entry.item()));
        self.text = match root.pair(ENTRIES) {
            None => root.extended(text, &Item::pair(ENTRIES, pair.clone()))?,
            Some((_, entries)) if entries.shared => return None,
            Some((_, entries)) if entries.pairs().next().is_some() => entries.extended(text, &pair)?,
            Some((_, nothing)) if root.is_flow() => spliced(text, nothing.span.clone(), &pair.flow(true))?,
            Some((key, nothing)) => {
                let indent = indent_at(text, key.span.start)? + 2;
                below(&spliced(text, nothing.span.clone(), "")?, key.span.end, indent, &pair)?
            }
        };
        self.note("# under network_policies", &pair);
        self.entry.name = name;
        Some(())
    }

    fn note(&mut self, place: &str, item: &Item) {
        self.added.extend([place.to_owned()].into_iter().chain(item.block()).map(|line| line + "\n"));
    }
}

/// The endpoint of the entry `key` that can take these rules as its own.
fn home<'a>(root: &'a Node, key: &str, endpoint: &EndpointDraft) -> Option<&'a Node> {
    let entry = root.get(ENTRIES)?.get(key).filter(|entry| !entry.shared)?;
    let endpoints = entry.get("endpoints").filter(|list| !list.shared)?;
    let fits = |other: &&Node| {
        let protocol = word(other, "protocol");
        let is_alike = protocol == endpoint.protocol || (protocol == "websocket" && endpoint.protocol == "rest");
        let has_rules = other.get("rules").is_some_and(|rules| !rules.shared && !rules.items().is_empty());
        let is_exact = word(other, "host") == endpoint.host && ports(other) == endpoint.ports;
        // Every GraphQL endpoint that covers an operation must allow it, so a new one beside it would not help.
        let takes_rules = if protocol == "graphql" { overlaps(other, endpoint) } else { has_rules && is_exact };
        is_alike && takes_rules && !other.shared && ["", &endpoint.path].contains(&scope(other))
    };
    endpoints.items().iter().filter(fits).max_by_key(|other| scope(other).len())
}

/// Leaves out the MCP methods that need no rule. Naming `initialize` would make the others need one.
fn without_implied(mut endpoint: EndpointDraft) -> EndpointDraft {
    const IMPLIED: [&str; 5] =
        ["initialize", "notifications/initialized", "server/discover", "ping", "notifications/cancelled"];
    if endpoint.protocol == "mcp" && !endpoint.proposed {
        let has_tools = endpoint.rules.iter().any(|rule| !rule.tool.is_empty());
        endpoint.rules.retain(|rule| !(IMPLIED.contains(&&*rule.method) || (has_tools && rule.method == "tools/list")));
        if endpoint.rules.is_empty() {
            endpoint.rules.push(RuleDraft::request("ping", ""));
        }
    }
    endpoint
}

fn overlaps(other: &Node, endpoint: &EndpointDraft) -> bool {
    let host = other.text_of("host");
    ports(other).iter().any(|port| endpoint.ports.contains(port))
        && (host.is_empty() || hosts_overlap(host, &endpoint.host))
}

fn ports(endpoint: &Node) -> Vec<u16> {
    match endpoint.list("ports") {
        [] => endpoint.text_of("port").parse().into_iter().collect(),
        listed => listed.iter().filter_map(|port| port.text().parse().ok()).collect(),
    }
}

fn scope(endpoint: &Node) -> &str {
    Some(endpoint.text_of("path")).filter(|path| !matches!(*path, "**" | "/**")).unwrap_or_default()
}

/// Fixed words may be in any letter case.
fn word(endpoint: &Node, key: &str) -> String {
    endpoint.text_of(key).to_ascii_lowercase()
}

//! Gathering needs into the least entries that meet them.

pub(crate) mod path_patterns;

use std::collections::{BTreeMap, BTreeSet};

use weir_limits::Limits;
use weir_limits::advisor::{LEARNT_DESTINATIONS, LEARNT_RULES};
use weir_limits::policy::MCP_BODY_BYTES;
use weir_text::escape_to_ascii;

use crate::draft::{ANY_PROGRAM, EndpointDraft, EntryDraft, RuleDraft};
use crate::learn::path_patterns::{PathPatterns, generalize_path};
use crate::missing_rule::{Asked, Content, MissingRule, Protocol, Who};
use crate::text::counted;
use crate::yaml_value::Item;
use crate::{PolicyStore, edit};

/// The longest method that a rule is written for.
const METHOD_BYTES: usize = 32;

#[derive(Default)]
pub(crate) struct Learner {
    sites: BTreeMap<(String, u16), Site>,
    /// Pairs of a program and a destination.
    users: usize,
    rules: usize,
    passed: usize,
    left_out: usize,
}

/// One host and port. All programs' endpoints for it must agree on what is here.
#[derive(Default)]
struct Site {
    encoded_slash: bool,
    services: BTreeMap<String, Service>,
    uses: BTreeMap<Who, Use>,
}

/// A path that takes calls.
struct Service {
    /// `None` once it has taken something else too, which only a rule on heads can allow.
    protocol: Option<Protocol>,
    largest: usize,
}

#[derive(Default)]
struct Use {
    tunnel: bool,
    /// By method.
    requests: BTreeMap<String, PathPatterns>,
    /// By path: the methods that carried them, and the calls. With no calls, there was only MCP's upkeep.
    calls: BTreeMap<String, (BTreeSet<String>, BTreeSet<RuleDraft>)>,
}

/// The policy that a run under `--learn` has come to.
pub struct LearnedPolicy {
    /// The run's own policy, with what it lacked.
    pub text: String,
    /// How many requests and connections it lacked rules for.
    pub requests_allowed: usize,
    /// How many rules were added, or endpoints where there are no rules.
    pub rules_added: usize,
    /// What a person should know before using it.
    pub warnings: Vec<String>,
}

impl Learner {
    pub(crate) fn note(&mut self, need: &MissingRule, limits: &Limits) {
        self.passed += 1;
        let key = (need.to.host.to_string(), need.to.port);
        if !self.sites.get(&key).is_some_and(|site| site.uses.contains_key(&need.who)) {
            if limits.check(LEARNT_DESTINATIONS, self.users + 1).is_err() {
                self.left_out += 1;
                return;
            }
            self.users += 1;
        }
        let site = self.sites.entry(key).or_default();
        let used = site.uses.entry(need.who.clone()).or_default();
        let Some(asked) = &need.request else { return used.tunnel = true };
        let (path, before) = (generalize_path(&asked.path), used.size());
        let growth = used.growth(asked, &path);
        let is_nameable = asked.method.len() <= METHOD_BYTES && asked.method != "*";
        if !is_nameable || (growth > 0 && limits.check(LEARNT_RULES, self.rules + growth).is_err()) {
            self.left_out += 1;
            return;
        }
        used.note(asked, &path);
        self.rules = self.rules + used.size() - before;
        site.note(asked, path);
    }

    /// One for each set of programs that needed the same.
    pub(crate) fn entries(&self) -> Vec<EntryDraft> {
        let mut wanted: BTreeMap<&Who, Vec<EndpointDraft>> = BTreeMap::new();
        for ((host, port), site) in &self.sites {
            let place = EndpointDraft { host: host.clone(), ports: vec![*port], ..EndpointDraft::default() };
            for (who, used) in &site.uses {
                wanted.entry(who).or_default().extend(site.endpoints(used, &place));
            }
        }
        let mut entries: Vec<EntryDraft> = Vec::new();
        for (Who { program, entry: extends }, endpoints) in wanted.into_iter().filter(|(_, all)| !all.is_empty()) {
            match entries.iter_mut().find(|entry| entry.endpoints == endpoints && entry.extends == *extends) {
                Some(entry) => entry.binaries.push(program.clone()),
                None => {
                    let name = if program == ANY_PROGRAM { "any" } else { program.rsplit('/').next().unwrap_or("") };
                    let (name, binaries) = (key(name), vec![program.clone()]);
                    entries.push(EntryDraft { name, binaries, endpoints, extends: extends.clone() });
                }
            }
        }
        entries
    }

    pub(crate) fn finish(&self, book: &dyn PolicyStore) -> LearnedPolicy {
        let mut learnt = LearnedPolicy {
            text: book.text().to_string(),
            requests_allowed: self.passed,
            rules_added: 0,
            warnings: Vec::new(),
        };
        if learnt.text.trim().is_empty() {
            learnt.text =
                "# Learnt from one run. It allows whatever that run did, so read it first.\nversion: 1\n".into();
        }
        for entry in self.entries() {
            // One endpoint that can't be added must not take the others with it.
            if learnt.add(&entry, book).is_err() {
                for endpoint in &entry.endpoints {
                    if let Err(why) =
                        learnt.add(&EntryDraft { endpoints: vec![endpoint.clone()], ..entry.clone() }, book)
                    {
                        learnt.warnings.push(format!("the rules for {} are left out: {why}", endpoint.host));
                    }
                }
            }
        }
        for ((host, _), site) in &self.sites {
            let mixed = site.services.iter().filter(|(_, service)| service.protocol.is_none());
            learnt.warnings.extend(mixed.map(|(path, _)| {
                escape_to_ascii(&format!(
                    "{host}{path} took a request that no rule on bodies can name, so any call may be sent there"
                ))
            }));
        }
        if self.left_out > 0 {
            let (count, ids) = (counted(self.left_out, "request"), [LEARNT_DESTINATIONS.id(), LEARNT_RULES.id()]);
            learnt.warnings.push(format!("no rule was kept for {count}: see the limits {}", ids.join(" and ")));
        }
        learnt
    }
}

impl LearnedPolicy {
    fn add(&mut self, entry: &EntryDraft, book: &dyn PolicyStore) -> Result<(), String> {
        let amended = edit::add_entry(&self.text, entry)?;
        book.validate(&amended.text)?;
        let bare = amended.entry.endpoints.iter().filter(|endpoint| endpoint.rules.is_empty());
        self.rules_added += amended.added.matches("- allow:").count() + bare.count();
        self.warnings.extend(crate::review::flags(&amended, &book.operator_context()));
        self.text = amended.text;
        Ok(())
    }
}

/// A key for `network_policies` that reads as `name` does, and is none of those that weir reserves.
pub(crate) fn key(name: &str) -> String {
    let kept = name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    Some(kept.collect::<String>().trim_matches(['_', '-'])).filter(|key| !key.is_empty()).unwrap_or("entry").into()
}

impl Site {
    fn note(&mut self, asked: &Asked, path: String) {
        self.encoded_slash |= asked.path.contains("%2F");
        match asked.content {
            Content::Upkeep => {}
            Content::Opaque => self.services.get_mut(&path).into_iter().for_each(|service| service.protocol = None),
            Content::Calls { protocol, bytes, .. } => {
                let mut others =
                    self.uses.values().flat_map(|used| used.requests.values()).flat_map(PathPatterns::patterns);
                let first = Some(protocol).filter(|_| !others.any(|other| *other == path));
                let service = self.services.entry(path).or_insert(Service { protocol: first, largest: 0 });
                let is_alike = |known: &Protocol| (*known == Protocol::GraphQl) == (protocol == Protocol::GraphQl);
                service.protocol = service.protocol.filter(is_alike).map(|known| known.max(protocol));
                service.largest = service.largest.max(bytes);
            }
        }
    }

    fn endpoints(&self, used: &Use, place: &EndpointDraft) -> Vec<EndpointDraft> {
        if used.tunnel {
            return vec![place.clone()];
        }
        let inspected = |protocol: &str, rules| EndpointDraft {
            protocol: protocol.into(),
            enforcement: "enforce".into(),
            allow_encoded_slash: self.encoded_slash,
            rules,
            ..place.clone()
        };
        let (mut requests, mut endpoints) = (used.requests.clone(), Vec::new());
        for (path, (methods, calls)) in &used.calls {
            let service = self.services.get(path);
            match service.and_then(|service| Some((service.protocol?, service.largest))) {
                Some((protocol, largest)) if protocol == Protocol::Mcp || !calls.is_empty() => {
                    let endpoint = inspected(protocol.name(), calls.iter().cloned().collect());
                    endpoints.push(EndpointDraft { path: path.clone(), more: room(protocol, largest), ..endpoint });
                }
                // The oldest MCP transport has a path of its own for its stream, into which weir puts its denials.
                None if service.is_none() && methods.contains("GET") && self.takes_posts_for_a_stream(used) => {
                    let mcp = used.calls.iter().filter(|(path, _)| self.is_mcp(path));
                    let calls: BTreeSet<_> = mcp.flat_map(|(_, (_, calls))| calls).cloned().collect();
                    endpoints
                        .push(EndpointDraft { path: path.clone(), ..inspected("mcp", calls.into_iter().collect()) });
                }
                _ => methods.iter().for_each(|method| requests.entry(method.clone()).or_default().insert(path)),
            }
        }
        let rules =
            requests.iter().flat_map(|(method, paths)| paths.patterns().iter().map(|p| RuleDraft::request(method, p)));
        let rules: Vec<_> = rules.collect();
        (!rules.is_empty()).then(|| inspected("rest", rules)).into_iter().chain(endpoints).collect()
    }

    fn is_mcp(&self, path: &str) -> bool {
        self.services.get(path).is_some_and(|service| service.protocol == Some(Protocol::Mcp))
    }

    fn takes_posts_for_a_stream(&self, used: &Use) -> bool {
        used.calls.iter().any(|(path, (methods, _))| self.is_mcp(path) && !methods.contains("GET"))
    }
}

/// The setting that lets a body of this size be judged, if the default would not.
fn room(protocol: Protocol, largest: usize) -> Vec<(String, Item)> {
    if largest as u64 <= MCP_BODY_BYTES.row().default {
        return Vec::new();
    }
    let size = Item::Bare(largest.next_power_of_two().to_string());
    vec![match protocol {
        Protocol::GraphQl => ("graphql_max_body_bytes".into(), size),
        Protocol::Mcp => ("mcp".into(), Item::pair("max_body_bytes", size)),
        Protocol::JsonRpc => ("json_rpc".into(), Item::pair("max_body_bytes", size)),
    }]
}

impl Use {
    /// The patterns, paths and names that it holds.
    fn size(&self) -> usize {
        let calls = self.calls.values().map(|(_, calls)| 1 + calls.iter().map(names).sum::<usize>());
        self.requests.values().map(|paths| paths.patterns().len()).chain(calls).sum()
    }

    /// The most that noting this would add to its size.
    fn growth(&self, asked: &Asked, path: &str) -> usize {
        let known = self.calls.get(path).map(|(_, calls)| calls);
        match &asked.content {
            Content::Opaque => {
                let is_new =
                    |pattern: &str| !self.requests.get(&asked.method).is_some_and(|paths| paths.covers(pattern));
                usize::from(is_new(path))
                    + asked.other_readings.iter().filter(|other| is_new(&generalize_path(other))).count()
            }
            Content::Upkeep => usize::from(known.is_none()),
            Content::Calls { rules, .. } => {
                let new = rules.iter().filter(|rule| !known.is_some_and(|calls| calls.contains(rule)));
                usize::from(known.is_none()) + new.map(names).sum::<usize>()
            }
        }
    }

    fn note(&mut self, asked: &Asked, path: &str) {
        if matches!(asked.content, Content::Opaque) {
            let paths = self.requests.entry(asked.method.clone()).or_default();
            asked.other_readings.iter().for_each(|other| paths.insert(&generalize_path(other)));
            return paths.insert(path);
        }
        let (methods, calls) = self.calls.entry(path.into()).or_default();
        methods.insert(asked.method.clone());
        if let Content::Calls { rules, .. } = &asked.content {
            calls.extend(rules.iter().cloned());
        }
    }
}

fn names(rule: &RuleDraft) -> usize {
    rule.fields.len().max(1)
}

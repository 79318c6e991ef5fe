//! From a YAML tree to a policy. Each reader reports what is wrong and goes on, so that one run shows every mistake.

pub(crate) mod ambiguity;
pub(crate) mod work_budget;

mod agent;
mod credential;
mod endpoint;
mod filesystem;
mod middleware;
mod pattern;
pub(crate) mod profile;
mod rules;

use std::collections::HashMap;
use std::sync::Arc;

use weir_limits::{Layer, Settings};

pub use self::filesystem::FilesystemSection;
pub use self::middleware::MiddlewareConfig;
use crate::load::work_budget::Steps;
use crate::matcher::binaries::Binaries;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_index::EndpointIndex;
use crate::matcher::rule::Effect;
use crate::model::policy::Policy;
use crate::model::profile::PROVIDER_ENTRY_PREFIX;
use crate::syntax::diagnostic::{Report, quote};
use crate::syntax::keys;
use crate::syntax::node::{Document, Node};
use crate::syntax::value::{Pair, lookup, suggest_word};
use crate::syntax::yaml::NodeKind;

/// Fills `policy` from the report's text. If the report has an error afterwards, the policy must not be used.
pub(crate) fn read(policy: &mut Policy, report: &Report<'_>) {
    let Some(document) = Document::parse(report, &policy.settings) else { return };
    let Some(root) = document.root().filter(|root| !root.is_null()) else {
        return report.error(0..0, ("the file is empty", "a policy that allows nothing is `version: 1`"));
    };
    let top = root.fields("a policy", keys::POLICY);
    if let Some(node) = top.require("version")
        && node.number::<u32>("the version, `1`").is_some_and(|version| version != 1)
    {
        node.error("weir reads only `version: 1`");
    }
    top.get("limits").into_iter().for_each(|node| limits(node, &mut policy.settings));
    top.get("landlock").into_iter().for_each(landlock);
    if let Some(node) = top.get("process") {
        let fields = node.fields("`process`", keys::PROCESS);
        policy.run_as = (fields.text("run_as_user").and_then(id), fields.text("run_as_group").and_then(id));
    }

    let entries = top.get("network_policies").map(Node::map).unwrap_or_default();
    let networked = !entries.is_empty();
    policy.filesystem = top.get("filesystem_policy").map(|node| filesystem::read(node, networked, &policy.settings));
    let endpoints = network(entries, policy);
    let mut steps = Steps::new(report, &policy.settings);
    if let Some(node) = top.get("network_middlewares") {
        policy.middlewares = middleware::read(node, &endpoints, &policy.settings, &mut steps);
    }
    // The tree is larger than the index, which can reuse its memory.
    drop(document);
    policy.index = EndpointIndex::build(&endpoints, report, &mut steps).unwrap_or_default();
}

fn limits(node: Node<'_>, settings: &mut Settings) {
    for Pair { name, key, value } in node.map() {
        if value.shape() == NodeKind::Map {
            key.error(("a limit's id is one key with a dot in it", "write, for example, `egress.connections: 256`"));
        } else if let Some(Err(error)) = value.text().map(|figure| settings.set(Layer::Policy, name, figure)) {
            key.error(error.to_string());
        }
    }
}

/// weir never runs less confined than a policy asks, so the setting is only checked.
fn landlock(node: Node<'_>) {
    let words = [("best_effort", ()), ("hard_requirement", ())];
    if let Some((text, node)) = node.fields("`landlock`", keys::LANDLOCK).text("compatibility")
        && lookup(text, &words).is_none()
    {
        node.warn((
            format!("{} is not a value of `compatibility`, and is ignored", quote(text)),
            suggest_word(text, &words),
        ));
    }
}

fn id((text, node): (&str, Node<'_>)) -> Option<u32> {
    let what = "`sandbox` or an id from 1 to 4294967294";
    if text.eq_ignore_ascii_case("sandbox") {
        return None;
    }
    let id = node.number(what)?;
    if id == 0 || id == u32::MAX {
        node.error(format!("expected {what}; the command never runs as root"));
    }
    Some(id)
}

/// The endpoints of all entries, by key and then in the order of the file.
fn network(entries: Vec<Pair<'_>>, policy: &mut Policy) -> Vec<Arc<Endpoint>> {
    let mut lists: HashMap<Vec<&str>, usize> = HashMap::new();
    let mut endpoints = Vec::new();
    for Pair { name, key, value } in entries {
        if name.starts_with(PROVIDER_ENTRY_PREFIX) || name == crate::matcher::allow_flag::ALLOW_FLAG {
            key.error((format!("the key {} is reserved", quote(name)), "weir gives such keys to entries of its own"));
        }
        let fields = value.fields("an entry", keys::ENTRY);
        fields.filled("name").and_then(Node::text);
        let mut paths: Vec<_> = fields.list("binaries").filter_map(binary).collect();
        paths.sort_by_key(|&(path, _)| path);
        if paths.is_empty() && fields.filled("endpoints").is_some() {
            let cause = format!("{} lists no `binaries`, so it allows nothing to any program", quote(name));
            key.warn((cause, "for every program, write `binaries: [{ path: \"/**\" }]`"));
        }
        let binaries = *lists.entry(paths.iter().map(|&(path, _)| path).collect()).or_insert_with(|| {
            policy.binaries.push(binaries(&paths));
            policy.binaries.len() - 1
        });
        let entry: Arc<str> = name.into();
        let read = |node| endpoint::read(node, &entry, binaries, &policy.settings).map(Arc::new);
        endpoints.extend(fields.list("endpoints").filter_map(read));
    }
    endpoints.sort_by(|a, b| a.source.cmp(&b.source));
    endpoints
}

fn binary(node: Node<'_>) -> Option<(&str, Node<'_>)> {
    if let Some(path) = node.scalar().filter(|_| !node.is_null()) {
        node.error(("a binary is a map, not a bare path", format!("write {}", quote(&format!("path: {path}")))));
        return None;
    }
    let fields = node.fields("a binary", keys::BINARY);
    fields.flag("harness");
    let node = fields.require("path")?;
    let path = node.text()?;
    if !path.starts_with(['/', '*', '{']) {
        node.warn(("this never matches: programs are known by their absolute paths", "`command -v NAME` prints one"));
    }
    Some((path, node))
}

fn binaries(paths: &[(&str, Node<'_>)]) -> Binaries {
    let mut binaries = Binaries::default();
    for &(path, node) in paths {
        if matches!(path, "/**" | "**") {
            binaries.any_program = true;
        } else if path.contains('*') {
            binaries.globs.push(pattern::glob(path, node, Effect::Allow.dialect(b'/')));
        } else if path.starts_with('/') {
            binaries.paths.insert(path.into());
        }
    }
    binaries
}

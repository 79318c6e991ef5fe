//! This module loads a policy file. It reads the top-level sections, and then indexes the
//! endpoints.

use std::collections::HashMap;
use std::sync::Arc;

use weir_limits::{Layer, Settings, policy};

use super::work_budget::WorkBudget;
use super::{binaries, endpoint, filesystem, index, middleware};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::source::{ALLOW_FLAG, PROVIDER_ENTRY_PREFIX};
use crate::model::policy::Policy;
use crate::syntax::diagnostic::Diagnostic;
use crate::syntax::document::Document;
use crate::syntax::encoding::decode_text;
use crate::syntax::fields::Pair;
use crate::syntax::keys;
use crate::syntax::message::{Message, limit_message, quote};
use crate::syntax::node::{Node, TextNode, lookup_keyword, suggest_keyword};
use crate::syntax::report::Report;
use crate::syntax::yaml::NodeKind;

impl Policy {
    /// Loads a policy from `bytes`, within the `operator`'s limits. `file` is only the name that
    /// diagnostics show.
    pub fn parse(file: &str, bytes: &[u8], operator: &Settings) -> Result<Self, Vec<Diagnostic>> {
        let max_bytes = operator.get(policy::FILE_BYTES);
        if bytes.len() as u64 > max_bytes {
            let message = limit_message("the file is too large", policy::FILE_BYTES, max_bytes);
            return Err(vec![Diagnostic::at(file, "", 0..0, message)]);
        }
        let text = decode_text(file, bytes).map_err(|error| vec![error])?;

        let report = Report::new(file, &text, operator);
        let mut policy = Self::deny_all(operator);
        read_sections(&mut policy, &report);
        policy.warnings = report.finish()?;
        policy.file = file.into();
        Ok(policy)
    }
}

/// Fills `policy` from the report's text. If the report has an error afterwards, the policy must
/// not be used.
fn read_sections(policy: &mut Policy, report: &Report<'_>) {
    let Some(document) = Document::parse(report, &policy.settings) else {
        return;
    };
    let Some(root) = document.root() else {
        report.error(
            0..0,
            Message::with_help(
                "the file is empty",
                "a policy that allows nothing is `version: 1`",
            ),
        );
        return;
    };
    let sections = root.fields("a policy", keys::POLICY);

    if let Some(node) = sections.require("version")
        && node
            .number::<u32>("the version, `1`")
            .is_some_and(|version| version != 1)
    {
        node.error("weir reads only `version: 1`");
    }
    // Limits are read first, because they apply to the other sections.
    read_limits(sections.map("limits"), &mut policy.settings);
    if let Some(node) = sections.get("landlock") {
        check_landlock(node);
    }
    if let Some(node) = sections.get("process") {
        let process = node.fields("`process`", keys::PROCESS);
        policy.run_as_user = process.text("run_as_user").and_then(read_user_or_group);
        policy.run_as_group = process.text("run_as_group").and_then(read_user_or_group);
    }

    let entries = sections.map("network_policies");
    if let Some(node) = sections.get("filesystem_policy") {
        policy.filesystem = Some(filesystem::read(
            node,
            !entries.is_empty(),
            &policy.settings,
        ));
    }
    let endpoints = read_entries(entries, policy);
    let mut budget = WorkBudget::new(report, &policy.settings);
    if let Some(node) = sections.get("network_middlewares") {
        policy.middlewares = middleware::read(node, &endpoints, &policy.settings, &mut budget);
    }

    // The YAML tree is larger than the index, which can reuse its memory.
    drop(document);
    // If the budget runs out, the report has an error, so the empty index is never used.
    policy.index = index::build(&endpoints, report, &mut budget).unwrap_or_default();
}

fn read_limits(limits: Vec<Pair<'_>>, settings: &mut Settings) {
    for Pair { name, key, value } in limits {
        if value.kind() == NodeKind::Map {
            key.error_with_help(
                "a limit's id is one key with a dot in it",
                "write, for example, `egress.connections: 256`",
            );
        } else if let Some(text) = value.text()
            && let Err(error) = settings.set(Layer::Policy, name, text)
        {
            key.error(error.to_string());
        }
    }
}

/// Validates the `landlock` section. It has no effect, because weir always requires Landlock.
fn check_landlock(node: Node<'_>) {
    let keywords = [("best_effort", ()), ("hard_requirement", ())];
    if let Some(TextNode { text, node }) = node
        .fields("`landlock`", keys::LANDLOCK)
        .text("compatibility")
        && lookup_keyword(text, &keywords).is_none()
    {
        node.warn_with_help(
            format!(
                "{} is not a value of `compatibility`, and is ignored",
                quote(text)
            ),
            suggest_keyword(text, &keywords),
        );
    }
}

/// Reads a numeric user or group id. It returns `None` for `sandbox`, which is the default.
fn read_user_or_group(value: TextNode<'_>) -> Option<u32> {
    let expected = "`sandbox` or an id from 1 to 4294967294";
    if value.text.eq_ignore_ascii_case("sandbox") {
        return None;
    }
    let id = value.node.number(expected)?;
    // To the kernel, `u32::MAX` means that the id stays as it is.
    if id == 0 || id == u32::MAX {
        value.node.error(format!(
            "expected {expected}; the command never runs as root"
        ));
    }
    Some(id)
}

/// Reads `network_policies`. It adds the `binaries` lists to `policy`, and returns all endpoints
/// sorted by entry key and line.
fn read_entries(entries: Vec<Pair<'_>>, policy: &mut Policy) -> Vec<Arc<Endpoint>> {
    let mut binaries_ids: HashMap<Vec<&str>, usize> = HashMap::new();
    let mut endpoints = Vec::new();
    for Pair { name, key, value } in entries {
        if name.starts_with(PROVIDER_ENTRY_PREFIX) || name == ALLOW_FLAG {
            key.error_with_help(
                format!("the key {} is reserved", quote(name)),
                "weir gives such keys to entries of its own",
            );
        }
        let fields = value.fields("an entry", keys::ENTRY);
        // `name` is a label that weir does not use. Reading it reports a value that is not text.
        fields.non_empty("name").and_then(Node::text);

        let mut paths: Vec<_> = fields
            .list("binaries")
            .filter_map(binaries::read_item)
            .collect();
        paths.sort_by_key(|path| path.text);
        if paths.is_empty() && fields.non_empty("endpoints").is_some() {
            key.warn_with_help(
                format!(
                    "{} lists no `binaries`, so it allows nothing to any program",
                    quote(name)
                ),
                "for every program, write `binaries: [{ path: \"/**\" }]`",
            );
        }
        // Entries with the same list share its compiled form.
        let binaries_id = *binaries_ids
            .entry(paths.iter().map(|path| path.text).collect())
            .or_insert_with(|| {
                policy.binaries.push(binaries::compile(&paths));
                policy.binaries.len() - 1
            });

        let entry_key: Arc<str> = name.into();
        for node in fields.list("endpoints") {
            endpoints.extend(
                endpoint::read(node, &entry_key, binaries_id, &policy.settings).map(Arc::new),
            );
        }
    }
    endpoints.sort_by(|a, b| a.source.cmp(&b.source));
    endpoints
}

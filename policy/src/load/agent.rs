//! This module reads the `agent` section of a profile, the YAML file that describes a service and
//! its credentials. The section sets up an AI coding agent inside the sandbox.

use weir_l7::Host;

use crate::model::profile::AgentSpec;
use crate::syntax::fields::Pair;
use crate::syntax::node::Node;

/// Reads the section. It returns `None` after an error.
pub(super) fn read(node: Node<'_>) -> Option<AgentSpec> {
    let fields = node.fields(
        "`agent`",
        &["command", "files", "notice", "expected_denials"],
    );
    Some(AgentSpec {
        files: fields
            .map("files")
            .into_iter()
            .filter_map(read_file)
            .collect(),
        notice: fields.string("notice"),
        expected_denials: fields
            .list("expected_denials")
            .filter_map(read_expected_denial)
            .collect(),
        command: fields.require("command")?.text()?.into(),
    })
}

/// Reads the path and the text of one file.
fn read_file(pair: Pair<'_>) -> Option<(String, String)> {
    let relative_path = pair
        .name
        .strip_prefix("~/")
        .or_else(|| pair.name.strip_prefix("/etc/"));
    let is_normalized = |path: &str| path.split('/').all(|part| !matches!(part, "" | "." | ".."));
    if !relative_path.is_some_and(is_normalized) {
        pair.key
            .error("a file's path starts with `~/` or `/etc/`, and has no `.` or `..`");
    }
    Some((pair.name.into(), pair.value.text()?.into()))
}

/// Reads a host with an optional path prefix, and normalizes the host.
fn read_expected_denial(node: Node<'_>) -> Option<String> {
    let text = node.text()?;
    let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let host = Host::parse(host)
        .inspect_err(|error| node.error(error.to_string()))
        .ok()?;
    Some(format!("{host}{path}"))
}

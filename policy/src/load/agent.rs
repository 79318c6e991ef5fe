//! Reads the `agent` section of a profile.

use weir_l7::Host;

use crate::model::profile::AgentSpec;
use crate::syntax::node::Node;

pub(super) fn read(node: Node<'_>) -> Option<AgentSpec> {
    let fields = node.fields("`agent`", &["command", "files", "notice", "expected_denials"]);
    let files = fields.get("files").map(Node::map).unwrap_or_default().into_iter().filter_map(|pair| {
        let below = pair.name.strip_prefix("~/").or_else(|| pair.name.strip_prefix("/etc/"));
        if !below.is_some_and(|rest| rest.split('/').all(|part| !["", ".", ".."].contains(&part))) {
            pair.key.error("a file's path starts with `~/` or `/etc/`, and has no `.` or `..`");
        }
        Some((pair.name.into(), pair.value.text()?.into()))
    });
    Some(AgentSpec {
        files: files.collect(),
        notice: fields.text("notice").map(|(text, _)| text.into()),
        expected_denials: fields.list("expected_denials").filter_map(expected_denial).collect(),
        command: fields.require("command")?.text()?.into(),
    })
}

/// A host, in its one spelling, and the start of a path if one follows it.
fn expected_denial(node: Node<'_>) -> Option<String> {
    let text = node.text()?;
    let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let host = Host::parse(host).map_err(|error| node.error(error.to_string())).ok()?;
    Some(format!("{host}{path}"))
}

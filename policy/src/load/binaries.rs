//! This module reads the `binaries` list of a policy entry or a profile, which names the programs
//! that it applies to.

use super::pattern;
use crate::matcher::binaries::Binaries;
use crate::matcher::glob::Dialect;
use crate::syntax::keys;
use crate::syntax::message::quote;
use crate::syntax::node::{Node, TextNode};

/// Reads one item, `{ path: ... }`, and returns its path.
pub(super) fn read_item(node: Node<'_>) -> Option<TextNode<'_>> {
    if let Some(path) = node.scalar()
        && !node.is_null()
    {
        node.error_with_help(
            "a binary is a map, not a bare path",
            format!("write {}", quote(&format!("path: {path}"))),
        );
        return None;
    }

    let fields = node.fields("a binary", keys::BINARY);
    // `harness` has no effect in weir, but policies written for OpenShell have it. Reading it
    // reports a value that is not a boolean.
    fields.boolean("harness");
    let path = fields.require("path")?.text_node()?;
    if !path.text.starts_with(['/', '*', '{']) {
        path.node.warn_with_help(
            "this never matches: programs are known by their absolute paths",
            "`command -v NAME` prints one",
        );
    }
    Some(path)
}

/// Compiles the paths of one list. A path is a glob only if it contains `*`.
pub(super) fn compile(paths: &[TextNode<'_>]) -> Binaries {
    let mut binaries = Binaries::default();
    for &path in paths {
        if matches!(path.text, "/**" | "**") {
            binaries.any_program = true;
        } else if path.text.contains('*') {
            binaries
                .globs
                .push(pattern::compile_glob(path, Dialect::Narrow(b'/')));
        } else if path.text.starts_with('/') {
            binaries.paths.insert(path.text.into());
        }
    }
    binaries
}

//! These functions insert YAML into a text without reformatting what is already there.
//!
//! Each returns the new text, or `None` if the position is not one where it can insert.

use std::ops::Range;

use weir_policy::yaml::{NodeKind, YamlNode};

use crate::yaml_value::{Quoting, YamlValue};

/// Appends the items or pairs of `addition` to `collection`, a list or a map in `text`, in the
/// collection's own style.
pub(super) fn append_to(
    text: &str,
    collection: YamlNode<'_>,
    addition: &YamlValue,
) -> Option<String> {
    if collection.is_flow() {
        return append_to_flow(text, collection, addition);
    }

    // A block map is indented like its first key. A block list is indented like the dash of its
    // first item, which may be on an earlier line than the item.
    let first_child = collection.children().next()?.extent().start;
    let mut lines_upward = text.get(..line_end(text, first_child)?)?.lines().rev();
    let is_map = collection.kind() == NodeKind::Map;
    let opening_line = lines_upward.find(|line| is_map || line.trim_start().starts_with('-'))?;
    insert_lines_after(
        text,
        collection.extent().end,
        indent_of(opening_line),
        addition,
    )
}

fn append_to_flow(text: &str, collection: YamlNode<'_>, addition: &YamlValue) -> Option<String> {
    let members = addition.to_flow_members(Quoting::Json);
    let inside = collection.extent().start + 1;
    match collection.children().last().map(YamlNode::extent) {
        None => replace_range(text, inside..inside, &members),
        // The last key has no value, so there is no known position after it. Insert before the
        // first key instead.
        Some(last) if last.is_empty() => {
            replace_range(text, inside..inside, &format!("{members}, "))
        }
        // Insert directly after the last value, because a comma or a comment may follow it.
        Some(last) => replace_range(text, last.end..last.end, &format!(", {members}")),
    }
}

/// Inserts `value` in block style after the line that contains `offset`, using the text's own line
/// ending.
pub(super) fn insert_lines_after(
    text: &str,
    offset: usize,
    indent: usize,
    value: &YamlValue,
) -> Option<String> {
    let end = line_end(text, offset)?;
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let lines: String = value
        .to_block()
        .iter()
        .map(|line| format!("{newline}{:indent$}{line}", ""))
        .collect();
    replace_range(text, end..end, &lines)
}

/// Replaces the bytes of `text` in `range` with `replacement`.
pub(super) fn replace_range(text: &str, range: Range<usize>, replacement: &str) -> Option<String> {
    Some(
        [
            text.get(..range.start)?,
            replacement,
            text.get(range.end..)?,
        ]
        .concat(),
    )
}

/// Returns the indentation of the line that contains `offset`.
pub(super) fn indent_at(text: &str, offset: usize) -> Option<usize> {
    text.get(..line_end(text, offset)?)?
        .lines()
        .next_back()
        .map(indent_of)
}

fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

/// Returns the offset at which the line that contains `offset` ends, before its line ending.
fn line_end(text: &str, offset: usize) -> Option<usize> {
    let rest = text.get(offset..)?;
    Some(offset + rest.find(['\r', '\n']).unwrap_or(rest.len()))
}

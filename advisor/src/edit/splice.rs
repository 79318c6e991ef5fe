//! A policy's text as a tree that knows where each node is written, and can add to one without moving the rest.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, StructureStyle};
use weir_limits::policy::DEPTH;

use crate::yaml_value::Item;

#[derive(Clone)]
pub(crate) struct Node {
    body: Rc<Body>,
    /// To the end of its last word or bracket. Empty for a value that is left out.
    pub(crate) span: Range<usize>,
    /// It is an alias or has an anchor, so a change to it would show elsewhere too.
    pub(crate) shared: bool,
}

enum Body {
    Scalar {
        text: String,
        plain: bool,
    },
    /// A map's children are its keys and values in turn.
    Collection {
        is_map: bool,
        flow: bool,
        children: Vec<Node>,
    },
}

/// A list or a map whose end has not been read yet.
struct Open {
    start: usize,
    anchor: usize,
    is_map: bool,
    flow: bool,
    children: Vec<Node>,
}

impl Node {
    /// `None` if the text is not YAML, or is deeper than any policy.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (mut open, mut anchors) = (Vec::<Open>::new(), HashMap::<usize, Rc<Body>>::new());
        for event in Parser::new_from_str(text) {
            let (event, span) = event.ok()?;
            let (start, end) = (span.start.byte_offset()?, span.end.byte_offset()?);
            let (body, span, anchor, is_alias) = match &event {
                Event::Scalar { value, style, anchor_id, .. } => {
                    let plain = matches!(style, ScalarStyle::Plain { .. });
                    let is_absent = plain
                        && (value.is_empty()
                            || text.get(start..end)?.is_empty()
                            || (value == "~" && text.get(start..end)? != "~"));
                    let span = if is_absent { start..start } else { start..text.get(..end)?.trim_end().len() };
                    (Rc::new(Body::Scalar { text: value.to_string(), plain }), span, *anchor_id, false)
                }
                Event::Alias { anchor_id, .. } => (Rc::clone(anchors.get(anchor_id)?), start..end, 0, true),
                Event::SequenceStart { style, anchor_id, .. } | Event::MappingStart { style, anchor_id, .. } => {
                    let (is_map, flow) = (matches!(event, Event::MappingStart { .. }), *style == StructureStyle::Flow);
                    open.push(Open { start, anchor: *anchor_id, is_map, flow, children: Vec::new() });
                    (open.len() as u64 <= DEPTH.row().ceiling).then_some(())?;
                    continue;
                }
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                    let Open { start: opened, anchor, is_map, flow, children } = open.pop()?;
                    // A pair in a flow list is a map without braces.
                    let is_bracketed = flow && text.get(opened..)?.starts_with(['[', '{']);
                    let end = if is_bracketed { start + 1 } else { last_written(&children).unwrap_or(opened) };
                    (Rc::new(Body::Collection { is_map, flow, children }), opened..end, anchor, false)
                }
                _ => continue,
            };
            if anchor != 0 {
                anchors.insert(anchor, Rc::clone(&body));
            }
            let node = Self { body, span, shared: is_alias || anchor != 0 };
            match open.last_mut() {
                Some(parent) => parent.children.push(node),
                None => return Some(node),
            }
        }
        None
    }

    fn children(&self, of_map: bool) -> &[Self] {
        match &*self.body {
            Body::Collection { is_map, children, .. } if *is_map == of_map => children,
            _ => &[],
        }
    }

    pub(crate) fn items(&self) -> &[Self] {
        self.children(false)
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&Self, &Self)> {
        self.children(true).chunks_exact(2).map(|pair| (&pair[0], &pair[1]))
    }

    pub(crate) fn pair(&self, name: &str) -> Option<(&Self, &Self)> {
        self.pairs().find(|(key, _)| key.text() == name)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Self> {
        self.pair(name).map(|(_, value)| value)
    }

    /// Empty for anything but a scalar, and for null.
    pub(crate) fn text(&self) -> &str {
        match &*self.body {
            Body::Scalar { text, plain: true } if matches!(text.as_str(), "~" | "null" | "Null" | "NULL") => "",
            Body::Scalar { text, .. } => text.trim(),
            Body::Collection { .. } => "",
        }
    }

    pub(crate) fn text_of(&self, name: &str) -> &str {
        self.get(name).map_or("", Self::text)
    }

    pub(crate) fn list(&self, name: &str) -> &[Self] {
        self.get(name).map_or(&[], Self::items)
    }

    pub(crate) fn is_flow(&self) -> bool {
        matches!(*self.body, Body::Collection { flow: true, .. })
    }

    /// A copy of a scalar, or of a map of scalars.
    pub(crate) fn setting(&self) -> Item {
        let scalar = |node: &Self| match node.text() {
            word @ ("true" | "false") => Item::Bare(word.into()),
            word if word.parse::<u64>().is_ok() => Item::Bare(word.into()),
            text => Item::Text(text.into()),
        };
        match &*self.body {
            Body::Scalar { .. } => scalar(self),
            _ => Item::Map(self.pairs().map(|(key, value)| (key.text().into(), scalar(value))).collect()),
        }
    }

    /// `text`, with the items or pairs of `more` after this node's own, in the style that those are written in.
    pub(crate) fn extended(&self, text: &str, more: &Item) -> Option<String> {
        let Body::Collection { is_map, flow, children } = &*self.body else { return None };
        if *flow {
            let added = match more {
                Item::List(items) => items.iter().map(|item| item.flow(true)).collect::<Vec<_>>().join(", "),
                _ => more.members(true),
            };
            // Before the first, since what follows the last may be a comma, a comment or a key without a value.
            let (inside, comma) = (self.span.start + 1, if children.is_empty() { "" } else { ", " });
            return match children.last().filter(|last| !last.span.is_empty()) {
                Some(last) => spliced(text, last.span.end..last.span.end, &format!(", {added}")),
                None => spliced(text, inside..inside, &format!("{added}{comma}")),
            };
        }
        let first = children.first()?.span.start;
        let mut above = text.get(..line_end(text, first)?)?.lines().rev();
        let opening = above.find(|line| *is_map || line.trim_start().starts_with('-'))?;
        below(text, self.span.end, indent(opening), more)
    }
}

fn last_written(nodes: &[Node]) -> Option<usize> {
    nodes.iter().rev().find(|node| !node.span.is_empty()).map(|node| node.span.end)
}

/// `text`, with `item` on new lines after the one that `at` is in.
pub(crate) fn below(text: &str, at: usize, indent: usize, item: &Item) -> Option<String> {
    let (end, newline) = (line_end(text, at)?, if text.contains("\r\n") { "\r\n" } else { "\n" });
    let lines: String = item.block().iter().map(|line| format!("{newline}{:indent$}{line}", "")).collect();
    spliced(text, end..end, &lines)
}

pub(crate) fn spliced(text: &str, gone: Range<usize>, added: &str) -> Option<String> {
    Some([text.get(..gone.start)?, added, text.get(gone.end..)?].concat())
}

/// The indentation of the line that `at` is in.
pub(crate) fn indent_at(text: &str, at: usize) -> Option<usize> {
    text.get(..line_end(text, at)?)?.lines().next_back().map(indent)
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

fn line_end(text: &str, at: usize) -> Option<usize> {
    Some(text.get(at..)?.find(['\r', '\n']).map_or(text.len(), |length| at + length))
}

//! This module builds a [`YamlDocument`] from the events of `granit_parser`, and enforces the
//! limits as it goes.

use std::collections::HashMap;

use granit_parser::{Event, Marker, Parser, ScalarStyle, Span, StructureStyle};

use super::error::{YamlError, YamlErrorKind};
use super::tree::{NodeContent, NodeRecord, YamlDocument, to_u32};

/// The parser gives this anchor id to a node without an anchor.
const NO_ANCHOR: usize = 0;

/// Sets what the reader accepts. Depth, nodes and bytes are counted as if aliases were expanded.
#[derive(Clone, Copy, Debug)]
pub struct YamlOptions {
    /// Limits how deeply lists and maps are nested.
    pub max_depth: u64,
    /// Limits the number of aliases.
    pub max_aliases: u64,
    /// Limits the number of scalars, lists and maps.
    pub max_nodes: u64,
    /// Limits the total length of all scalars.
    pub max_bytes: u64,
    /// Accepts and ignores tags outside YAML's core schema.
    pub allow_custom_tags: bool,
    /// Accepts further documents after the first. Empty ones are always accepted.
    pub allow_multiple_documents: bool,
}

impl YamlOptions {
    /// Accepts any valid YAML. The caller must bound the size of the text, and its own walk of the
    /// tree.
    pub const UNRESTRICTED: Self = Self {
        max_depth: u64::MAX,
        max_aliases: u64::MAX,
        max_nodes: u64::MAX,
        max_bytes: u64::MAX,
        allow_custom_tags: true,
        allow_multiple_documents: true,
    };
}

impl<'a> YamlDocument<'a> {
    /// Parses `text`, and stops at the first syntax error or exceeded limit.
    pub fn parse(text: &'a str, options: &YamlOptions) -> Result<Self, YamlError> {
        // A YAML parser may take a NUL for the end of the file, and so drop the deny rules that
        // follow it.
        if let Some(offset) = text.find('\0') {
            let line = 1 + text[..offset].matches('\n').count();
            return Err(YamlError {
                kind: YamlErrorKind::Nul,
                offset,
                line,
            });
        }

        let mut builder = TreeBuilder {
            options,
            document: Self {
                text,
                records: Vec::new(),
                scalars: String::new(),
            },
            open_collections: Vec::new(),
            anchors: HashMap::new(),
            total: ExpandedSize::default(),
            alias_count: 0,
        };
        for event in Parser::new_from_str(text) {
            match event {
                Ok((event, span)) => builder
                    .push(&event, &span)
                    .map_err(|kind| error_at(span.start, kind))?,
                Err(error) => {
                    return Err(error_at(
                        *error.marker(),
                        YamlErrorKind::Syntax(Box::new(error)),
                    ));
                }
            }
        }
        Ok(builder.document)
    }
}

fn error_at(marker: Marker, kind: YamlErrorKind) -> YamlError {
    YamlError {
        kind,
        offset: marker.byte_offset().unwrap_or(0),
        line: marker.line(),
    }
}

fn offset_of(marker: Marker) -> u32 {
    to_u32(marker.byte_offset().unwrap_or(0))
}

/// The size that a node would have if its aliases were expanded.
#[derive(Clone, Copy, Default)]
struct ExpandedSize {
    nodes: u64,
    bytes: u64,
    depth: u64,
}

/// A list or a map whose end has not been read yet.
struct OpenCollection {
    index: usize,
    anchor_id: usize,
    /// Holds the document's total size at the point where the collection started.
    total_before: ExpandedSize,
    max_child_depth: u64,
}

/// A complete node that aliases may refer to.
#[derive(Clone, Copy)]
struct Anchor {
    index: usize,
    size: ExpandedSize,
}

struct TreeBuilder<'a, 'o> {
    options: &'o YamlOptions,
    document: YamlDocument<'a>,
    open_collections: Vec<OpenCollection>,
    anchors: HashMap<usize, Anchor>,
    total: ExpandedSize,
    alias_count: u64,
}

impl TreeBuilder<'_, '_> {
    /// Adds one parser event to the tree.
    fn push(&mut self, event: &Event<'_>, span: &Span) -> Result<(), YamlErrorKind> {
        if !self.options.allow_custom_tags
            && event.tag().is_some_and(|tag| !tag.is_yaml_core_schema())
        {
            return Err(YamlErrorKind::CustomTag);
        }
        let index = self.document.records.len();
        let starts_another_document =
            index > 0 && self.open_collections.is_empty() && event.is_node();
        if starts_another_document && !self.options.allow_multiple_documents {
            let is_empty = matches!(event.scalar(), Some(("" | "~", ScalarStyle::Plain { .. })));
            return if is_empty {
                Ok(())
            } else {
                Err(YamlErrorKind::SecondDocument)
            };
        }

        let mut alias_depth = 0;
        let content = match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                ..
            } => {
                let size = ExpandedSize {
                    nodes: 1,
                    bytes: value.len() as u64,
                    depth: 0,
                };
                self.add_to_total(size);
                self.finish_node(index, *anchor_id, size);

                let start = to_u32(self.document.scalars.len());
                self.document.scalars.push_str(value);
                NodeContent::Scalar {
                    value: start..to_u32(self.document.scalars.len()),
                    is_unquoted: matches!(style, ScalarStyle::Plain { .. }),
                    has_string_tag: event.tag().is_some_and(|tag| tag.suffix() == "str"),
                    has_anchor: *anchor_id != NO_ANCHOR,
                }
            }
            Event::Alias { anchor_id, .. } => {
                // An anchor is registered only once its node is complete.
                let anchor = *self
                    .anchors
                    .get(anchor_id)
                    .ok_or(YamlErrorKind::RecursiveAlias)?;
                self.alias_count += 1;
                self.add_to_total(anchor.size);
                self.finish_node(index, NO_ANCHOR, anchor.size);
                alias_depth = anchor.size.depth;
                NodeContent::Alias {
                    target_index: to_u32(anchor.index),
                }
            }
            Event::SequenceStart {
                style, anchor_id, ..
            }
            | Event::MappingStart {
                style, anchor_id, ..
            } => {
                let open = OpenCollection {
                    index,
                    anchor_id: *anchor_id,
                    total_before: self.total,
                    max_child_depth: 0,
                };
                self.open_collections.push(open);
                self.add_to_total(ExpandedSize {
                    nodes: 1,
                    bytes: 0,
                    depth: 0,
                });
                NodeContent::Collection {
                    end_index: to_u32(index + 1),
                    closing_offset: 0,
                    is_map: matches!(event, Event::MappingStart { .. }),
                    is_flow: *style == StructureStyle::Flow,
                    has_anchor: *anchor_id != NO_ANCHOR,
                }
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                self.close_collection(span);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.document.records.push(NodeRecord {
            content,
            span: offset_of(span.start)..offset_of(span.end),
            line: to_u32(span.start.line()),
        });

        self.check_limits(self.open_collections.len() as u64 + alias_depth)
    }

    /// Completes the innermost open collection, whose closing event is at `span`.
    fn close_collection(&mut self, span: &Span) {
        let Some(open) = self.open_collections.pop() else {
            return;
        };
        let record_count = to_u32(self.document.records.len());
        let content = &mut self.document.records[open.index].content;
        if let NodeContent::Collection {
            end_index,
            closing_offset,
            ..
        } = content
        {
            *end_index = record_count;
            *closing_offset = offset_of(span.start);
        }

        let size = ExpandedSize {
            nodes: self.total.nodes - open.total_before.nodes,
            bytes: self.total.bytes - open.total_before.bytes,
            depth: open.max_child_depth + 1,
        };
        self.finish_node(open.index, open.anchor_id, size);
    }

    /// Adds to the document's total size. Nested aliases grow it exponentially, so the sums
    /// saturate.
    fn add_to_total(&mut self, size: ExpandedSize) {
        self.total.nodes = self.total.nodes.saturating_add(size.nodes);
        self.total.bytes = self.total.bytes.saturating_add(size.bytes);
    }

    /// Registers the anchor of a complete node, and passes the node's depth up to its parent.
    fn finish_node(&mut self, index: usize, anchor_id: usize, size: ExpandedSize) {
        if anchor_id != NO_ANCHOR {
            self.anchors.insert(anchor_id, Anchor { index, size });
        }
        if let Some(parent) = self.open_collections.last_mut() {
            parent.max_child_depth = parent.max_child_depth.max(size.depth);
        }
    }

    fn check_limits(&self, depth: u64) -> Result<(), YamlErrorKind> {
        if depth > self.options.max_depth {
            Err(YamlErrorKind::TooDeep)
        } else if self.alias_count > self.options.max_aliases {
            Err(YamlErrorKind::TooManyAliases)
        } else if self.total.nodes > self.options.max_nodes {
            Err(YamlErrorKind::TooManyNodes)
        } else if self.total.bytes > self.options.max_bytes {
            Err(YamlErrorKind::TooLarge)
        } else {
            Ok(())
        }
    }
}

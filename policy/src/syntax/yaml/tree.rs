//! This module defines the parsed YAML tree and the handles for walking it.
//!
//! The tree is one flat vector in which each node is followed by its descendants, because a policy
//! may have millions of nodes.

use std::ops::Range;

/// A parsed YAML text.
pub struct YamlDocument<'a> {
    pub(super) text: &'a str,
    /// Holds the nodes in the order in which they were written.
    pub(super) records: Vec<NodeRecord>,
    /// Holds the unescaped values of all scalars, one after another.
    pub(super) scalars: String,
}

/// The stored form of one node.
pub(super) struct NodeRecord {
    pub(super) content: NodeContent,
    /// Gives the bytes of the text at which the parser reported the node. For a collection, this is
    /// only its opening.
    pub(super) span: Range<u32>,
    pub(super) line: u32,
}

/// The part of a [`NodeRecord`] that depends on the type of node.
///
/// `has_anchor` is repeated in the variants so that it fits into their padding.
pub(super) enum NodeContent {
    Scalar {
        /// Locates the value in [`YamlDocument::scalars`].
        value: Range<u32>,
        is_unquoted: bool,
        has_string_tag: bool,
        has_anchor: bool,
    },
    Collection {
        /// Gives the index of the first record after this node's descendants.
        end_index: u32,
        /// Gives the offset in the text of the closing bracket, if the collection has brackets.
        closing_offset: u32,
        is_map: bool,
        is_flow: bool,
        has_anchor: bool,
    },
    Alias {
        target_index: u32,
    },
}

/// The type of a YAML node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    /// The node is a scalar without quotes, so it may stand for a number, a boolean or null.
    Plain,
    /// The node is a scalar that can only be a string: it is quoted, is a block scalar, or has the
    /// tag `!!str`.
    Quoted,
    /// The node is a sequence.
    List,
    /// The node is a mapping.
    Map,
}

/// A handle to a scalar, a list or a map. An alias appears as the node that it refers to.
#[derive(Clone, Copy)]
pub struct YamlNode<'a> {
    document: &'a YamlDocument<'a>,
    /// Locates the node's record, which is never an alias.
    index: u32,
    /// Locates the record that was written at this position. It differs from `index` only for an
    /// alias.
    written_index: u32,
}

/// Converts an offset or an index for storage. Every caller limits its input to far less than 4
/// GiB.
pub(super) fn to_u32(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}

fn to_usize_range(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl YamlDocument<'_> {
    /// Returns the top node of the first document, or `None` if the text has only comments.
    pub fn root(&self) -> Option<YamlNode<'_>> {
        self.roots().next()
    }

    /// Returns the top node of each document in the text.
    pub fn roots(&self) -> impl Iterator<Item = YamlNode<'_>> {
        self.siblings(0..to_u32(self.records.len()))
    }

    /// Returns the outermost nodes in a range of records, skipping their descendants.
    fn siblings(&self, mut indexes: Range<u32>) -> impl Iterator<Item = YamlNode<'_>> {
        std::iter::from_fn(move || {
            let written_index = indexes.next()?;
            let mut index = written_index;
            match self.records[written_index as usize].content {
                NodeContent::Collection { end_index, .. } => indexes.start = end_index,
                NodeContent::Alias { target_index } => index = target_index,
                NodeContent::Scalar { .. } => {}
            }
            Some(YamlNode {
                document: self,
                index,
                written_index,
            })
        })
    }
}

impl<'a> YamlNode<'a> {
    fn record(self) -> &'a NodeRecord {
        &self.document.records[self.index as usize]
    }

    /// Returns the type of the node.
    pub fn kind(self) -> NodeKind {
        match self.record().content {
            NodeContent::Collection { is_map: true, .. } => NodeKind::Map,
            NodeContent::Collection { is_map: false, .. } => NodeKind::List,
            NodeContent::Scalar {
                is_unquoted: true,
                has_string_tag: false,
                ..
            } => NodeKind::Plain,
            _ => NodeKind::Quoted,
        }
    }

    /// Returns the value of a scalar, or `None` for a list or a map.
    pub fn scalar(self) -> Option<&'a str> {
        match &self.record().content {
            NodeContent::Scalar { value, .. } => {
                Some(&self.document.scalars[to_usize_range(value)])
            }
            _ => None,
        }
    }

    /// Returns whether the node is one of YAML's spellings of null, which include an omitted value.
    pub fn is_null(self) -> bool {
        self.kind() == NodeKind::Plain
            && matches!(self.scalar(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    /// Returns the items of a list, or the keys and values of a map in alternation.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let indexes = match self.record().content {
            NodeContent::Collection { end_index, .. } => self.index + 1..end_index,
            _ => 0..0,
        };
        self.document.siblings(indexes)
    }

    /// Returns the items of a list, or nothing for any other node.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.children_if(NodeKind::List)
    }

    /// Returns each key of a map with its value, or nothing for any other node.
    pub fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children_if(NodeKind::Map);
        std::iter::from_fn(move || Some((children.next()?, children.next()?)))
    }

    fn children_if(self, kind: NodeKind) -> impl Iterator<Item = Self> {
        let max_children = if self.kind() == kind { usize::MAX } else { 0 };
        self.children().take(max_children)
    }

    /// Returns the line on which the node starts, counted from 1. For an alias, this is the line of
    /// its anchor.
    pub fn line(self) -> u32 {
        self.record().line
    }

    /// Returns the bytes that a diagnostic should point at: a whole scalar, or the opening of a
    /// collection. For an alias, they are those of its anchor.
    pub fn span(self) -> Range<usize> {
        to_usize_range(&self.record().span)
    }

    /// Returns whether the node is a list or a map in flow style, such as `[a, b]`.
    pub fn is_flow(self) -> bool {
        matches!(
            self.record().content,
            NodeContent::Collection { is_flow: true, .. }
        )
    }

    /// Returns whether the node is an alias or has an anchor, so that an edit to it could show
    /// elsewhere too.
    pub fn is_shared(self) -> bool {
        matches!(
            self.record().content,
            NodeContent::Scalar {
                has_anchor: true,
                ..
            } | NodeContent::Collection {
                has_anchor: true,
                ..
            }
        )
    }

    /// Returns the bytes that the node occupies in the text, up to the end of its last word or
    /// bracket.
    ///
    /// The range is empty for an omitted value, and covers only `*name` for an alias. This method
    /// recurses into block collections, so call it only on a document that was parsed with a
    /// `max_depth`.
    pub fn extent(self) -> Range<usize> {
        let record = &self.document.records[self.written_index as usize];
        let Range { start, end } = to_usize_range(&record.span);
        let text = self.document.text;

        match record.content {
            NodeContent::Alias { .. } => start..end,
            NodeContent::Scalar { is_unquoted, .. } => {
                let written = text.get(start..end).unwrap_or_default();
                let value = self.scalar().unwrap_or_default();
                // The parser may report an omitted value as `~`, with the span of a neighboring
                // token.
                let is_omitted =
                    is_unquoted && (value.is_empty() || (value == "~" && written != "~"));
                if is_omitted {
                    start..start
                } else {
                    start..start + written.trim_end().len()
                }
            }
            NodeContent::Collection {
                is_flow,
                closing_offset,
                ..
            } => {
                // A pair in a flow list, as in `[a: b]`, is a flow map without braces.
                let has_brackets = is_flow
                    && text
                        .get(start..)
                        .is_some_and(|rest| rest.starts_with(['[', '{']));
                if has_brackets {
                    return start..closing_offset as usize + 1;
                }
                let last_written = self
                    .children()
                    .map(Self::extent)
                    .filter(|extent| !extent.is_empty())
                    .last();
                start..last_written.map_or(start, |extent| extent.end)
            }
        }
    }
}

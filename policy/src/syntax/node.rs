//! This module reads YAML nodes as text, numbers, booleans and lists.
//!
//! A method that finds the wrong type adds an error to the file's report and returns nothing, so
//! the loader can continue and find further errors.

use std::ops::Range;
use std::str::FromStr;

use super::message::{Message, quote, suggest};
use super::report::Report;
use super::yaml::{NodeKind, YamlNode};

/// A YAML node that can report errors at its own position.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    yaml: YamlNode<'a>,
    report: &'a Report<'a>,
}

/// A string from the file, together with its node so that a later check can report an error at it.
#[derive(Clone, Copy)]
pub(crate) struct TextNode<'a> {
    pub(crate) text: &'a str,
    pub(crate) node: Node<'a>,
}

impl<'a> Node<'a> {
    pub(super) fn new(yaml: YamlNode<'a>, report: &'a Report<'a>) -> Self {
        Self { yaml, report }
    }

    /// Returns the report of the file that the node is in.
    pub(crate) fn report(self) -> &'a Report<'a> {
        self.report
    }

    /// Returns whether the node is a scalar, a list or a map.
    pub(crate) fn kind(self) -> NodeKind {
        self.yaml.kind()
    }

    /// Returns the line on which the node starts.
    pub(crate) fn line(self) -> u32 {
        self.yaml.line()
    }

    /// Returns the bytes of the file that a diagnostic about the node points at.
    pub(crate) fn span(self) -> Range<usize> {
        self.yaml.span()
    }

    /// Returns the value of a scalar, even a null one. Unlike [`Self::text`], it reports no error
    /// for other nodes.
    pub(crate) fn scalar(self) -> Option<&'a str> {
        self.yaml.scalar()
    }

    /// Returns the items of a list, or the keys and values of a map in alternation.
    pub(crate) fn children(self) -> impl Iterator<Item = Self> {
        self.yaml
            .children()
            .map(move |child| Self::new(child, self.report))
    }

    /// Returns each key of a map with its value, without checking them.
    pub(crate) fn raw_pairs(self) -> impl Iterator<Item = (Self, Self)> {
        self.yaml
            .pairs()
            .map(move |(key, value)| (Self::new(key, self.report), Self::new(value, self.report)))
    }

    /// Returns whether the value is null or omitted.
    pub(crate) fn is_null(self) -> bool {
        self.yaml.is_null()
    }

    /// Returns whether the node is null, or an empty string, list or map.
    pub(crate) fn is_empty(self) -> bool {
        match self.scalar() {
            Some(text) => text.is_empty() || self.is_null(),
            None => self.children().next().is_none(),
        }
    }

    /// Reports an error at this node.
    pub(crate) fn error(self, text: impl Into<String>) {
        self.report.error(self.span(), Message::new(text));
    }

    /// Reports an error at this node, with a line that says how to fix it.
    pub(crate) fn error_with_help(self, text: impl Into<String>, help: impl Into<String>) {
        self.report
            .error(self.span(), Message::with_help(text, help));
    }

    /// Reports a warning at this node.
    pub(crate) fn warn(self, text: impl Into<String>) {
        self.report.warn(self.span(), Message::new(text));
    }

    /// Reports a warning at this node, with a line that says how to fix it.
    pub(crate) fn warn_with_help(self, text: impl Into<String>, help: impl Into<String>) {
        self.report
            .warn(self.span(), Message::with_help(text, help));
    }

    /// Reports that the node is not of the `expected` type, which is a phrase such as `a list`.
    pub(super) fn type_error(self, expected: &str) {
        let found = match self.kind() {
            NodeKind::List => "a list".to_owned(),
            NodeKind::Map => "a map".to_owned(),
            NodeKind::Plain if self.is_null() => "no value".to_owned(),
            NodeKind::Plain | NodeKind::Quoted => quote(self.scalar().unwrap_or_default()),
        };
        self.error(format!("expected {expected}, found {found}"));
    }

    /// Reads a string, which is any scalar other than null.
    pub(crate) fn text(self) -> Option<&'a str> {
        if self.scalar().is_none() || self.is_null() {
            self.type_error("text");
            return None;
        }
        self.scalar()
    }

    /// Reads a string as [`Self::text`] does, and keeps the node with it.
    pub(crate) fn text_node(self) -> Option<TextNode<'a>> {
        Some(TextNode {
            text: self.text()?,
            node: self,
        })
    }

    /// Reads a whole number, quoted or not, that fits in `T`. `expected` describes it in the error
    /// message.
    pub(crate) fn number<T: FromStr>(self, expected: &str) -> Option<T> {
        let number = self.scalar().and_then(parse_whole_number);
        if number.is_none() {
            self.type_error(expected);
        }
        number
    }

    /// Reads `true` or `false`, quoted or not and in any letter case.
    pub(crate) fn boolean(self) -> Option<bool> {
        let value = self
            .scalar()
            .and_then(|text| lookup_keyword(text, &[("true", true), ("false", false)]));
        if value.is_none() {
            self.type_error("`true` or `false`");
        }
        value
    }

    /// Reads the items of a list. Null counts as an empty list.
    pub(crate) fn list(self) -> impl Iterator<Item = Self> {
        if self.kind() != NodeKind::List && !self.is_null() {
            self.type_error("a list");
        }
        self.yaml
            .items()
            .map(move |item| Self::new(item, self.report))
    }
}

fn parse_whole_number<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    // Some YAML readers take a leading zero to mean octal.
    if text.starts_with('0') && text != "0" {
        return None;
    }
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// Returns the value that `keywords` gives to `text`, ignoring letter case and surrounding spaces.
pub(crate) fn lookup_keyword<T: Copy>(text: &str, keywords: &[(&str, T)]) -> Option<T> {
    let found = keywords
        .iter()
        .find(|(keyword, _)| keyword.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value)
}

/// Returns the help line for a `text` that is none of the `keywords`.
pub(crate) fn suggest_keyword<T>(text: &str, keywords: &[(&str, T)]) -> String {
    suggest(text, keywords.iter().map(|(keyword, _)| *keyword))
}

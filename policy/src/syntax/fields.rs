//! This module reads YAML maps, and reports keys that are unknown, repeated or missing.

use std::collections::HashMap;

use super::message::{Message, quote, suggest};
use super::node::{Node, TextNode, lookup_keyword, suggest_keyword};
use super::yaml::NodeKind;

/// One key of a map, with its value.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    /// Holds the text of `key`.
    pub(crate) name: &'a str,
    pub(crate) key: Node<'a>,
    pub(crate) value: Node<'a>,
}

/// A map with a fixed set of keys, such as an endpoint. It holds only the known keys, and each of
/// them once.
pub(crate) struct Fields<'a> {
    /// Holds the map itself, for errors about it as a whole.
    pub(crate) node: Node<'a>,
    /// Names the map in messages, such as `an endpoint`.
    description: &'static str,
    /// Is set if a misspelt key or a wrong type has been reported. A missing key is then probably
    /// the same mistake.
    has_errors: bool,
    pub(crate) pairs: Vec<Pair<'a>>,
}

impl<'a> Node<'a> {
    /// Reads a map whose keys the author chooses, such as `network_policies`. Null counts as an
    /// empty map.
    pub(crate) fn map(self) -> Vec<Pair<'a>> {
        let mut line_by_name = HashMap::new();
        let mut pairs = Vec::new();
        for pair in self.named_pairs("a map") {
            match line_by_name.insert(pair.name, pair.key.line()) {
                Some(earlier_line) => pair.report_repeated(earlier_line),
                None => pairs.push(pair),
            }
        }
        pairs
    }

    /// Reads a map that may have only the `known` keys. `description` names the map in messages,
    /// with its article.
    pub(crate) fn fields(self, description: &'static str, known: &[impl AsRef<str>]) -> Fields<'a> {
        let errors_before = self.report().error_count();
        let mut pairs: Vec<Pair<'a>> = Vec::new();
        for pair in self.named_pairs(description) {
            if !known.iter().any(|key| key.as_ref() == pair.name) {
                let text = format!("unknown key {} in {description}", quote(pair.name));
                let help = suggest(pair.name, known.iter().map(AsRef::as_ref));
                if self.report().is_profile {
                    pair.key.warn_with_help(text, help);
                } else {
                    pair.key.error_with_help(text, help);
                }
            } else if let Some(earlier) = pairs.iter().find(|earlier| earlier.name == pair.name) {
                pair.report_repeated(earlier.key.line());
            } else {
                pairs.push(pair);
            }
        }
        Fields {
            node: self,
            description,
            has_errors: self.report().error_count() > errors_before,
            pairs,
        }
    }

    /// Returns the pairs whose keys are ordinary strings, and reports the others.
    fn named_pairs(self, description: &str) -> impl Iterator<Item = Pair<'a>> + use<'a> {
        if self.kind() != NodeKind::Map && !self.is_null() {
            self.type_error(&format!("{description} (`key: value`)"));
        }
        self.raw_pairs().filter_map(|(key, value)| {
            let name = key.text()?;
            if name == "<<" && key.kind() == NodeKind::Plain {
                key.error_with_help(
                    "merge keys (`<<`) are not supported",
                    "use an alias for a whole value, or repeat the keys",
                );
                return None;
            }
            Some(Pair { name, key, value })
        })
    }
}

impl Pair<'_> {
    fn report_repeated(&self, earlier_line: u32) {
        self.key.error_with_help(
            format!("the key {} is repeated", quote(self.name)),
            format!("it is also on line {earlier_line}"),
        );
    }
}

impl<'a> Fields<'a> {
    /// Returns the value of the key `name`, if the map has that key.
    pub(crate) fn get(&self, name: &str) -> Option<Node<'a>> {
        self.pairs
            .iter()
            .find(|pair| pair.name == name)
            .map(|pair| pair.value)
    }

    /// Returns the value of `name` unless it is null or empty, which means the same as omitting the
    /// key.
    pub(crate) fn non_empty(&self, name: &str) -> Option<Node<'a>> {
        self.get(name).filter(|node| !node.is_empty())
    }

    /// Returns the value of `name`, and reports an error if the key is missing.
    pub(crate) fn require(&self, name: &str) -> Option<Node<'a>> {
        let value = self.get(name);
        if value.is_none() {
            self.report_missing(Message::new(format!("{} needs `{name}`", self.description)));
        }
        value
    }

    /// Reports that something is missing from the map, unless an earlier error probably explains
    /// why.
    pub(crate) fn report_missing(&self, message: Message) {
        if !self.has_errors {
            self.node.report().error(self.node.span(), message);
        }
    }

    /// Reads the string under `name`. An empty string counts as omitted.
    pub(crate) fn text(&self, name: &str) -> Option<TextNode<'a>> {
        self.get(name)?
            .text_node()
            .filter(|value| !value.text.is_empty())
    }

    /// Reads the string under `name` as [`Self::text`] does, and converts it to an owned type.
    pub(crate) fn string<T: From<&'a str>>(&self, name: &str) -> Option<T> {
        self.text(name).map(|value| value.text.into())
    }

    /// Reads the boolean under `name`.
    pub(crate) fn boolean(&self, name: &str) -> Option<bool> {
        self.get(name)?.boolean()
    }

    /// Reads the boolean under `name`, which is false by default.
    pub(crate) fn is_true(&self, name: &str) -> bool {
        self.boolean(name).unwrap_or(false)
    }

    /// Reads the list under `name`, which is empty by default.
    pub(crate) fn list(&self, name: &str) -> impl Iterator<Item = Node<'a>> + use<'a> {
        self.get(name).into_iter().flat_map(Node::list)
    }

    /// Reads the list of strings under `name`, which is empty by default.
    pub(crate) fn text_list(&self, name: &str) -> Vec<TextNode<'a>> {
        self.list(name).filter_map(Node::text_node).collect()
    }

    /// Reads the map under `name`, whose keys the author chooses. It is empty by default.
    pub(crate) fn map(&self, name: &str) -> Vec<Pair<'a>> {
        self.get(name).map(Node::map).unwrap_or_default()
    }

    /// Reads one of the `keywords`, in any letter case, and returns the value that goes with it.
    pub(crate) fn keyword<T: Copy>(&self, name: &str, keywords: &[(&str, T)]) -> Option<T> {
        let TextNode { text, node } = self.text(name)?;
        let value = lookup_keyword(text, keywords);
        if value.is_none() {
            node.error_with_help(
                format!("{} is not a value of `{name}`", quote(text)),
                suggest_keyword(text, keywords),
            );
        }
        value
    }
}

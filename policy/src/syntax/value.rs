//! Typed reading of YAML nodes. A reader that finds the wrong thing reports it and returns nothing.

use std::collections::HashMap;
use std::str::FromStr;

use crate::syntax::diagnostic::{Message, quote, suggest};
use crate::syntax::node::Node;
use crate::syntax::yaml::NodeKind;

/// A map whose keys are all known, each given once.
pub(crate) struct Fields<'a> {
    node: Node<'a>,
    what: &'static str,
    /// Did a misspelt key or the wrong shape get reported already? Then what is missing is no news.
    flawed: bool,
    pub(crate) pairs: Vec<Pair<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    pub(crate) name: &'a str,
    pub(crate) key: Node<'a>,
    pub(crate) value: Node<'a>,
}

impl<'a> Fields<'a> {
    pub(crate) fn get(&self, name: &str) -> Option<Node<'a>> {
        self.pairs.iter().find(|pair| pair.name == name).map(|pair| pair.value)
    }

    /// The field, unless it is an empty string, list or map, which mean the same as leaving it out.
    pub(crate) fn filled(&self, name: &str) -> Option<Node<'a>> {
        self.get(name).filter(|node| !node.is_empty())
    }

    pub(crate) fn require(&self, name: &str) -> Option<Node<'a>> {
        let found = self.get(name);
        if found.is_none() {
            self.lacks(format!("{} needs `{name}`", self.what));
        }
        found
    }

    /// Reports that something is missing from the map.
    pub(crate) fn lacks(&self, message: impl Into<Message>) {
        if !self.flawed {
            self.node.error(message);
        }
    }

    /// The field's text and its node, unless it is absent or empty.
    pub(crate) fn text(&self, name: &str) -> Option<(&'a str, Node<'a>)> {
        let node = self.get(name)?;
        node.text().filter(|text| !text.is_empty()).map(|text| (text, node))
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.get(name)?.flag()
    }

    pub(crate) fn list(&self, name: &str) -> impl Iterator<Item = Node<'a>> + use<'a> {
        self.get(name).into_iter().flat_map(Node::list)
    }

    /// One of a few words, in any letter case.
    pub(crate) fn choice<T: Copy>(&self, name: &str, words: &[(&str, T)]) -> Option<T> {
        let (text, node) = self.text(name)?;
        let found = lookup(text, words);
        if found.is_none() {
            node.error((format!("{} is not a value of `{name}`", quote(text)), suggest_word(text, words)));
        }
        found
    }
}

pub(crate) fn lookup<T: Copy>(text: &str, words: &[(&str, T)]) -> Option<T> {
    words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())).map(|&(_, meaning)| meaning)
}

pub(crate) fn suggest_word<T>(text: &str, words: &[(&str, T)]) -> String {
    suggest(text, words.iter().map(|(word, _)| *word))
}

impl<'a> Node<'a> {
    pub(crate) fn error(self, message: impl Into<Message>) {
        self.report().error(self.span(), message);
    }

    pub(crate) fn warn(self, message: impl Into<Message>) {
        self.report().warn(self.span(), message);
    }

    pub(crate) fn is_null(self) -> bool {
        self.shape() == NodeKind::Plain && matches!(self.scalar(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    pub(crate) fn is_empty(self) -> bool {
        self.is_null() || self.scalar().map_or_else(|| self.children().next().is_none(), str::is_empty)
    }

    fn expected(self, what: &str) {
        let found = match self.shape() {
            _ if self.is_null() => "no value".to_owned(),
            NodeKind::List => "a list".to_owned(),
            NodeKind::Map => "a map".to_owned(),
            _ => quote(self.scalar().unwrap_or_default()),
        };
        self.error(format!("expected {what}, found {found}"));
    }

    pub(crate) fn text(self) -> Option<&'a str> {
        let text = self.scalar().filter(|_| !self.is_null());
        if text.is_none() {
            self.expected("text");
        }
        text
    }

    /// A whole number, quoted or not, that `T` can hold.
    pub(crate) fn number<T: FromStr>(self, what: &str) -> Option<T> {
        // A leading zero is octal to some YAML readers.
        let text = self.scalar().map(str::trim).filter(|text| *text == "0" || !text.starts_with('0'));
        let number = text.and_then(|text| text.strip_suffix(".0").unwrap_or(text).parse().ok());
        if number.is_none() {
            self.expected(what);
        }
        number
    }

    pub(crate) fn flag(self) -> Option<bool> {
        let flag = self.scalar().and_then(|text| lookup(text, &[("true", true), ("false", false)]));
        if flag.is_none() {
            self.expected("`true` or `false`");
        }
        flag
    }

    pub(crate) fn list(self) -> impl Iterator<Item = Node<'a>> {
        let is_list = self.shape() == NodeKind::List;
        if !is_list && !self.is_null() {
            self.expected("a list");
        }
        self.children().take_while(move |_| is_list)
    }

    /// A map with keys of the author's choosing.
    pub(crate) fn map(self) -> Vec<Pair<'a>> {
        let mut lines = HashMap::new();
        let first = |pair: &Pair<'a>| match lines.insert(pair.name, pair.key.line()) {
            Some(line) => {
                pair.repeats(line);
                false
            }
            None => true,
        };
        self.pairs("a map").filter(first).collect()
    }

    /// A map with only these keys. `what` names it in messages, with its article.
    pub(crate) fn fields(self, what: &'static str, known: &[impl AsRef<str>]) -> Fields<'a> {
        let before = self.report().error_count();
        let mut pairs: Vec<Pair<'a>> = Vec::new();
        for pair in self.pairs(what) {
            if !known.iter().any(|key| key.as_ref() == pair.name) {
                let cause = format!("unknown key {} in {what}", quote(pair.name));
                let message = (cause, suggest(pair.name, known.iter().map(AsRef::as_ref)));
                if self.report().is_profile { pair.key.warn(message) } else { pair.key.error(message) }
            } else if let Some(first) = pairs.iter().find(|first| first.name == pair.name) {
                pair.repeats(first.key.line());
            } else {
                pairs.push(pair);
            }
        }
        Fields { node: self, what, flawed: self.report().error_count() > before, pairs }
    }

    fn pairs(self, what: &str) -> impl Iterator<Item = Pair<'a>> + use<'a> {
        let is_map = self.shape() == NodeKind::Map;
        if !is_map && !self.is_null() {
            self.expected(&format!("{what} (`key: value`)"));
        }
        let mut children = self.children().take_while(move |_| is_map);
        std::iter::from_fn(move || Some((children.next()?, children.next()?))).filter_map(|(key, value)| {
            let name = key.text()?;
            if name == "<<" && key.shape() == NodeKind::Plain {
                key.error((
                    "merge keys (`<<`) are not supported",
                    "use an alias for a whole value, or repeat the keys",
                ));
                return None;
            }
            Some(Pair { name, key, value })
        })
    }
}

impl Pair<'_> {
    fn repeats(&self, line: u32) {
        self.key.error((format!("the key {} is repeated", quote(self.name)), format!("it is also on line {line}")));
    }
}

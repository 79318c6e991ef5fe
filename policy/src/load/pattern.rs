//! Reads globs, matchers and paths, and warns about those that can never match.

use crate::matcher::endpoint::PathScope;
use crate::matcher::glob::{Dialect, Glob, GlobError, SPECIAL};
use crate::matcher::rule::Matcher;
use crate::syntax::diagnostic::quote;
use crate::syntax::keys;
use crate::syntax::node::Node;
use crate::syntax::yaml::NodeKind;

/// A malformed pattern fails closed: it allows nothing, and denies everything.
pub(super) fn glob(text: &str, node: Node<'_>, dialect: Dialect) -> Glob {
    Glob::new(text, dialect).unwrap_or_else(|error| {
        let denies = matches!(dialect, Dialect::Wide(_));
        if error == GlobError::TooLong {
            node.error(error.to_string());
        } else {
            let outcome = if denies { "denies everything" } else { "matches nothing" };
            let cause = format!("this pattern is malformed, so it {outcome}: {error}");
            node.warn((cause, "put a `\\` before a bracket or a brace that stands for itself"));
        }
        Glob::constant(denies)
    })
}

/// The patterns of a matcher, as written: one, or `{any: [...]}`.
pub(super) fn alternatives(node: Node<'_>) -> Vec<(&str, Node<'_>)> {
    match node.shape() {
        NodeKind::Map if node.report().is_profile => {
            let fields = node.fields("a matcher", &["any", "glob"]);
            if fields.filled("any").or(fields.filled("glob")).is_none() {
                node.error("a matcher needs `glob` or `any`");
            }
            fields.list("any").chain(fields.filled("glob")).filter_map(pattern).collect()
        }
        NodeKind::Map => {
            let Some(any) = node.fields("a matcher", keys::ANY).require("any") else { return Vec::new() };
            if any.is_empty() {
                any.error("`any` needs at least one pattern");
            }
            any.list().filter_map(pattern).collect()
        }
        NodeKind::List => {
            node.error(("a matcher is one pattern, not a list", "for several, write `{ any: [a, b] }`"));
            Vec::new()
        }
        _ => pattern(node).into_iter().collect(),
    }
}

fn pattern(node: Node<'_>) -> Option<(&str, Node<'_>)> {
    let text = node.text()?;
    let number = text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    if text.is_empty() {
        node.error("a pattern may not be empty");
    } else if node.shape() == NodeKind::Plain && number {
        node.error(("a pattern is text, not a number", format!("write {}", quote(&format!("\"{text}\"")))));
    }
    Some((text, node))
}

pub(super) fn matcher(patterns: &[(&str, Node<'_>)], dialect: Dialect) -> Matcher {
    Matcher(patterns.iter().map(|&(text, node)| glob(text, node, dialect)).collect())
}

/// A map from names to matchers.
pub(super) fn matchers(node: Option<Node<'_>>, dialect: Dialect) -> Box<[(Box<str>, Matcher)]> {
    let pairs = node.map(Node::map).unwrap_or_default();
    pairs.into_iter().map(|pair| (pair.name.into(), matcher(&alternatives(pair.value), dialect))).collect()
}

/// The `path` of a rule.
pub(super) fn path(text: &str, node: Node<'_>, dialect: Dialect) -> Glob {
    if let Some(flaw) = never_matches(text) {
        node.warn((format!("this path never matches a request: {flaw}"), "rules see the path without its query"));
    }
    glob(text, node, dialect)
}

fn never_matches(text: &str) -> Option<&'static str> {
    let is_misspelt = |rest: &str| match rest.get(..2).map(|digits| (digits, u8::from_str_radix(digits, 16))) {
        Some((digits, Ok(_))) => digits.contains(char::is_lowercase),
        _ => !rest.chars().take(2).any(|c| SPECIAL.contains(&c)),
    };
    if !text.starts_with(['/', '*', '{', '[', '?']) {
        Some("it does not start with `/`")
    } else if text.split_once('?').is_some_and(|(_, rest)| rest.contains('=')) {
        Some("`?` stands for one character, and parameters belong under `query`")
    } else if text.bytes().any(|byte| !byte.is_ascii_graphic() || b"#\"<>|`".contains(&byte)) {
        Some("it holds a character that rules see percent-encoded")
    } else if text.split('/').any(|segment| matches!(segment, "." | "..")) {
        Some("it holds a `.` or `..` segment")
    } else if text.split('%').skip(1).any(is_misspelt) {
        Some("escapes have two hex digits, in upper case")
    } else {
        None
    }
}

/// The `path` of an endpoint. `None` covers everything.
pub(super) fn scope((text, node): (&str, Node<'_>)) -> Option<Box<PathScope>> {
    if matches!(text, "**" | "/**") {
        return None;
    }
    if !text.starts_with('/') {
        node.error("an endpoint's `path` must be `**` or start with `/`");
    }
    let root = text.strip_suffix("/**");
    if text.contains(['{', '}']) || root.is_some_and(|root| root.contains(SPECIAL)) {
        let cause =
            "this path never selects its endpoint: braces, and wildcards before a final `/**`, are plain text here";
        node.warn((cause, "leave `path` off the endpoint, and put the pattern in its rules"));
    }
    Some(Box::new(PathScope {
        text: text.into(),
        selector: root.map_or_else(|| glob(text, node, Dialect::Selector), Glob::subtree),
        narrow: path(text, node, Dialect::Narrow(b'/')),
        wide: Glob::new(text, Dialect::Wide(b'/')).unwrap_or_else(|_| Glob::constant(true)),
    }))
}

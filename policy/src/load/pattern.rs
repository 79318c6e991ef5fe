//! This module compiles the glob patterns in a policy, and warns about those that can never match.

use crate::matcher::endpoint::PathScope;
use crate::matcher::glob::{Dialect, Glob, GlobError, METACHARACTERS};
use crate::matcher::rule::{Matcher, NamedMatcher};
use crate::syntax::fields::Pair;
use crate::syntax::keys;
use crate::syntax::message::quote;
use crate::syntax::node::{Node, TextNode};
use crate::syntax::yaml::NodeKind;

/// Compiles one pattern. A malformed one fails closed: it matches nothing in an allow rule, and
/// everything in a deny rule.
pub(super) fn compile_glob(pattern: TextNode<'_>, dialect: Dialect) -> Glob {
    let error = match Glob::new(pattern.text, dialect) {
        Ok(glob) => return glob,
        Err(error) => error,
    };
    let is_deny_rule = matches!(dialect, Dialect::Wide(_));
    if error == GlobError::TooLong {
        pattern.node.error(error.to_string());
    } else {
        let effect = if is_deny_rule {
            "denies everything"
        } else {
            "matches nothing"
        };
        pattern.node.warn_with_help(
            format!("this pattern is malformed, so it {effect}: {error}"),
            "put a `\\` before a bracket or a brace that stands for itself",
        );
    }
    if is_deny_rule {
        Glob::anything()
    } else {
        Glob::never()
    }
}

/// Compiles a list of patterns of which any may match.
pub(super) fn compile_matcher(patterns: &[TextNode<'_>], dialect: Dialect) -> Matcher {
    Matcher(
        patterns
            .iter()
            .map(|&pattern| compile_glob(pattern, dialect))
            .collect(),
    )
}

/// Reads the patterns of a matcher, which is one pattern or `{ any: [...] }`. The profile of a
/// credential provider may also write `{ glob: ... }`.
pub(super) fn read_matcher(node: Node<'_>) -> Vec<TextNode<'_>> {
    match node.kind() {
        NodeKind::Map if node.report().is_profile => {
            let fields = node.fields("a matcher", &["any", "glob"]);
            if fields.non_empty("any").is_none() && fields.non_empty("glob").is_none() {
                node.error("a matcher needs `glob` or `any`");
            }
            fields
                .list("any")
                .chain(fields.non_empty("glob"))
                .filter_map(read_pattern)
                .collect()
        }
        NodeKind::Map => {
            let Some(any) = node.fields("a matcher", keys::ANY).require("any") else {
                return Vec::new();
            };
            if any.is_empty() {
                any.error("`any` needs at least one pattern");
            }
            any.list().filter_map(read_pattern).collect()
        }
        NodeKind::List => {
            node.error_with_help(
                "a matcher is one pattern, not a list",
                "for several, write `{ any: [a, b] }`",
            );
            Vec::new()
        }
        NodeKind::Plain | NodeKind::Quoted => read_pattern(node).into_iter().collect(),
    }
}

fn read_pattern(node: Node<'_>) -> Option<TextNode<'_>> {
    let text = node.text()?;
    // The check on the last character keeps words such as `inf` from counting as numbers.
    let is_number = text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    if text.is_empty() {
        node.error("a pattern may not be empty");
    } else if node.kind() == NodeKind::Plain && is_number {
        node.error_with_help(
            "a pattern is text, not a number",
            format!("write {}", quote(&format!("\"{text}\""))),
        );
    }
    Some(TextNode { text, node })
}

/// Reads a map from names to matchers, such as a rule's `query` or `arguments`.
pub(super) fn read_named_matchers(pairs: Vec<Pair<'_>>, dialect: Dialect) -> Box<[NamedMatcher]> {
    let read_pair = |pair: Pair<'_>| NamedMatcher {
        name: pair.name.into(),
        matcher: compile_matcher(&read_matcher(pair.value), dialect),
    };
    pairs.into_iter().map(read_pair).collect()
}

/// Compiles the `path` of a rule.
pub(super) fn compile_path(path: TextNode<'_>, dialect: Dialect) -> Glob {
    if let Some(reason) = why_path_never_matches(path.text) {
        path.node.warn_with_help(
            format!("this path never matches a request: {reason}"),
            "rules see the path without its query",
        );
    }
    compile_glob(path, dialect)
}

fn why_path_never_matches(text: &str) -> Option<&'static str> {
    if !text.starts_with(['/', '*', '{', '[', '?']) {
        Some("it does not start with `/`")
    } else if text
        .split_once('?')
        .is_some_and(|(_, rest)| rest.contains('='))
    {
        Some("`?` stands for one character, and parameters belong under `query`")
    } else if text
        .bytes()
        .any(|byte| !byte.is_ascii_graphic() || b"#\"<>|`".contains(&byte))
    {
        Some("it holds a character that rules see percent-encoded")
    } else if text.split('/').any(|segment| matches!(segment, "." | "..")) {
        Some("it holds a `.` or `..` segment")
    } else if text.split('%').skip(1).any(is_malformed_escape) {
        Some("escapes have two hex digits, in upper case")
    } else {
        None
    }
}

/// Returns whether the text after a `%` starts with neither two upper-case hex digits nor a
/// wildcard that could match them.
fn is_malformed_escape(after_percent: &str) -> bool {
    match after_percent.get(..2) {
        Some(digits) if u8::from_str_radix(digits, 16).is_ok() => {
            digits.contains(char::is_lowercase)
        }
        _ => !after_percent
            .chars()
            .take(2)
            .any(|c| METACHARACTERS.contains(&c)),
    }
}

/// Compiles the `path` of an endpoint. It returns `None` if that covers every path.
pub(super) fn compile_scope(path: TextNode<'_>) -> Option<Box<PathScope>> {
    let TextNode { text, node } = path;
    if matches!(text, "**" | "/**") {
        return None;
    }
    if !text.starts_with('/') {
        node.error("an endpoint's `path` must be `**` or start with `/`");
    }
    let subtree_root = text.strip_suffix("/**");
    if text.contains(['{', '}']) || subtree_root.is_some_and(|root| root.contains(METACHARACTERS)) {
        node.warn_with_help(
            "this path never selects its endpoint: \
             braces, and wildcards before a final `/**`, are plain text here",
            "leave `path` off the endpoint, and put the pattern in its rules",
        );
    }

    Some(Box::new(PathScope {
        text: text.into(),
        selector: subtree_root.map_or_else(|| compile_glob(path, Dialect::Selector), Glob::subtree),
        narrow: compile_path(path, Dialect::Narrow(b'/')),
        // Compiling `narrow` has already reported a malformed pattern.
        wide: Glob::new(text, Dialect::Wide(b'/')).unwrap_or_else(|_| Glob::anything()),
    }))
}

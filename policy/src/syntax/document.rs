//! This module parses a policy or a profile as YAML within the `policy.*` limits, and explains YAML
//! errors to its author.

use weir_limits::{Settings, policy};

use super::message::{Message, limit_message};
use super::node::Node;
use super::report::Report;
use super::yaml::{YamlDocument, YamlError, YamlErrorKind, YamlOptions};

/// The YAML tree of a policy or a profile, together with the report that collects its errors.
pub(crate) struct Document<'a> {
    yaml: YamlDocument<'a>,
    report: &'a Report<'a>,
}

impl<'a> Document<'a> {
    /// Parses the report's text within the `policy.*` limits. It returns `None` after reporting an
    /// error.
    pub(crate) fn parse(report: &'a Report<'a>, settings: &Settings) -> Option<Self> {
        let options = YamlOptions {
            max_depth: settings.get(policy::DEPTH),
            max_aliases: settings.get(policy::ALIASES),
            max_nodes: settings.get(policy::NODES),
            max_bytes: settings.get(policy::FILE_BYTES),
            allow_custom_tags: false,
            allow_multiple_documents: false,
        };
        match YamlDocument::parse(report.text, &options) {
            Ok(yaml) => Some(Self { yaml, report }),
            Err(error) => {
                report.error(
                    error.offset..error.offset,
                    describe_error(&error, report.text, settings),
                );
                None
            }
        }
    }

    /// Returns the top node, or `None` if the file is empty or has only comments.
    pub(crate) fn root(&self) -> Option<Node<'_>> {
        let root = self.yaml.root().filter(|root| !root.is_null())?;
        Some(Node::new(root, self.report))
    }
}

/// Explains a YAML error to the author of a policy, with a hint where there is a likely cause.
fn describe_error(error: &YamlError, text: &str, settings: &Settings) -> Message {
    let over_limit = |kind: &YamlErrorKind, limit| {
        Message::new(limit_message(&kind.to_string(), limit, settings.get(limit)))
    };
    match &error.kind {
        // The scanner reads ahead of the parser, so it can reach its own, higher, limit on nesting
        // first.
        YamlErrorKind::Syntax(cause) if cause.info().contains("recursion limit") => {
            over_limit(&YamlErrorKind::TooDeep, policy::DEPTH)
        }
        YamlErrorKind::Syntax(_) => describe_syntax_error(error, text),
        // The usual cause is UTF-16 without a byte-order mark.
        YamlErrorKind::Nul => Message::with_help(error.to_string(), "save the file as UTF-8"),
        YamlErrorKind::CustomTag => Message::with_help(
            "YAML tags mean nothing in a policy",
            "a value that starts with `!` needs quotes",
        ),
        YamlErrorKind::SecondDocument => Message::with_help(
            error.to_string(),
            "a policy is one document; remove the `---`",
        ),
        YamlErrorKind::RecursiveAlias => Message::new(error.to_string()),
        YamlErrorKind::TooDeep => over_limit(&error.kind, policy::DEPTH),
        YamlErrorKind::TooManyAliases => over_limit(&error.kind, policy::ALIASES),
        YamlErrorKind::TooManyNodes => over_limit(&error.kind, policy::NODES),
        YamlErrorKind::TooLarge => over_limit(&error.kind, policy::FILE_BYTES),
    }
}

fn describe_syntax_error(error: &YamlError, text: &str) -> Message {
    let cause = error.to_string();
    let message = format!("this is not valid YAML: {cause}");

    // A no-break space joins its line to the next, so the parser fails on a later line than the one
    // at fault.
    let has_no_break_space = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|code| code.contains('\u{a0}'))
    };
    if let Some(index) = text.lines().take(error.line).position(has_no_break_space) {
        let help = format!(
            "line {} holds a no-break space; replace it with an ordinary space",
            index + 1
        );
        Message::with_help(message, help)
    } else if cause.contains("anchor") || cause.contains("alias") {
        Message::with_help(
            message,
            "a value that starts with `*` needs quotes, as in \"*.example.com\"",
        )
    } else {
        Message::new(message)
    }
}

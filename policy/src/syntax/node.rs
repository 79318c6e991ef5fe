//! This module pairs the YAML tree of a file with the report that collects the file's errors.

use std::ops::Range;

use weir_limits::{Settings, policy};

use super::diagnostic::{Message, Report, limit_message};
use super::yaml::{NodeKind, YamlDocument, YamlError, YamlErrorKind, YamlNode, YamlOptions};

/// The YAML tree of a policy or a profile.
pub(crate) struct Document<'a> {
    yaml: YamlDocument<'a>,
    report: &'a Report<'a>,
}

impl<'a> Document<'a> {
    /// Parses the report's text within the `policy.*` limits. It returns `None` after reporting an error.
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
                report.error(error.offset..error.offset, describe_error(&error, report.text, settings));
                None
            }
        }
    }

    /// Returns the top node, or `None` if the file has only comments.
    pub(crate) fn root(&self) -> Option<Node<'_>> {
        Some(Node { yaml: self.yaml.root()?, report: self.report })
    }
}

/// Explains a YAML error to the author of a policy, with a hint where there is a likely cause.
fn describe_error(error: &YamlError, text: &str, settings: &Settings) -> Message {
    let over_limit = |kind: &YamlErrorKind, limit| limit_message(&kind.to_string(), limit, settings.get(limit)).into();
    match &error.kind {
        // The scanner reads ahead of the parser, so it can reach its own, higher, limit on nesting first.
        YamlErrorKind::Syntax(cause) if cause.info().contains("recursion limit") => {
            over_limit(&YamlErrorKind::TooDeep, policy::DEPTH)
        }
        YamlErrorKind::Syntax(_) => describe_syntax_error(error, text),
        YamlErrorKind::Nul => (error.to_string(), "save the file as UTF-8").into(),
        YamlErrorKind::CustomTag => {
            ("YAML tags mean nothing in a policy", "a value that starts with `!` needs quotes").into()
        }
        YamlErrorKind::SecondDocument => (error.to_string(), "a policy is one document; remove the `---`").into(),
        YamlErrorKind::RecursiveAlias => error.to_string().into(),
        YamlErrorKind::TooDeep => over_limit(&error.kind, policy::DEPTH),
        YamlErrorKind::TooManyAliases => over_limit(&error.kind, policy::ALIASES),
        YamlErrorKind::TooManyNodes => over_limit(&error.kind, policy::NODES),
        YamlErrorKind::TooLarge => over_limit(&error.kind, policy::FILE_BYTES),
    }
}

fn describe_syntax_error(error: &YamlError, text: &str) -> Message {
    let cause = error.to_string();
    let message = format!("this is not valid YAML: {cause}");

    // A no-break space joins its line to the next, so the parser fails on a later line than the one at fault.
    let has_no_break_space = |line: &str| line.split('#').next().is_some_and(|code| code.contains('\u{a0}'));
    if let Some(index) = text.lines().take(error.line).position(has_no_break_space) {
        let help = format!("line {} holds a no-break space; replace it with an ordinary space", index + 1);
        (message, help).into()
    } else if cause.contains("anchor") || cause.contains("alias") {
        (message, "a value that starts with `*` needs quotes, as in \"*.example.com\"").into()
    } else {
        message.into()
    }
}

/// A YAML node that can report errors at its own position.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    yaml: YamlNode<'a>,
    report: &'a Report<'a>,
}

impl<'a> Node<'a> {
    pub(crate) fn shape(self) -> NodeKind {
        self.yaml.kind()
    }

    pub(crate) fn line(self) -> u32 {
        self.yaml.line()
    }

    pub(crate) fn span(self) -> Range<usize> {
        self.yaml.span()
    }

    pub(crate) fn report(self) -> &'a Report<'a> {
        self.report
    }

    pub(crate) fn scalar(self) -> Option<&'a str> {
        self.yaml.scalar()
    }

    pub(crate) fn children(self) -> impl Iterator<Item = Self> {
        self.yaml.children().map(move |yaml| Self { yaml, ..self })
    }
}

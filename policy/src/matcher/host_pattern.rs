//! This module parses and matches host patterns such as `*.example.com`, one DNS label at a time.

use std::fmt;

use weir_l7::{Host, HostError};

use super::glob::{Dialect, Glob, METACHARACTERS};

/// An endpoint's pattern needs this many labels, so that it cannot cover a whole top-level domain.
const MIN_WILDCARD_LABELS: usize = 3;

/// An exact host, or a pattern of hosts.
#[derive(Clone, Debug)]
pub(crate) struct HostPattern {
    text: Box<str>,
    /// Holds the labels from right to left.
    labels: Box<[Label]>,
    /// Holds the host if the pattern has no wildcard.
    exact: Option<Host>,
}

/// One label of a [`HostPattern`].
#[derive(Clone, Debug)]
pub(super) enum Label {
    /// Matches exactly one label.
    One(Glob),
    /// Stands for `**`, which matches one or more labels.
    Many,
}

/// Explains why a text is neither a host nor a pattern of hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostPatternError {
    /// The text would not be a valid host even without its wildcards.
    #[error(transparent)]
    Host(#[from] HostError),
    /// The pattern has too few labels, like `*.com` or `*`.
    #[error("a host with `*` needs three labels or more, as in `*.example.com`")]
    TooWide,
    /// The pattern has `**` in the wrong position, like `a.**.com` or `a**.example.com`.
    #[error("`**` must be the whole first label, as in `**.example.com`")]
    MisplacedDoubleStar,
    /// A label after the first mixes `*` with other text, like `a.b*.com`.
    #[error("after the first label, `*` must be a whole label")]
    PartialLabel,
    /// The pattern has an unbalanced bracket or brace, or is a middleware selector with braces.
    #[error("a label has an unbalanced `[`, or braces that cannot be used here")]
    Brackets,
}

impl HostPattern {
    /// Parses the `host` of an endpoint.
    pub(crate) fn parse_endpoint(text: &str) -> Result<Self, HostPatternError> {
        if !text.contains('*') {
            return Ok(Host::parse(text)?.into());
        }

        let pattern = Self::parse_wildcard(text)?;
        if pattern.labels.len() < MIN_WILDCARD_LABELS {
            return Err(HostPatternError::TooWide);
        }
        for (position, label) in pattern.text.split('.').enumerate() {
            if label.contains("**") && (position > 0 || label != "**") {
                return Err(HostPatternError::MisplacedDoubleStar);
            }
            if position > 0 && label.contains('*') && label != "*" {
                return Err(HostPatternError::PartialLabel);
            }
        }
        Ok(pattern)
    }

    /// Parses an item of a middleware's `include` or `exclude`. There `**` may appear at any
    /// position, and no pattern is too wide.
    pub(crate) fn parse_selector(text: &str) -> Result<Self, HostPatternError> {
        match Host::parse(text) {
            Ok(host) => Ok(host.into()),
            Err(_) if text.contains(['{', '}']) => Err(HostPatternError::Brackets),
            Err(_) if text.contains(METACHARACTERS) => Self::parse_wildcard(text),
            Err(error) => Err(error.into()),
        }
    }

    fn parse_wildcard(text: &str) -> Result<Self, HostPatternError> {
        // With a letter for each piece of glob syntax, the text must be a valid name. That also
        // bounds the number of labels.
        let is_syntax = |c| METACHARACTERS.contains(&c) || matches!(c, '!' | '^' | ',');
        match Host::parse(&text.replace(is_syntax, "z")) {
            Ok(_) | Err(HostError::Numeric) => {}
            Err(error) => return Err(error.into()),
        }

        let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let parse_label = |label| match label {
            "**" => Ok(Label::Many),
            _ => Glob::new(label, Dialect::Narrow(b'.'))
                .map(Label::One)
                .map_err(|_| HostPatternError::Brackets),
        };
        let labels = text
            .rsplit('.')
            .map(parse_label)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            text: text.into(),
            labels,
            exact: None,
        })
    }

    /// Creates the pattern `**`, which an endpoint without a `host` has.
    pub(crate) fn any() -> Self {
        Self {
            text: "**".into(),
            labels: [Label::Many].into(),
            exact: None,
        }
    }

    /// Returns whether this is the pattern `**`, which matches every host.
    pub(crate) fn is_any(&self) -> bool {
        &*self.text == "**"
    }

    /// Returns the host if the pattern has no wildcard.
    pub(crate) fn exact(&self) -> Option<&Host> {
        self.exact.as_ref()
    }

    /// Returns the pattern in lower case, without a final dot.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// Counts the labels, which is a measure of the work to match or index the pattern.
    pub(crate) fn label_count(&self) -> usize {
        self.labels.len()
    }

    /// Returns the text and the compiled form of each label, from right to left.
    pub(super) fn labels(&self) -> impl Iterator<Item = (&str, &Label)> {
        self.text.rsplit('.').zip(&self.labels)
    }

    /// Returns whether `host` matches.
    pub(crate) fn matches(&self, host: &Host) -> bool {
        if let Some(exact) = &self.exact {
            return exact == host;
        }

        // Bit n is set if the pattern's first n labels match the host's labels so far. A name has
        // at most 127 labels.
        let mut matched = 1u128;
        let has_bit = |bits: u128, index: usize| (bits >> index) & 1 == 1;
        for host_label in host.as_str().rsplit('.') {
            let mut next = 0;
            for (index, label) in self.labels.iter().enumerate() {
                let consumes_label = match label {
                    Label::One(glob) => has_bit(matched, index) && glob.matches(host_label),
                    // `**` either starts at this label, or continues from the previous one.
                    Label::Many => has_bit(matched, index) || has_bit(matched, index + 1),
                };
                next |= u128::from(consumes_label) << (index + 1);
            }
            matched = next;
        }
        has_bit(matched, self.labels.len())
    }

    /// Returns false only if no host can match both patterns.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        // This is dynamic programming. `row[j]` says whether the labels of `self` so far and the
        // first j labels of `other` can match the same name.
        let mut row = vec![false; other.labels.len() + 1];
        row[0] = true;
        for label in &self.labels {
            let mut next = vec![false; row.len()];
            for (j, other_label) in other.labels.iter().enumerate() {
                next[j + 1] = match (label, other_label) {
                    (Label::One(a), Label::One(b)) => row[j] && a.may_overlap(b),
                    (Label::Many, Label::One(_)) => row[j] || next[j],
                    (Label::One(_), Label::Many) => row[j] || row[j + 1],
                    (Label::Many, Label::Many) => row[j] || row[j + 1] || next[j],
                };
            }
            row = next;
        }
        row[other.labels.len()]
    }
}

impl From<Host> for HostPattern {
    fn from(host: Host) -> Self {
        let labels = host
            .as_str()
            .rsplit('.')
            .map(|label| Label::One(Glob::literal(label)))
            .collect();
        Self {
            text: host.as_str().into(),
            labels,
            exact: Some(host),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.exact {
            Some(host) => host.fmt(f),
            None => f.write_str(&self.text),
        }
    }
}

/// Returns whether some host could match both `a` and `b`. Each is a host or an endpoint's pattern,
/// and `a` may also be a middleware selector.
///
/// For two patterns there can be false positives. Text that does not parse overlaps nothing.
pub fn hosts_overlap(a: &str, b: &str) -> bool {
    let Ok(a) = HostPattern::parse_selector(a).or_else(|_| HostPattern::parse_endpoint(a)) else {
        return false;
    };
    let Ok(b) = HostPattern::parse_endpoint(b) else {
        return false;
    };
    if let Some(host) = a.exact() {
        return b.matches(host);
    }
    if let Some(host) = b.exact() {
        return a.matches(host);
    }

    for (label_a, label_b) in a.as_str().rsplit('.').zip(b.as_str().rsplit('.')) {
        if label_a == "**" || label_b == "**" {
            return true;
        }
        if label_a != label_b
            && !label_a.contains(METACHARACTERS)
            && !label_b.contains(METACHARACTERS)
        {
            return false;
        }
    }
    a.label_count() == b.label_count()
}

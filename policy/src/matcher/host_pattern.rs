//! Host patterns, and an index that finds the ones that match a name in a step for each label.

use std::collections::HashMap;
use std::fmt;

use weir_l7::{Host, HostError};

use crate::matcher::glob::{Dialect, Glob, SPECIAL};

/// A host, or a pattern of hosts.
#[derive(Clone, Debug)]
pub(crate) struct HostPattern {
    text: Box<str>,
    /// From right to left.
    labels: Box<[Label]>,
    exact: Option<Host>,
}

#[derive(Clone, Debug)]
enum Label {
    One(Glob),
    /// `**`: one label or more.
    Many,
}

/// Why some text is neither a host nor a pattern of hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostPatternError {
    /// It would be no host even without its wildcards.
    #[error(transparent)]
    Host(#[from] HostError),
    /// `*.com`, or `*`.
    #[error("a host with `*` needs three labels or more, as in `*.example.com`")]
    TooWide,
    /// `a.**.com`, or `a**.example.com`.
    #[error("`**` must be the whole first label, as in `**.example.com`")]
    MisplacedDoubleStar,
    /// `a.b*.com`.
    #[error("after the first label, `*` must be a whole label")]
    PartialLabel,
    /// An unbalanced bracket or brace, or a brace in a middleware selector.
    #[error("a label has an unbalanced `[`, or braces that cannot be used here")]
    Brackets,
}

impl HostPattern {
    /// The `host` of an endpoint.
    pub(crate) fn endpoint(text: &str) -> Result<Self, HostPatternError> {
        if !text.contains('*') {
            return Ok(Host::parse(text)?.into());
        }
        let pattern = Self::glob(text)?;
        if pattern.labels.len() < 3 {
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

    /// A middleware's `include` or `exclude`, where `**` may be any label and nothing is too wide.
    pub(crate) fn selector(text: &str) -> Result<Self, HostPatternError> {
        match Host::parse(text) {
            Ok(host) => Ok(host.into()),
            Err(_) if text.contains(['{', '}']) => Err(HostPatternError::Brackets),
            Err(_) if text.contains(SPECIAL) => Self::glob(text),
            Err(error) => Err(error.into()),
        }
    }

    /// Every host.
    pub(crate) fn any() -> Self {
        Self { text: "**".into(), labels: [Label::Many].into(), exact: None }
    }

    fn glob(text: &str) -> Result<Self, HostPatternError> {
        // With a letter for each piece of syntax, what is left must be a name. That also bounds the labels.
        let syntax = |c| SPECIAL.contains(&c) || matches!(c, '!' | '^' | ',');
        match Host::parse(&text.replace(syntax, "z")) {
            Ok(_) | Err(HostError::Numeric) => {}
            Err(error) => return Err(error.into()),
        }
        let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let label = |label| match label {
            "**" => Ok(Label::Many),
            label => Glob::new(label, Dialect::Narrow(b'.')).map(Label::One).map_err(|_| HostPatternError::Brackets),
        };
        Ok(Self { labels: text.rsplit('.').map(label).collect::<Result<_, _>>()?, text: text.into(), exact: None })
    }

    pub(crate) fn exact(&self) -> Option<&Host> {
        self.exact.as_ref()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn label_count(&self) -> usize {
        self.labels.len()
    }

    pub(crate) fn matches(&self, host: &Host) -> bool {
        if let Some(exact) = &self.exact {
            return exact == host;
        }
        // Bit n: the first n labels of the pattern match what has been read. A name has 127 labels at most.
        let mut states = 1u128;
        for text in host.as_str().rsplit('.') {
            let step = |(n, label): (usize, &Label)| match label {
                Label::One(glob) if states >> n & 1 == 1 && glob.matches(text) => 2 << n,
                Label::Many if states >> n & 3 != 0 => 2 << n,
                _ => 0,
            };
            states = self.labels.iter().enumerate().map(step).fold(0, |all, one| all | one);
        }
        states >> self.labels.len() & 1 == 1
    }

    /// False only if no host matches both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        // `row[j]`: the labels of `self` so far and the first j of `other` can match the same labels.
        let mut row = vec![false; other.labels.len() + 1];
        row[0] = true;
        for ours in &self.labels {
            let mut next = vec![false; row.len()];
            for (j, theirs) in other.labels.iter().enumerate() {
                next[j + 1] = match (ours, theirs) {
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
        let labels = host.as_str().rsplit('.').map(|label| Label::One(Glob::literal(label))).collect();
        Self { text: host.as_str().into(), labels, exact: Some(host) }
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

/// Endpoint patterns as a tree of labels, from the right. Each distinct pattern has a number, counted from zero.
#[derive(Debug)]
pub(crate) struct HostIndex {
    nodes: Vec<Node>,
    patterns: usize,
}

#[derive(Debug)]
struct Node {
    label: Label,
    /// By the label as written. A real label holds no wildcard, so it can only find a literal child.
    children: HashMap<Box<str>, usize>,
    /// The lengths of `a` and `b` among the children `a*b`: a label is masked to each of these, and looked up.
    affixes: Vec<(usize, usize)>,
    /// Children with any other syntax, which are tried one by one.
    irregular: Vec<usize>,
    pattern: Option<usize>,
}

impl Node {
    fn new(label: Label) -> Self {
        Self { label, children: HashMap::new(), affixes: Vec::new(), irregular: Vec::new(), pattern: None }
    }
}

impl Default for HostIndex {
    fn default() -> Self {
        Self { nodes: vec![Node::new(Label::Many)], patterns: 0 }
    }
}

impl HostIndex {
    /// Adds a pattern whose `**`, if it has one, is its first label, and gives its number.
    pub(crate) fn insert(&mut self, pattern: &HostPattern) -> usize {
        let mut at = 0;
        for (text, label) in pattern.text.rsplit('.').zip(&pattern.labels) {
            if let Some(&child) = self.nodes[at].children.get(text) {
                at = child;
                continue;
            }
            let child = self.nodes.len();
            let parent = &mut self.nodes[at];
            parent.children.insert(text.into(), child);
            match text.split_once('*') {
                Some((a, b)) if !a.contains(SPECIAL) && !b.contains(SPECIAL) => {
                    if let Err(place) = parent.affixes.binary_search(&(a.len(), b.len())) {
                        parent.affixes.insert(place, (a.len(), b.len()));
                    }
                }
                _ if text != "**" && text.contains(SPECIAL) => parent.irregular.push(child),
                _ => {}
            }
            self.nodes.push(Node::new(label.clone()));
            at = child;
        }
        *self.nodes[at].pattern.get_or_insert_with(|| {
            self.patterns += 1;
            self.patterns - 1
        })
    }

    /// The patterns that match `host`.
    pub(crate) fn find(&self, host: &Host) -> Vec<usize> {
        let (mut found, mut level, mut next) = (Vec::new(), vec![0], Vec::new());
        for label in host.as_str().rsplit('.') {
            for at in level.drain(..) {
                found.extend(self.below_many(at));
                self.step(at, label, &mut next);
            }
            std::mem::swap(&mut level, &mut next);
        }
        found.extend(level.into_iter().filter_map(|at| self.nodes[at].pattern));
        found
    }

    /// The patterns that may share a host with `pattern`, itself included, and the steps that it took to find them.
    pub(crate) fn overlapping(&self, pattern: &HostPattern) -> (Vec<usize>, usize) {
        let (mut found, mut level, mut next, mut steps) = (Vec::new(), vec![0], Vec::new(), 0);
        for (text, label) in pattern.text.rsplit('.').zip(&pattern.labels) {
            while let Some(at) = level.pop() {
                let node = &self.nodes[at];
                let children = node.children.values().copied();
                match label {
                    Label::Many => {
                        steps += children.len();
                        found.extend(children.clone().filter_map(|child| self.nodes[child].pattern));
                        level.extend(children);
                        continue;
                    }
                    Label::One(_) if !text.contains(SPECIAL) => {
                        steps += 1 + node.affixes.len() + node.irregular.len();
                        self.step(at, text, &mut next);
                    }
                    Label::One(ours) => {
                        steps += 1 + children.len();
                        let meets = |label: &Label| matches!(label, Label::One(theirs) if ours.may_overlap(theirs));
                        next.extend(children.filter(|&child| meets(&self.nodes[child].label)));
                    }
                }
                found.extend(self.below_many(at));
            }
            std::mem::swap(&mut level, &mut next);
        }
        found.extend(level.into_iter().filter_map(|at| self.nodes[at].pattern));
        (found, steps)
    }

    fn below_many(&self, at: usize) -> Option<usize> {
        self.nodes[*self.nodes[at].children.get("**")?].pattern
    }

    /// Adds the children of `at` that match one real label.
    fn step(&self, at: usize, label: &str, out: &mut Vec<usize>) {
        let node = &self.nodes[at];
        out.extend(node.children.get(label));
        for &(a, b) in node.affixes.iter().filter(|(a, b)| a + b <= label.len()) {
            out.extend(node.children.get([&label[..a], "*", &label[label.len() - b..]].concat().as_str()));
        }
        let matches = |child: &&usize| matches!(&self.nodes[**child].label, Label::One(glob) if glob.matches(label));
        out.extend(node.irregular.iter().filter(matches));
    }
}

//! This module finds the host patterns that match a name, in about one hash lookup for each label
//! of the name.

use std::collections::HashMap;

use weir_l7::Host;

use super::glob::METACHARACTERS;
use super::host_pattern::{HostPattern, Label};

/// This is the index of the trie's root in [`HostIndex::nodes`].
const ROOT: usize = 0;

/// A trie of endpoint host patterns, keyed by label from right to left. Each distinct pattern gets
/// an id, counted from zero.
#[derive(Debug)]
pub(crate) struct HostIndex {
    nodes: Vec<TrieNode>,
    pattern_count: usize,
}

#[derive(Debug)]
struct TrieNode {
    label: Label,
    /// Maps each child's label, as written, to its index. A real host has no wildcard, so a direct
    /// lookup can find only a literal child.
    children: HashMap<Box<str>, usize>,
    /// Lists the distinct shapes of the children of the form `prefix*suffix`, in sorted order.
    wildcard_shapes: Vec<WildcardShape>,
    /// Lists the children that use any other glob syntax, which are tried one by one.
    complex_children: Vec<usize>,
    /// Gives the id of the pattern that ends at this node.
    pattern_id: Option<usize>,
}

/// The lengths of the two literal parts of a label `prefix*suffix`.
///
/// A real label is looked up by replacing its middle with `*` for each shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct WildcardShape {
    prefix_len: usize,
    suffix_len: usize,
}

/// The result of [`HostIndex::overlapping`].
pub(crate) struct Overlaps {
    pub(crate) pattern_ids: Vec<usize>,
    /// Counts the comparisons that the search made, which are charged to `policy.compile_steps`.
    pub(crate) steps: usize,
}

impl TrieNode {
    fn new(label: Label) -> Self {
        Self {
            label,
            children: HashMap::new(),
            wildcard_shapes: Vec::new(),
            complex_children: Vec::new(),
            pattern_id: None,
        }
    }

    fn add_child(&mut self, text: &str, child: usize) {
        self.children.insert(text.into(), child);
        if let Some((prefix, suffix)) = text.split_once('*')
            && !prefix.contains(METACHARACTERS)
            && !suffix.contains(METACHARACTERS)
        {
            let shape = WildcardShape {
                prefix_len: prefix.len(),
                suffix_len: suffix.len(),
            };
            if let Err(position) = self.wildcard_shapes.binary_search(&shape) {
                self.wildcard_shapes.insert(position, shape);
            }
        } else if text != "**" && text.contains(METACHARACTERS) {
            self.complex_children.push(child);
        }
    }
}

impl Default for HostIndex {
    fn default() -> Self {
        Self {
            nodes: vec![TrieNode::new(Label::Many)],
            pattern_count: 0,
        }
    }
}

impl HostIndex {
    /// Adds a pattern, unless it is there already, and returns its id. Only its leftmost label may
    /// be `**`.
    pub(crate) fn insert(&mut self, pattern: &HostPattern) -> usize {
        let mut node = ROOT;
        for (text, label) in pattern.labels() {
            if let Some(&child) = self.nodes[node].children.get(text) {
                node = child;
                continue;
            }
            let child = self.nodes.len();
            self.nodes[node].add_child(text, child);
            self.nodes.push(TrieNode::new(label.clone()));
            node = child;
        }
        *self.nodes[node].pattern_id.get_or_insert_with(|| {
            self.pattern_count += 1;
            self.pattern_count - 1
        })
    }

    /// Returns the ids of the patterns that match `host`.
    pub(crate) fn find(&self, host: &Host) -> Vec<usize> {
        let mut pattern_ids = Vec::new();
        let mut level = vec![ROOT];
        let mut next_level = Vec::new();
        for label in host.as_str().rsplit('.') {
            for node in level.drain(..) {
                pattern_ids.extend(self.double_star_child(node));
                self.matching_children(node, label, &mut next_level);
            }
            std::mem::swap(&mut level, &mut next_level);
        }
        pattern_ids.extend(
            level
                .into_iter()
                .filter_map(|node| self.nodes[node].pattern_id),
        );
        pattern_ids
    }

    /// Finds the patterns that may match one of the same hosts as `pattern`, including `pattern`
    /// itself.
    pub(crate) fn overlapping(&self, pattern: &HostPattern) -> Overlaps {
        let mut pattern_ids = Vec::new();
        let mut steps = 0;
        let mut level = vec![ROOT];
        let mut next_level = Vec::new();
        for (text, label) in pattern.labels() {
            while let Some(index) = level.pop() {
                let node = &self.nodes[index];
                let children = node.children.values().copied();
                match label {
                    // `**` overlaps every descendant, so they are all visited at this level.
                    Label::Many => {
                        steps += children.len();
                        pattern_ids.extend(
                            children
                                .clone()
                                .filter_map(|child| self.nodes[child].pattern_id),
                        );
                        level.extend(children);
                        continue;
                    }
                    Label::One(_) if !text.contains(METACHARACTERS) => {
                        steps += 1 + node.wildcard_shapes.len() + node.complex_children.len();
                        self.matching_children(index, text, &mut next_level);
                    }
                    Label::One(glob) => {
                        steps += 1 + children.len();
                        let overlaps = |label: &Label| matches!(label, Label::One(other) if glob.may_overlap(other));
                        next_level
                            .extend(children.filter(|&child| overlaps(&self.nodes[child].label)));
                    }
                }
                pattern_ids.extend(self.double_star_child(index));
            }
            std::mem::swap(&mut level, &mut next_level);
        }
        pattern_ids.extend(
            level
                .into_iter()
                .filter_map(|node| self.nodes[node].pattern_id),
        );
        Overlaps { pattern_ids, steps }
    }

    /// Returns the id of the pattern that has `**` directly below `node`, and so matches any
    /// further labels.
    fn double_star_child(&self, node: usize) -> Option<usize> {
        self.nodes[*self.nodes[node].children.get("**")?].pattern_id
    }

    /// Appends to `matches` the children of `node` that match `label`, which has no wildcard.
    fn matching_children(&self, node: usize, label: &str, matches: &mut Vec<usize>) {
        let node = &self.nodes[node];
        matches.extend(node.children.get(label));
        for &WildcardShape {
            prefix_len,
            suffix_len,
        } in &node.wildcard_shapes
        {
            if prefix_len + suffix_len <= label.len() {
                let key = [
                    &label[..prefix_len],
                    "*",
                    &label[label.len() - suffix_len..],
                ]
                .concat();
                matches.extend(node.children.get(key.as_str()));
            }
        }
        for &child in &node.complex_children {
            if matches!(&self.nodes[child].label, Label::One(glob) if glob.matches(label)) {
                matches.push(child);
            }
        }
    }
}

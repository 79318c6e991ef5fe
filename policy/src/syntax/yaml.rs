//! YAML as a flat tree that remembers where each node was written.
//!
//! An alias is a reference, never a copy, but it counts towards the bounds as if it were one. So whatever walks a
//! [`Document`] does bounded work.

use std::collections::HashMap;
use std::ops::Range;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, Span};
use weir_limits::{Limit, Settings, policy};

use crate::syntax::diagnostic::{Message, Report, limit_message};

/// The nodes of a file, each followed by its descendants.
pub(crate) struct Document<'a> {
    report: &'a Report<'a>,
    slots: Vec<Slot>,
    scalars: String,
}

struct Slot {
    shape: Shape,
    span: Range<u32>,
    line: u32,
    /// For a scalar, its text in `scalars`; for a list or a map, its descendants in `slots`; for an alias, its target.
    content: Range<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// A scalar without quotes, which may be a number, a boolean or nothing.
    Plain,
    Quoted,
    List,
    Map,
    Alias,
}

/// What a node amounts to once its aliases are expanded.
#[derive(Clone, Copy, Default)]
struct Weight {
    nodes: u64,
    bytes: u64,
    depth: u64,
}

/// A list or a map whose end has not been read yet.
struct Open {
    slot: usize,
    anchor: usize,
    before: Weight,
    deepest_child: u64,
}

struct Builder<'a> {
    document: Document<'a>,
    open: Vec<Open>,
    anchors: HashMap<usize, (usize, Weight)>,
    total: Weight,
    aliases: u64,
}

impl<'a> Document<'a> {
    /// Reads the report's text. With a syntax error or a bound passed there is no tree, and the report says why.
    pub(crate) fn parse(report: &'a Report<'a>, settings: &Settings) -> Option<Self> {
        let document = Self { report, slots: Vec::new(), scalars: String::new() };
        let mut builder =
            Builder { document, open: Vec::new(), anchors: HashMap::new(), total: Weight::default(), aliases: 0 };
        for event in Parser::new_from_str(report.text) {
            let failure = match event {
                Ok((event, span)) => builder.push(event, &span, settings).err().map(|message| (span.start, message)),
                Err(error) => Some((*error.marker(), syntax_error(&error, report.text, settings))),
            };
            if let Some((marker, message)) = failure {
                let at = marker.byte_offset().unwrap_or(0);
                report.error(at..at, message);
                return None;
            }
        }
        Some(builder.document)
    }

    /// The top node, unless the file holds only comments.
    pub(crate) fn root(&self) -> Option<Node<'_>> {
        (!self.slots.is_empty()).then_some(Node { document: self, index: 0 })
    }
}

fn syntax_error(error: &ScanError, text: &str, settings: &Settings) -> Message {
    let cause = error.info();
    // The scanner reads ahead of the events, so it can meet its own, looser, bound on nesting first.
    if cause.contains("recursion limit") {
        return limit_message("lists and maps are nested too deeply", policy::DEPTH, settings.get(policy::DEPTH))
            .into();
    }
    let message = format!("this is not valid YAML: {cause}");
    // A no-break space joins its line to the next, so the parser stumbles further on.
    let mut read = text.lines().take(error.marker().line());
    if let Some(line) = read.position(|line| line.split('#').next().is_some_and(|code| code.contains('\u{a0}'))) {
        return (message, format!("line {} holds a no-break space; replace it with an ordinary space", line + 1))
            .into();
    }
    match cause.contains("anchor") || cause.contains("alias") {
        true => (message, "a value that starts with `*` needs quotes, as in \"*.example.com\"").into(),
        false => message.into(),
    }
}

/// Offsets fit, since `policy.file_bytes` is far below 4 GiB.
fn narrow(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}

impl Builder<'_> {
    fn push(&mut self, event: Event<'_>, span: &Span, settings: &Settings) -> Result<(), Message> {
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err(("YAML tags mean nothing in a policy", "a value that starts with `!` needs quotes").into());
        }
        let slot = self.document.slots.len();
        if slot > 0 && self.open.is_empty() && event.is_node() {
            return match event.scalar() {
                Some(("" | "~", ScalarStyle::Plain { .. })) => Ok(()),
                _ => Err(("a second YAML document starts here", "a policy is one document; remove the `---`").into()),
            };
        }
        let mut depth = 0;
        let (shape, content) = match &event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let start = self.document.scalars.len();
                self.document.scalars.push_str(value);
                let weight = Weight { nodes: 1, bytes: value.len() as u64, depth: 0 };
                self.add(weight);
                self.finish(slot, *anchor_id, weight);
                let plain =
                    matches!(style, ScalarStyle::Plain { .. }) && event.tag().is_none_or(|tag| tag.suffix() != "str");
                (if plain { Shape::Plain } else { Shape::Quoted }, start..self.document.scalars.len())
            }
            Event::Alias { anchor_id, .. } => {
                let &(target, weight) = self.anchors.get(anchor_id).ok_or("this alias is inside its own anchor")?;
                self.aliases += 1;
                self.add(weight);
                self.finish(slot, 0, weight);
                depth = weight.depth;
                (Shape::Alias, target..target)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                self.open.push(Open { slot, anchor: *anchor_id, before: self.total, deepest_child: 0 });
                self.total.nodes += 1;
                (if matches!(event, Event::MappingStart { .. }) { Shape::Map } else { Shape::List }, slot + 1..slot + 1)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                if let Some(Open { slot: start, anchor, before, deepest_child }) = self.open.pop() {
                    self.document.slots[start].content.end = narrow(slot);
                    let (nodes, bytes) = (self.total.nodes - before.nodes, self.total.bytes - before.bytes);
                    self.finish(start, anchor, Weight { nodes, bytes, depth: deepest_child + 1 });
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let [start, end] = [span.start, span.end].map(|marker| narrow(marker.byte_offset().unwrap_or(0)));
        let content = narrow(content.start)..narrow(content.end);
        self.document.slots.push(Slot { shape, span: start..end, line: narrow(span.start.line()), content });

        let check = |amount: u64, limit: Limit, what: &str| match amount > settings.get(limit) {
            true => Err(Message::from(limit_message(what, limit, settings.get(limit)))),
            false => Ok(()),
        };
        check(self.open.len() as u64 + depth, policy::DEPTH, "lists and maps are nested too deeply")?;
        check(self.aliases, policy::ALIASES, "the file has too many aliases")?;
        check(self.total.nodes, policy::NODES, "the file has too many keys and values, with its aliases expanded")?;
        check(self.total.bytes, policy::FILE_BYTES, "the file is too large, with its aliases expanded")
    }

    fn add(&mut self, weight: Weight) {
        self.total.nodes += weight.nodes;
        self.total.bytes += weight.bytes;
    }

    fn finish(&mut self, slot: usize, anchor: usize, weight: Weight) {
        if anchor != 0 {
            self.anchors.insert(anchor, (slot, weight));
        }
        if let Some(parent) = self.open.last_mut() {
            parent.deepest_child = parent.deepest_child.max(weight.depth);
        }
    }
}

/// A scalar, a list or a map; never an alias.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    document: &'a Document<'a>,
    index: usize,
}

impl<'a> Node<'a> {
    fn slot(self) -> &'a Slot {
        &self.document.slots[self.index]
    }

    pub(crate) fn shape(self) -> Shape {
        self.slot().shape
    }

    pub(crate) fn line(self) -> u32 {
        self.slot().line
    }

    pub(crate) fn span(self) -> Range<usize> {
        self.slot().span.start as usize..self.slot().span.end as usize
    }

    pub(crate) fn report(self) -> &'a Report<'a> {
        self.document.report
    }

    pub(crate) fn scalar(self) -> Option<&'a str> {
        let Slot { shape, content, .. } = self.slot();
        matches!(shape, Shape::Plain | Shape::Quoted)
            .then(|| &self.document.scalars[content.start as usize..content.end as usize])
    }

    /// The items of a list, or the keys and values of a map in turn.
    pub(crate) fn children(self) -> impl Iterator<Item = Node<'a>> {
        let Slot { shape, content, .. } = self.slot();
        let mut rest = if matches!(shape, Shape::List | Shape::Map) { content.clone() } else { 0..0 };
        std::iter::from_fn(move || {
            let mut index = rest.next()? as usize;
            let child = &self.document.slots[index];
            match child.shape {
                Shape::List | Shape::Map => rest.start = child.content.end,
                Shape::Alias => index = child.content.start as usize,
                Shape::Plain | Shape::Quoted => {}
            }
            Some(Node { document: self.document, index })
        })
    }
}

//! Glob patterns, in the dialects that a policy uses.
//!
//! A pattern is a literal prefix and, if it needs one, a small automaton that is run on all of its states at once.
//! So compiling costs about as much as copying the text, and matching never backtracks or allocates.

use weir_limits::policy::PATTERN_BYTES;

/// The bytes that have a meaning in a pattern.
pub(crate) const SPECIAL: [char; 7] = ['*', '?', '[', ']', '{', '}', '\\'];

/// The pattern that matches `text` and nothing else.
pub fn escape_glob(text: &str) -> String {
    text.chars().flat_map(|c| SPECIAL.contains(&c).then_some('\\').into_iter().chain([c])).collect()
}

/// No byte of a pattern compiles to more than two states.
#[expect(clippy::cast_possible_truncation, reason = "the row is fixed at 1 KiB")]
const MAX_WORDS: usize = (2 * PATTERN_BYTES.row().ceiling as usize + 8).div_ceil(64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// For allow rules: `*` and `?` stop at the separator, and `/a/**` does not match `/a`.
    Narrow(u8),
    /// For deny rules: `*` and `?` cross the separator, and `/a/**` matches `/a`.
    Wide(u8),
    /// For choosing among endpoints: `*` and `?` cross `/`, and braces are plain text.
    Selector,
}

#[derive(Clone, Debug)]
pub(crate) struct Glob {
    prefix: Box<[u8]>,
    tail: Tail,
}

#[derive(Clone, Debug)]
enum Tail {
    End,
    Anything,
    Nothing,
    Program(Box<Program>),
}

#[derive(Clone, Debug, Default)]
struct Program {
    ops: Vec<Op>,
    classes: Vec<[u64; 4]>,
    /// How many of the last states are bytes that every match ends with.
    suffix: usize,
}

/// One state. Every move that takes no byte goes forward, so one pass in order finds all that are reachable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Op {
    Byte(u8),
    Class(u16),
    /// Any one byte but this.
    One(Option<u8>),
    /// Any run of bytes without this one.
    Run(Option<u8>),
    /// Go on, and also skip so many states.
    Fork(u16),
    Jump(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum GlobError {
    #[error("the pattern is too long: the limit {} is {}", PATTERN_BYTES.id(), PATTERN_BYTES.quantity(PATTERN_BYTES.row().ceiling))]
    TooLong,
    #[error("its braces are unbalanced")]
    Braces,
    #[error("a `[` is not closed, or holds a backward range or a character outside ASCII")]
    Class,
    #[error("it ends in a `\\`")]
    Escape,
}

impl Glob {
    pub(crate) fn new(pattern: &str, dialect: Dialect) -> Result<Self, GlobError> {
        let Some(special) = pattern.find(SPECIAL) else { return Ok(Self::literal(pattern)) };
        if (pattern.len() - special) as u64 > PATTERN_BYTES.row().ceiling {
            return Err(GlobError::TooLong);
        }
        // The byte before the first wildcard may be the separator that gives `**` its meaning.
        let (prefix, rest) = pattern.as_bytes().split_at(special.saturating_sub(1));
        let mut program = Program::compile(rest, dialect)?;
        let mut prefix = prefix.to_vec();
        let before = prefix.len();
        prefix.extend(program.ops.iter().map_while(Op::byte));
        program.ops.drain(..prefix.len() - before);
        program.suffix = program.required().fold(0, |run, byte| if byte.is_some() { run + 1 } else { 0 });
        let tail = match program.ops[..] {
            [] => Tail::End,
            [Op::Run(None)] => Tail::Anything,
            _ => Tail::Program(Box::new(program)),
        };
        Ok(Self { prefix: prefix.into(), tail })
    }

    pub(crate) fn literal(text: &str) -> Self {
        Self { prefix: text.as_bytes().into(), tail: Tail::End }
    }

    /// Matches the path `root`, taken literally, and all below it.
    pub(crate) fn subtree(root: &str) -> Self {
        let program = Program { ops: vec![Op::Fork(3), Op::Byte(b'/'), Op::Run(None)], ..Program::default() };
        Self { prefix: root.as_bytes().into(), tail: Tail::Program(Box::new(program)) }
    }

    /// Matches everything, or nothing.
    pub(crate) fn constant(matches: bool) -> Self {
        Self { prefix: Box::default(), tail: if matches { Tail::Anything } else { Tail::Nothing } }
    }

    /// What every match starts with.
    pub(crate) fn prefix(&self) -> &[u8] {
        &self.prefix
    }

    /// Pieces of text, none of them empty, that every match contains.
    pub(crate) fn literals(&self) -> Vec<Vec<u8>> {
        let mut bytes: Vec<_> = self.prefix.iter().copied().map(Some).collect();
        if let Tail::Program(program) = &self.tail {
            bytes.extend(program.required());
        }
        let runs = bytes.split(Option::is_none).filter(|run| !run.is_empty());
        runs.map(|run| run.iter().flatten().copied().collect()).collect()
    }

    /// Whether `byte` stands anywhere in it as plain text.
    pub(crate) fn names_byte(&self, byte: u8) -> bool {
        self.prefix.contains(&byte)
            || matches!(&self.tail, Tail::Program(program) if program.ops.contains(&Op::Byte(byte)))
    }

    pub(crate) fn is_literal(&self) -> bool {
        matches!(self.tail, Tail::End)
    }

    pub(crate) fn matches(&self, text: impl AsRef<[u8]>) -> bool {
        let Some(rest) = text.as_ref().strip_prefix(&*self.prefix) else { return false };
        match &self.tail {
            Tail::End => rest.is_empty(),
            Tail::Anything => true,
            Tail::Nothing => false,
            Tail::Program(program) if !program.may_end(rest) => false,
            Tail::Program(program) if program.ops.len() < 64 => program.run::<1>(rest),
            Tail::Program(program) => program.run::<MAX_WORDS>(rest),
        }
    }

    /// False only if no text matches both. Two patterns are compared by how their matches must start and end.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        match (self.is_literal(), other.is_literal()) {
            (true, _) => other.matches(&self.prefix),
            (_, true) => self.matches(&other.prefix),
            _ => {
                self.prefix.iter().zip(&other.prefix).all(|(a, b)| a == b)
                    && self.suffix_reversed().zip(other.suffix_reversed()).all(|(a, b)| a == b)
            }
        }
    }

    fn suffix_reversed(&self) -> impl Iterator<Item = u8> {
        let ops = match &self.tail {
            Tail::Program(program) if !program.ops.iter().any(|op| matches!(op, Op::Fork(_))) => &program.ops[..],
            _ => &[],
        };
        ops.iter().rev().map_while(Op::byte)
    }
}

impl Op {
    fn byte(&self) -> Option<u8> {
        if let Self::Byte(byte) = self { Some(*byte) } else { None }
    }
}

/// Counts of states fit, since patterns are bounded.
fn distance(from: usize, to: usize) -> u16 {
    u16::try_from(to - from).unwrap_or(u16::MAX)
}

impl Program {
    fn compile(pattern: &[u8], dialect: Dialect) -> Result<Self, GlobError> {
        let (separator, stop) = match dialect {
            Dialect::Narrow(separator) => (separator, Some(separator)),
            Dialect::Wide(separator) => (separator, None),
            Dialect::Selector => (b'/', None),
        };
        let braces = dialect != Dialect::Selector;
        let mut program = Self::default();
        // For each open brace: the fork before its current branch, and the jumps that end its earlier ones.
        let mut groups: Vec<(usize, Vec<usize>)> = Vec::new();
        let mut at = 0;
        while let Some(&byte) = pattern.get(at) {
            let previous = at.checked_sub(1).map(|before| pattern[before]);
            at += 1;
            let ops = &mut program.ops;
            match byte {
                b'*' if pattern.get(at) == Some(&b'*') => {
                    at += 1;
                    let (next, in_group) = (pattern.get(at).copied(), !groups.is_empty());
                    let after_separator = previous == Some(separator);
                    let starts = after_separator || previous.is_none_or(|b| in_group && matches!(b, b'{' | b','));
                    let ends = next.is_none_or(|b| in_group && after_separator && matches!(b, b'}' | b','));
                    if starts && next == Some(separator) {
                        at += 1;
                        ops.extend([Op::Fork(3), Op::Run(None), Op::Byte(separator)]);
                    } else if after_separator && ends && matches!(dialect, Dialect::Wide(_)) {
                        // `/**/**`: the separator belongs to the `**/` before it, and is optional already.
                        match ops.ends_with(&[Op::Fork(3), Op::Run(None), Op::Byte(separator)]) {
                            true => ops.push(Op::Run(None)),
                            false => {
                                ops.pop();
                                ops.extend([Op::Fork(3), Op::Byte(separator), Op::Run(None)]);
                            }
                        }
                    } else {
                        ops.push(Op::Run(stop.filter(|_| !(starts && ends))));
                    }
                }
                b'*' => ops.push(Op::Run(stop)),
                b'?' => ops.push(Op::One(stop)),
                b'[' => {
                    let (class, length) = class(&pattern[at..], stop).ok_or(GlobError::Class)?;
                    at += length;
                    ops.push(Op::Class(distance(0, program.classes.len())));
                    program.classes.push(class);
                }
                b'\\' => {
                    ops.push(Op::Byte(*pattern.get(at).ok_or(GlobError::Escape)?));
                    at += 1;
                }
                b'{' if braces => {
                    groups.push((ops.len(), Vec::new()));
                    ops.push(Op::Fork(1));
                }
                b',' if let Some((fork, jumps)) = groups.last_mut() => {
                    jumps.push(ops.len());
                    ops.push(Op::Jump(1));
                    ops[*fork] = Op::Fork(distance(*fork, ops.len()));
                    *fork = ops.len();
                    ops.push(Op::Fork(1));
                }
                b'}' if braces => {
                    for jump in groups.pop().ok_or(GlobError::Braces)?.1 {
                        ops[jump] = Op::Jump(distance(jump, ops.len()));
                    }
                }
                byte => ops.push(Op::Byte(byte)),
            }
        }
        if groups.is_empty() { Ok(program) } else { Err(GlobError::Braces) }
    }

    /// For each state, its byte if it has one and no match can skip it.
    fn required(&self) -> impl Iterator<Item = Option<u8>> {
        let mut skipped_until = 0;
        self.ops.iter().enumerate().map(move |(at, op)| {
            if let Op::Fork(skip) | Op::Jump(skip) = op {
                skipped_until = skipped_until.max(at + usize::from(*skip));
            }
            op.byte().filter(|_| at >= skipped_until)
        })
    }

    /// Rules out most texts without reading them from the start.
    fn may_end(&self, text: &[u8]) -> bool {
        self.ops.iter().rev().take(self.suffix).zip(text.iter().rev()).all(|(op, byte)| *op == Op::Byte(*byte))
    }

    fn run<const WORDS: usize>(&self, text: &[u8]) -> bool {
        let mut states = [0; WORDS];
        insert(&mut states, 0);
        self.follow(&mut states);
        for &byte in text {
            let mut next = [0; WORDS];
            for (word, mut bits) in states.into_iter().enumerate() {
                while bits != 0 {
                    let state = word * 64 + bits.trailing_zeros() as usize;
                    bits &= bits - 1;
                    match self.ops.get(state) {
                        Some(&Op::Byte(wanted)) if wanted == byte => insert(&mut next, state + 1),
                        Some(&Op::One(stop)) if stop != Some(byte) => insert(&mut next, state + 1),
                        Some(&Op::Run(stop)) if stop != Some(byte) => insert(&mut next, state),
                        Some(&Op::Class(class)) if contains(&self.classes[usize::from(class)], byte.into()) => {
                            insert(&mut next, state + 1);
                        }
                        _ => {}
                    }
                }
            }
            if next == [0; WORDS] {
                return false;
            }
            states = next;
            self.follow(&mut states);
        }
        contains(&states, self.ops.len())
    }

    /// Adds the states that can be reached without taking a byte.
    fn follow<const WORDS: usize>(&self, states: &mut [u64; WORDS]) {
        for word in 0..WORDS {
            let mut bits = states[word];
            while bits != 0 {
                let bit = bits.trailing_zeros();
                let state = word * 64 + bit as usize;
                match self.ops.get(state) {
                    Some(Op::Run(_)) => insert(states, state + 1),
                    Some(&Op::Jump(skip)) => insert(states, state + usize::from(skip)),
                    Some(&Op::Fork(skip)) => {
                        insert(states, state + 1);
                        insert(states, state + usize::from(skip));
                    }
                    _ => {}
                }
                bits = states[word] & (!1 << bit);
            }
        }
    }
}

fn insert(set: &mut [u64], member: usize) {
    set[member / 64] |= 1 << (member % 64);
}

fn contains(set: &[u64], member: usize) -> bool {
    set[member / 64] >> (member % 64) & 1 == 1
}

/// Reads what follows a `[`: the set of bytes, and the length of its text with the `]`. No set holds `stop`.
fn class(text: &[u8], stop: Option<u8>) -> Option<([u64; 4], usize)> {
    let first = usize::from(matches!(text.first(), Some(b'!' | b'^')));
    let end = first + 1 + text.get(first + 1..)?.iter().position(|&byte| byte == b']')?;
    let mut set = [0; 4];
    let mut rest = &text[first..end];
    while let [low, b'-', high, tail @ ..] | [low @ high, tail @ ..] = rest {
        if low > high || !high.is_ascii() {
            return None;
        }
        (*low..=*high).for_each(|byte| insert(&mut set, byte.into()));
        rest = tail;
    }
    if first == 1 {
        set = set.map(|word| !word);
    }
    if let Some(stop) = stop {
        set[usize::from(stop / 64)] &= !(1 << (stop % 64));
    }
    Some((set, end + 1))
}

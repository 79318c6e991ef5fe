//! This module matches glob patterns, in the three dialects that a policy uses.
//!
//! A compiled pattern is a literal prefix, followed if necessary by a small NFA. Compiling
//! therefore costs about as much as copying the text, and matching never backtracks or allocates.

mod compile;
mod nfa;

use weir_limits::policy::PATTERN_BYTES;

pub(crate) use self::compile::{Dialect, GlobError};
use self::nfa::{Nfa, State};

/// These characters have a special meaning in a pattern.
pub(crate) const METACHARACTERS: [char; 7] = ['*', '?', '[', ']', '{', '}', '\\'];

/// Returns the pattern that matches `text` and nothing else.
pub fn escape_glob(text: &str) -> String {
    let mut pattern = String::with_capacity(text.len());
    for c in text.chars() {
        if METACHARACTERS.contains(&c) {
            pattern.push('\\');
        }
        pattern.push(c);
    }
    pattern
}

/// A compiled glob pattern, which must match a text as a whole.
#[derive(Clone, Debug)]
pub(crate) struct Glob {
    prefix: Box<[u8]>,
    tail: Tail,
}

/// Says what may follow the literal prefix.
#[derive(Clone, Debug)]
enum Tail {
    /// The text must end after the prefix.
    End,
    /// Any text may follow.
    Anything,
    /// The pattern matches no text at all.
    Never,
    Nfa(Box<Nfa>),
}

impl Glob {
    /// Compiles `pattern`.
    pub(crate) fn new(pattern: &str, dialect: Dialect) -> Result<Self, GlobError> {
        let Some(first_special) = pattern.find(METACHARACTERS) else {
            return Ok(Self::literal(pattern));
        };
        if (pattern.len() - first_special) as u64 > PATTERN_BYTES.row().ceiling {
            return Err(GlobError::TooLong);
        }

        // The compiler also gets the byte before the first wildcard, which may be the separator
        // that gives `**` its meaning.
        let (prefix, rest) = pattern.as_bytes().split_at(first_special.saturating_sub(1));
        let compile::Compiled {
            mut states,
            classes,
        } = compile::compile(rest, dialect)?;

        // Literal bytes at the start of the NFA move into the prefix.
        let literal_count = states.iter().map_while(State::literal).count();
        let mut prefix = prefix.to_vec();
        prefix.extend(
            states
                .drain(..literal_count)
                .filter_map(|state| state.literal()),
        );

        let tail = match states[..] {
            [] => Tail::End,
            [State::AnyRun { except: None }] => Tail::Anything,
            _ => Tail::Nfa(Box::new(Nfa::new(states, classes))),
        };
        Ok(Self {
            prefix: prefix.into(),
            tail,
        })
    }

    /// Creates the glob that matches only `text`.
    pub(crate) fn literal(text: &str) -> Self {
        Self {
            prefix: text.as_bytes().into(),
            tail: Tail::End,
        }
    }

    /// Creates the glob that matches the path `root`, taken literally, and every path below it.
    pub(crate) fn subtree(root: &str) -> Self {
        let nfa = Nfa::new(compile::optional_subtree(b'/').into(), Vec::new());
        Self {
            prefix: root.as_bytes().into(),
            tail: Tail::Nfa(Box::new(nfa)),
        }
    }

    /// Creates the glob that matches every text.
    pub(crate) fn anything() -> Self {
        Self {
            prefix: Box::default(),
            tail: Tail::Anything,
        }
    }

    /// Creates the glob that matches no text.
    pub(crate) fn never() -> Self {
        Self {
            prefix: Box::default(),
            tail: Tail::Never,
        }
    }

    /// Returns whether the whole of `text` matches.
    pub(crate) fn matches(&self, text: impl AsRef<[u8]>) -> bool {
        let Some(rest) = text.as_ref().strip_prefix(&*self.prefix) else {
            return false;
        };
        match &self.tail {
            Tail::End => rest.is_empty(),
            Tail::Anything => true,
            Tail::Never => false,
            Tail::Nfa(nfa) => nfa.matches(rest),
        }
    }

    /// Returns the bytes that every match starts with.
    pub(crate) fn prefix(&self) -> &[u8] {
        &self.prefix
    }

    /// Returns whether the glob matches only its prefix.
    pub(crate) fn is_literal(&self) -> bool {
        matches!(self.tail, Tail::End)
    }

    /// Returns non-empty substrings that every match contains.
    pub(crate) fn required_substrings(&self) -> Vec<Vec<u8>> {
        let mut bytes: Vec<_> = self.prefix.iter().copied().map(Some).collect();
        if let Tail::Nfa(nfa) = &self.tail {
            bytes.extend(nfa.required_bytes());
        }
        let runs = bytes.split(Option::is_none).filter(|run| !run.is_empty());
        runs.map(|run| run.iter().flatten().copied().collect())
            .collect()
    }

    /// Returns whether `byte` appears anywhere in the pattern as literal text.
    pub(crate) fn has_literal_byte(&self, byte: u8) -> bool {
        self.prefix.contains(&byte) || self.states().contains(&State::Byte(byte))
    }

    /// Returns false only if no text can match both globs.
    ///
    /// Two globs with wildcards are compared only by their literal prefixes and suffixes, so there
    /// are false positives.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        if self.is_literal() {
            return other.matches(&self.prefix);
        }
        if other.is_literal() {
            return self.matches(&other.prefix);
        }
        self.prefix.iter().zip(&other.prefix).all(|(a, b)| a == b)
            && self
                .reversed_suffix()
                .zip(other.reversed_suffix())
                .all(|(a, b)| a == b)
    }

    /// Returns the literal bytes that every match ends with, last byte first. It returns none for a
    /// pattern that branches.
    fn reversed_suffix(&self) -> impl Iterator<Item = u8> {
        let has_branches = self
            .states()
            .iter()
            .any(|state| matches!(state, State::Fork(_)));
        let states = if has_branches { &[] } else { self.states() };
        states.iter().rev().map_while(State::literal)
    }

    fn states(&self) -> &[State] {
        match &self.tail {
            Tail::Nfa(nfa) => nfa.states(),
            _ => &[],
        }
    }
}

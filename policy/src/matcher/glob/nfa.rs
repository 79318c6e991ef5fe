//! This module runs the NFA of a glob pattern.
//!
//! All active states are advanced together, as a bit set on the stack, so a match takes time linear
//! in the text and never allocates.

use weir_limits::policy::PATTERN_BYTES;

const WORD_BITS: usize = u64::BITS as usize;

/// A bit set of this many words has a bit for every state of the longest pattern, since no byte of
/// a pattern compiles to more than two states.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the limit is fixed at 1 KiB"
)]
const MAX_WORDS: usize = (2 * PATTERN_BYTES.row().ceiling as usize + 8).div_ceil(WORD_BITS);

/// A set of bytes, with one bit for each.
pub(super) type ByteClass = [u64; 4];

/// One state of the NFA. Unless a variant says otherwise, it leads to the next state in the list.
///
/// Every transition that consumes no input goes forward, so one pass in order finds all reachable
/// states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Consumes this byte.
    Byte(u8),
    /// Consumes one byte of the class with this index.
    Class(u16),
    /// Consumes any one byte other than `except`.
    AnyByte { except: Option<u8> },
    /// Consumes any number of bytes other than `except`.
    AnyRun { except: Option<u8> },
    /// Continues both at the next state and this many states ahead.
    Fork(u16),
    /// Continues only this many states ahead.
    Jump(u16),
}

impl State {
    /// Returns the byte that the state consumes, if it is a literal.
    pub(super) fn literal(&self) -> Option<u8> {
        match self {
            Self::Byte(byte) => Some(*byte),
            _ => None,
        }
    }
}

/// An automaton that starts at its first state, and accepts just past its last.
#[derive(Clone, Debug)]
pub(super) struct Nfa {
    states: Vec<State>,
    classes: Vec<ByteClass>,
    /// Counts the final states that are literals which no match can skip.
    suffix_len: usize,
}

impl Nfa {
    pub(super) fn new(states: Vec<State>, classes: Vec<ByteClass>) -> Self {
        let mut nfa = Self {
            states,
            classes,
            suffix_len: 0,
        };
        nfa.suffix_len = nfa
            .required_bytes()
            .fold(0, |run, byte| if byte.is_some() { run + 1 } else { 0 });
        nfa
    }

    pub(super) fn states(&self) -> &[State] {
        &self.states
    }

    /// Returns an item for each state: its byte if it is a literal that no match can skip, and
    /// otherwise `None`.
    pub(super) fn required_bytes(&self) -> impl Iterator<Item = Option<u8>> {
        let mut skippable_until = 0;
        self.states.iter().enumerate().map(move |(index, state)| {
            if let State::Fork(distance) | State::Jump(distance) = state {
                skippable_until = skippable_until.max(index + usize::from(*distance));
            }
            if index < skippable_until {
                None
            } else {
                state.literal()
            }
        })
    }

    /// Returns whether the NFA accepts the whole of `text`.
    pub(super) fn matches(&self, text: &[u8]) -> bool {
        if !self.may_end_like(text) {
            return false;
        }
        if self.states.len() < WORD_BITS {
            self.run::<1>(text)
        } else {
            self.run::<MAX_WORDS>(text)
        }
    }

    /// Compares the literal suffix, which rules out most texts without reading them from the start.
    fn may_end_like(&self, text: &[u8]) -> bool {
        let suffix = self.states.iter().rev().take(self.suffix_len);
        suffix
            .zip(text.iter().rev())
            .all(|(state, byte)| *state == State::Byte(*byte))
    }

    fn run<const WORDS: usize>(&self, text: &[u8]) -> bool {
        let mut active = [0; WORDS];
        set_bit(&mut active, 0);
        self.add_epsilon_closure(&mut active);

        for &byte in text {
            let mut next = [0; WORDS];
            for (word, mut bits) in active.into_iter().enumerate() {
                while bits != 0 {
                    let index = word * WORD_BITS + bits.trailing_zeros() as usize;
                    // This clears the lowest set bit.
                    bits &= bits - 1;
                    match self.states.get(index) {
                        Some(&State::Byte(expected)) if expected == byte => {
                            set_bit(&mut next, index + 1)
                        }
                        Some(&State::AnyByte { except }) if except != Some(byte) => {
                            set_bit(&mut next, index + 1)
                        }
                        Some(&State::AnyRun { except }) if except != Some(byte) => {
                            set_bit(&mut next, index)
                        }
                        Some(&State::Class(class))
                            if has_bit(&self.classes[usize::from(class)], byte.into()) =>
                        {
                            set_bit(&mut next, index + 1);
                        }
                        _ => {}
                    }
                }
            }
            if next == [0; WORDS] {
                return false;
            }
            active = next;
            self.add_epsilon_closure(&mut active);
        }
        has_bit(&active, self.states.len())
    }

    /// Adds to `active` the states that can be reached from it without consuming a byte.
    fn add_epsilon_closure<const WORDS: usize>(&self, active: &mut [u64; WORDS]) {
        for word in 0..WORDS {
            let mut bits = active[word];
            while bits != 0 {
                let bit = bits.trailing_zeros();
                let index = word * WORD_BITS + bit as usize;
                match self.states.get(index) {
                    Some(State::AnyRun { .. }) => set_bit(active, index + 1),
                    Some(&State::Jump(distance)) => set_bit(active, index + usize::from(distance)),
                    Some(&State::Fork(distance)) => {
                        set_bit(active, index + 1);
                        set_bit(active, index + usize::from(distance));
                    }
                    _ => {}
                }
                // Continue with the higher bits, including those that were just set.
                bits = active[word] & (!1 << bit);
            }
        }
    }
}

/// Adds `index` to a bit set.
pub(super) fn set_bit(set: &mut [u64], index: usize) {
    set[index / WORD_BITS] |= 1 << (index % WORD_BITS);
}

/// Removes `index` from a bit set.
pub(super) fn clear_bit(set: &mut [u64], index: usize) {
    set[index / WORD_BITS] &= !(1 << (index % WORD_BITS));
}

fn has_bit(set: &[u64], index: usize) -> bool {
    (set[index / WORD_BITS] >> (index % WORD_BITS)) & 1 == 1
}

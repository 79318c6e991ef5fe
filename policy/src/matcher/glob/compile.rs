//! This module compiles the text of a glob pattern into NFA states.

use weir_limits::policy::PATTERN_BYTES;

use super::nfa::{ByteClass, State, clear_bit, set_bit};

/// Selects how the wildcards of a pattern treat the separator, which is `/` in paths and `.` in
/// names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// Allow rules use this dialect. `*` and `?` stop at the given separator, and `/a/**` does not
    /// match `/a`.
    Narrow(u8),
    /// Deny rules use this dialect. `*` and `?` cross the given separator, and `/a/**` matches
    /// `/a`.
    Wide(u8),
    /// An endpoint's `path` selects requests in this dialect. `*` and `?` cross `/`, and braces are
    /// literal text.
    Selector,
}

/// Explains why a pattern cannot be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum GlobError {
    #[error(
        "the pattern is too long: the limit {} is {}",
        PATTERN_BYTES.id(),
        PATTERN_BYTES.quantity(PATTERN_BYTES.row().ceiling)
    )]
    TooLong,
    #[error("its braces are unbalanced")]
    UnbalancedBraces,
    #[error("a `[` is not closed, or holds a backward range or a character outside ASCII")]
    InvalidClass,
    #[error("it ends in a `\\`")]
    TrailingEscape,
}

/// The states of a pattern, and the byte classes that they refer to.
pub(super) struct Compiled {
    pub(super) states: Vec<State>,
    pub(super) classes: Vec<ByteClass>,
}

/// A `{` whose `}` has not been read yet.
struct OpenBrace {
    /// Gives the index of the fork that starts the current alternative.
    fork: usize,
    /// Lists the indexes of the jumps that end the earlier alternatives.
    jumps: Vec<usize>,
}

struct Compiler<'a> {
    pattern: &'a [u8],
    /// Gives the offset of the next byte to read.
    position: usize,
    dialect: Dialect,
    separator: u8,
    /// Holds the byte that `*`, `?` and classes never match, if the dialect has one.
    except: Option<u8>,
    states: Vec<State>,
    classes: Vec<ByteClass>,
    open_braces: Vec<OpenBrace>,
}

/// Compiles a pattern whose length the caller has checked.
pub(super) fn compile(pattern: &[u8], dialect: Dialect) -> Result<Compiled, GlobError> {
    let (separator, except) = match dialect {
        Dialect::Narrow(separator) => (separator, Some(separator)),
        Dialect::Wide(separator) => (separator, None),
        Dialect::Selector => (b'/', None),
    };
    let mut compiler = Compiler {
        pattern,
        position: 0,
        dialect,
        separator,
        except,
        states: Vec::new(),
        classes: Vec::new(),
        open_braces: Vec::new(),
    };

    let has_alternation = dialect != Dialect::Selector;
    while let Some(byte) = compiler.next_byte() {
        match byte {
            b'*' if compiler.peek() == Some(b'*') => compiler.double_star(),
            b'*' => compiler.states.push(State::AnyRun { except }),
            b'?' => compiler.states.push(State::AnyByte { except }),
            b'[' => compiler.class()?,
            b'\\' => {
                let escaped = compiler.next_byte().ok_or(GlobError::TrailingEscape)?;
                compiler.states.push(State::Byte(escaped));
            }
            b'{' if has_alternation => compiler.open_brace(),
            b',' => compiler.comma(),
            b'}' if has_alternation => compiler.close_brace()?,
            _ => compiler.states.push(State::Byte(byte)),
        }
    }

    if !compiler.open_braces.is_empty() {
        return Err(GlobError::UnbalancedBraces);
    }
    Ok(Compiled {
        states: compiler.states,
        classes: compiler.classes,
    })
}

/// Returns the states that match nothing, or a separator followed by anything.
pub(super) fn optional_subtree(separator: u8) -> [State; 3] {
    [
        State::Fork(3),
        State::Byte(separator),
        State::AnyRun { except: None },
    ]
}

/// Returns the states that match nothing, or anything followed by a separator.
fn optional_segments(separator: u8) -> [State; 3] {
    [
        State::Fork(3),
        State::AnyRun { except: None },
        State::Byte(separator),
    ]
}

/// Converts a count of states or classes. It always fits, because the length of a pattern is
/// bounded.
fn to_u16(count: usize) -> u16 {
    u16::try_from(count).unwrap_or(u16::MAX)
}

impl Compiler<'_> {
    fn peek(&self) -> Option<u8> {
        self.pattern.get(self.position).copied()
    }

    fn next_byte(&mut self) -> Option<u8> {
        let byte = self.peek()?;
        self.position += 1;
        Some(byte)
    }

    /// Compiles `**`, whose first star has been read. It differs from `*` only when it is a whole
    /// segment.
    fn double_star(&mut self) {
        let previous = self
            .position
            .checked_sub(2)
            .map(|offset| self.pattern[offset]);
        self.position += 1;
        let next = self.peek();

        let in_braces = !self.open_braces.is_empty();
        let follows_separator = previous == Some(self.separator);
        let starts_segment = follows_separator
            || previous.is_none_or(|byte| in_braces && matches!(byte, b'{' | b','));
        let ends_pattern =
            next.is_none_or(|byte| in_braces && follows_separator && matches!(byte, b'}' | b','));

        if starts_segment && next == Some(self.separator) {
            self.position += 1;
            self.states.extend(optional_segments(self.separator));
        } else if follows_separator && ends_pattern && matches!(self.dialect, Dialect::Wide(_)) {
            if self.states.ends_with(&optional_segments(self.separator)) {
                // In `/**/**`, the separator belongs to the preceding `**/`, and is optional
                // already.
                self.states.push(State::AnyRun { except: None });
            } else {
                // The separator becomes optional, so that `/a/**` matches `/a`.
                self.states.pop();
                self.states.extend(optional_subtree(self.separator));
            }
        } else if starts_segment && ends_pattern {
            self.states.push(State::AnyRun { except: None });
        } else {
            self.states.push(State::AnyRun {
                except: self.except,
            });
        }
    }

    /// Compiles a class such as `[a-z]` or `[!a]`, whose `[` has been read.
    fn class(&mut self) -> Result<(), GlobError> {
        let is_negated = matches!(self.peek(), Some(b'!' | b'^'));
        let rest = &self.pattern[self.position + usize::from(is_negated)..];
        // A `]` in the first position is a member, and does not close the class.
        let length = 1 + rest
            .iter()
            .skip(1)
            .position(|&byte| byte == b']')
            .ok_or(GlobError::InvalidClass)?;
        self.position += usize::from(is_negated) + length + 1;

        let mut class = ByteClass::default();
        let mut members = &rest[..length];
        // Each member is a range such as `a-z`, or else a single byte, which is both `low` and
        // `high`.
        while let [low, b'-', high, tail @ ..] | [low @ high, tail @ ..] = members {
            if low > high || !high.is_ascii() {
                return Err(GlobError::InvalidClass);
            }
            for byte in *low..=*high {
                set_bit(&mut class, byte.into());
            }
            members = tail;
        }
        if is_negated {
            class = class.map(|word| !word);
        }
        if let Some(except) = self.except {
            clear_bit(&mut class, except.into());
        }

        self.states.push(State::Class(to_u16(self.classes.len())));
        self.classes.push(class);
        Ok(())
    }

    /// Starts the first alternative. Its fork has no second target until a comma follows.
    fn open_brace(&mut self) {
        self.open_braces.push(OpenBrace {
            fork: self.states.len(),
            jumps: Vec::new(),
        });
        self.states.push(State::Fork(1));
    }

    /// Ends one alternative and starts the next. Outside braces, a comma is literal text.
    fn comma(&mut self) {
        let Some(brace) = self.open_braces.last_mut() else {
            self.states.push(State::Byte(b','));
            return;
        };
        brace.jumps.push(self.states.len());
        self.states.push(State::Jump(1));

        let next_fork = self.states.len();
        self.states[brace.fork] = State::Fork(to_u16(next_fork - brace.fork));
        brace.fork = next_fork;
        self.states.push(State::Fork(1));
    }

    /// Points the jump at the end of each alternative to the state after the braces.
    fn close_brace(&mut self) -> Result<(), GlobError> {
        let brace = self.open_braces.pop().ok_or(GlobError::UnbalancedBraces)?;
        for jump in brace.jumps {
            self.states[jump] = State::Jump(to_u16(self.states.len() - jump));
        }
        Ok(())
    }
}

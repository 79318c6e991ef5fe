//! Finding the lists of tools in a server's reply, and taking tools out of them.
//!
//! A list is known by its place, `result.tools`, since the stream that carries it need not be the answer to its
//! request. All that surrounds it passes as it arrives, whatever its size.

use weir_limits::Limits;

use crate::ContentError::{self, Expected};
use crate::json::Json;

/// `"result"`, with every letter escaped.
const LONGEST_KEY: usize = 2 + 6 * 6;
const DATA: &[u8] = b"data:";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Cuts a reply into lists and the rest. It holds a few bytes, and the cuts do not depend on where reads end.
pub struct Lists {
    /// `None` if the reply is plain JSON.
    line: Option<Line>,
    after_return: bool,
    between_events: bool,
    scan: Scan,
}

/// A run of a reply's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// To be sent on as it is.
    Other(&'a [u8]),
    /// A part of a list, without the framing of events.
    List {
        /// Its bytes.
        part: &'a [u8],
        /// Whether they complete it.
        ends: bool,
    },
}

#[derive(Clone, Copy)]
enum Line {
    /// So many bytes of `data:` have been seen.
    Start(usize),
    Data,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Other,
    List,
    EndOfList,
    /// Framing within a list, which is sent as one line.
    Framing,
}

/// Where one JSON value has got to.
#[derive(Default)]
struct Scan {
    depth: usize,
    batch: bool,
    in_string: bool,
    escaped: bool,
    /// The latest string, with its quotes, if it is short.
    key: Vec<u8>,
    in_result: bool,
    in_list: bool,
}

impl Lists {
    /// For a body of type `text/event-stream`.
    pub fn in_events() -> Self {
        Self { line: Some(Line::Start(0)), after_return: false, between_events: true, scan: Scan::default() }
    }

    /// Takes the next piece off `input`. `None` once that is used up.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Piece<'a>>, ContentError> {
        while !input.is_empty() {
            let (mut class, mut length) = (self.classify(input[0])?, 1);
            let mut taken = 1;
            while matches!(class, Class::Other | Class::List) && taken < input.len() {
                // A `[` may begin a list, and so begins a piece.
                if class == Class::Other && input[taken] == b'[' {
                    break;
                }
                class = match (class, self.classify(input[taken])?) {
                    (_, Class::Framing) => {
                        taken += 1;
                        break;
                    }
                    (_, next) => next,
                };
                (taken, length) = (taken + 1, length + 1);
            }
            let part = &input[..length];
            *input = &input[taken..];
            match class {
                Class::Other => return Ok(Some(Piece::Other(part))),
                Class::List | Class::EndOfList => return Ok(Some(Piece::List { part, ends: class != Class::List })),
                Class::Framing => {}
            }
        }
        Ok(None)
    }

    /// Whether another event could be put in here.
    pub fn is_between_events(&self) -> bool {
        self.between_events
    }

    /// Checks that the reply has not ended within a list.
    pub fn finish(&self) -> Result<(), ContentError> {
        if self.scan.in_list { Err(Expected("the end of the list of tools")) } else { Ok(()) }
    }

    fn classify(&mut self, byte: u8) -> Result<Class, ContentError> {
        let Some(line) = self.line else { return Ok(self.scan.step(byte)) };
        let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
        if !(after_return && byte == b'\n') {
            self.between_events = matches!((line, byte), (Line::Start(0), b'\r' | b'\n'));
        }
        self.line = Some(match (line, byte) {
            (_, b'\n') if after_return => line,
            (Line::Start(0), b'\r' | b'\n') => {
                self.finish()?;
                self.scan = Scan::default();
                line
            }
            (_, b'\r' | b'\n') => Line::Start(0),
            (Line::Data, _) => return Ok(self.scan.step(byte)),
            (Line::Start(0), _) if BYTE_ORDER_MARK.contains(&byte) => line,
            (Line::Start(seen), _) if DATA.get(seen) == Some(&byte) => match seen + 1 {
                all if all == DATA.len() => Line::Data,
                more => Line::Start(more),
            },
            _ => Line::Other,
        });
        Ok(if self.scan.in_list { Class::Framing } else { Class::Other })
    }
}

impl Scan {
    fn step(&mut self, byte: u8) -> Class {
        // 1 within a message, 2 within its result, 3 within the list.
        let level = self.depth.saturating_sub(self.batch.into());
        match byte {
            _ if self.in_string => {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                if self.key.len() < LONGEST_KEY {
                    self.key.push(byte);
                }
            }
            b'"' => {
                self.in_string = true;
                self.key.clear();
                self.key.push(byte);
            }
            b'{' | b'[' => {
                match level {
                    0 => self.batch |= self.depth == 0 && byte == b'[',
                    1 => self.in_result = byte == b'{' && self.follows("result"),
                    2 => self.in_list = byte == b'[' && self.in_result && self.follows("tools"),
                    _ => {}
                }
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                if level == 3 && std::mem::take(&mut self.in_list) {
                    return Class::EndOfList;
                }
            }
            _ => {}
        }
        if self.in_list { Class::List } else { Class::Other }
    }

    fn follows(&self, name: &str) -> bool {
        serde_json::from_slice::<String>(&self.key).is_ok_and(|key| key == name)
    }
}

/// A whole list, with only the tools whose names `offers` accepts. It is never longer than `list`.
pub fn filter_list(list: &[u8], offers: impl Fn(&str) -> bool, limits: &Limits) -> Result<Vec<u8>, ContentError> {
    let mut kept = Vec::with_capacity(list.len());
    kept.push(b'[');
    Json::parse(list, limits)?.items(|tool| {
        if tool.members(["name"]).ok().and_then(|[name]| name?.string()).is_some_and(|name| offers(&name)) {
            kept.extend((kept.len() > 1).then_some(b','));
            kept.extend_from_slice(tool.text().as_bytes());
        }
        Ok(())
    })?;
    kept.push(b']');
    Ok(kept)
}

/// A whole JSON reply, with each of its lists filtered. It is never longer than `reply`.
pub fn filter_reply(mut reply: &[u8], offers: impl Fn(&str) -> bool, limits: &Limits) -> Result<Vec<u8>, ContentError> {
    let (mut lists, mut filtered) = (Lists { line: None, ..Lists::in_events() }, Vec::with_capacity(reply.len()));
    while let Some(piece) = lists.next(&mut reply)? {
        match piece {
            Piece::Other(bytes) => filtered.extend_from_slice(bytes),
            Piece::List { part, .. } => filtered.append(&mut filter_list(part, &offers, limits)?),
        }
    }
    Ok(filtered)
}

//! Finding the lists of tools in a server's reply, and taking tools out of them.
//!
//! A list is known by its place, `result.tools`, since the stream that carries it need not be the answer to its
//! request. All that surrounds it passes as it arrives, whatever its size.

use weir_limits::Limits;

use crate::ContentError::{self, Expected};
use crate::json::Json;

/// `"result"`, with every letter escaped.
const MAX_KEY_BYTES: usize = 2 + 6 * 6;
const DATA_PREFIX: &[u8] = b"data:";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Cuts a reply into lists and the rest. It holds a few bytes, and the cuts do not depend on where reads end.
pub struct ToolListSplitter {
    /// `None` if the reply is plain JSON.
    line: Option<SseLine>,
    after_cr: bool,
    between_events: bool,
    scanner: JsonScanner,
}

/// A run of a reply's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyChunk<'a> {
    /// To be sent on as it is.
    Other(&'a [u8]),
    /// A part of a list, without the framing of events.
    List {
        /// Its bytes.
        part: &'a [u8],
        /// Whether they complete it.
        is_last: bool,
    },
}

#[derive(Clone, Copy)]
enum SseLine {
    /// So many bytes of `data:` have been seen.
    Start(usize),
    Data,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ByteClass {
    Other,
    List,
    EndOfList,
    /// Framing within a list, which is sent as one line.
    Framing,
}

/// Where one JSON value has got to.
#[derive(Default)]
struct JsonScanner {
    depth: usize,
    is_batch: bool,
    in_string: bool,
    escaped: bool,
    /// The latest string, with its quotes, if it is short.
    key: Vec<u8>,
    in_result: bool,
    in_list: bool,
}

impl ToolListSplitter {
    /// For a body of type `text/event-stream`.
    pub fn for_event_stream() -> Self {
        Self { line: Some(SseLine::Start(0)), after_cr: false, between_events: true, scanner: JsonScanner::default() }
    }

    /// Takes the next piece off `input`. `None` once that is used up.
    pub fn next_chunk<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<ReplyChunk<'a>>, ContentError> {
        while !input.is_empty() {
            let (mut class, mut length) = (self.classify(input[0])?, 1);
            let mut consumed = 1;
            while matches!(class, ByteClass::Other | ByteClass::List) && consumed < input.len() {
                // A `[` may begin a list, and so begins a piece.
                if class == ByteClass::Other && input[consumed] == b'[' {
                    break;
                }
                class = match (class, self.classify(input[consumed])?) {
                    (_, ByteClass::Framing) => {
                        consumed += 1;
                        break;
                    }
                    (_, next) => next,
                };
                (consumed, length) = (consumed + 1, length + 1);
            }
            let part = &input[..length];
            *input = &input[consumed..];
            match class {
                ByteClass::Other => return Ok(Some(ReplyChunk::Other(part))),
                ByteClass::List | ByteClass::EndOfList => {
                    return Ok(Some(ReplyChunk::List { part, is_last: class != ByteClass::List }));
                }
                ByteClass::Framing => {}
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
        if self.scanner.in_list { Err(Expected("the end of the list of tools")) } else { Ok(()) }
    }

    fn classify(&mut self, byte: u8) -> Result<ByteClass, ContentError> {
        let Some(line) = self.line else { return Ok(self.scanner.step(byte)) };
        let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
        if !(after_cr && byte == b'\n') {
            self.between_events = matches!((line, byte), (SseLine::Start(0), b'\r' | b'\n'));
        }
        self.line = Some(match (line, byte) {
            (_, b'\n') if after_cr => line,
            (SseLine::Start(0), b'\r' | b'\n') => {
                self.finish()?;
                self.scanner = JsonScanner::default();
                line
            }
            (_, b'\r' | b'\n') => SseLine::Start(0),
            (SseLine::Data, _) => return Ok(self.scanner.step(byte)),
            (SseLine::Start(0), _) if BYTE_ORDER_MARK.contains(&byte) => line,
            (SseLine::Start(seen), _) if DATA_PREFIX.get(seen) == Some(&byte) => match seen + 1 {
                all if all == DATA_PREFIX.len() => SseLine::Data,
                more => SseLine::Start(more),
            },
            _ => SseLine::Other,
        });
        Ok(if self.scanner.in_list { ByteClass::Framing } else { ByteClass::Other })
    }
}

impl JsonScanner {
    fn step(&mut self, byte: u8) -> ByteClass {
        // 1 within a message, 2 within its result, 3 within the list.
        let level = self.depth.saturating_sub(self.is_batch.into());
        match byte {
            _ if self.in_string => {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                if self.key.len() < MAX_KEY_BYTES {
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
                    0 => self.is_batch |= self.depth == 0 && byte == b'[',
                    1 => self.in_result = byte == b'{' && self.last_key_is("result"),
                    2 => self.in_list = byte == b'[' && self.in_result && self.last_key_is("tools"),
                    _ => {}
                }
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                if level == 3 && std::mem::take(&mut self.in_list) {
                    return ByteClass::EndOfList;
                }
            }
            _ => {}
        }
        if self.in_list { ByteClass::List } else { ByteClass::Other }
    }

    fn last_key_is(&self, name: &str) -> bool {
        serde_json::from_slice::<String>(&self.key).is_ok_and(|key| key == name)
    }
}

/// A whole list, with only the tools whose names `offers` accepts. It is never longer than `list`.
pub fn filter_tool_list(
    list: &[u8],
    is_allowed: impl Fn(&str) -> bool,
    limits: &Limits,
) -> Result<Vec<u8>, ContentError> {
    let mut kept = Vec::with_capacity(list.len());
    kept.push(b'[');
    Json::parse(list, limits)?.for_each_item(|tool| {
        if tool.members(["name"]).ok().and_then(|[name]| name?.string()).is_some_and(|name| is_allowed(&name)) {
            kept.extend((kept.len() > 1).then_some(b','));
            kept.extend_from_slice(tool.text().as_bytes());
        }
        Ok(())
    })?;
    kept.push(b']');
    Ok(kept)
}

/// A whole JSON reply, with each of its lists filtered. It is never longer than `reply`.
pub fn filter_reply(
    mut reply: &[u8],
    is_allowed: impl Fn(&str) -> bool,
    limits: &Limits,
) -> Result<Vec<u8>, ContentError> {
    let (mut splitter, mut filtered) =
        (ToolListSplitter { line: None, ..ToolListSplitter::for_event_stream() }, Vec::with_capacity(reply.len()));
    while let Some(chunk) = splitter.next_chunk(&mut reply)? {
        match chunk {
            ReplyChunk::Other(bytes) => filtered.extend_from_slice(bytes),
            ReplyChunk::List { part, .. } => filtered.append(&mut filter_tool_list(part, &is_allowed, limits)?),
        }
    }
    Ok(filtered)
}

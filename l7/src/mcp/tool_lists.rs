//! This module finds the lists of tools in an MCP server's reply, and removes the tools that the
//! policy denies.
//!
//! A list is recognized by its position, `result.tools`, because it may arrive on another stream
//! than the response to its request. Only the list has to be buffered. Everything around it is
//! passed on as it arrives.

use std::borrow::Cow;

use weir_limits::Limits;

use crate::content::ContentError::{self, Expected};
use crate::json::Json;

/// The longest spelling of a key of interest is `"result"` with its quotes, and every letter
/// escaped as `\uXXXX`.
const MAX_KEY_BYTES: usize = 2 + "result".len() * r"\uXXXX".len();
const DATA_PREFIX: &[u8] = b"data:";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

// These are the nesting levels of `{"result": {"tools": [...]}}`, not counting the array of a
// batch.
const OUTSIDE_MESSAGE: usize = 0;
const IN_MESSAGE: usize = 1;
const IN_RESULT: usize = 2;
const IN_LIST: usize = 3;

/// Splits a reply into its tool lists and everything else.
///
/// It buffers only a few bytes, and the result does not depend on how the input is split into
/// reads.
pub struct ToolListSplitter {
    /// The position in the current line of server-sent events (SSE), or `None` if the reply is
    /// plain JSON.
    line: Option<SseLine>,
    /// The previous byte was a CR, so an LF now belongs to the same line break.
    after_cr: bool,
    between_events: bool,
    scanner: JsonScanner,
}

/// A run of consecutive bytes of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyChunk<'a> {
    /// These bytes are outside any tool list, and are forwarded unchanged.
    Other(&'a [u8]),
    /// These bytes belong to a tool list.
    List {
        /// The JSON text, without any SSE framing.
        part: &'a [u8],
        /// Whether this part completes the list.
        is_last: bool,
    },
}

#[derive(Clone, Copy)]
enum SseLine {
    /// The line so far matches this many bytes of `data:`.
    Start(usize),
    /// The line is a `data:` field, whose value is JSON.
    Data,
    /// The line is a comment or another field.
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ByteClass {
    Other,
    List,
    /// The byte is the `]` that closes a list.
    EndOfList,
    /// The byte is SSE framing inside a list. It is dropped, because the filtered list is sent on
    /// one line.
    Framing,
}

/// Follows the structure of one JSON value, just far enough to know when it is inside
/// `result.tools`.
#[derive(Default)]
struct JsonScanner {
    /// The number of open objects and arrays.
    depth: usize,
    is_batch: bool,
    in_string: bool,
    /// The previous byte was a backslash that starts an escape.
    escaped: bool,
    /// The latest string with its quotes, cut off after [`MAX_KEY_BYTES`].
    key: Vec<u8>,
    in_result: bool,
    in_list: bool,
}

impl ToolListSplitter {
    /// Creates a splitter for a body of type `text/event-stream`.
    pub fn for_event_stream() -> Self {
        Self {
            line: Some(SseLine::Start(0)),
            after_cr: false,
            between_events: true,
            scanner: JsonScanner::default(),
        }
    }

    fn for_json() -> Self {
        Self {
            line: None,
            ..Self::for_event_stream()
        }
    }

    /// Removes the next chunk from the front of `input`. Returns `None` once `input` is empty.
    pub fn next_chunk<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<ReplyChunk<'a>>, ContentError> {
        while !input.is_empty() {
            let mut class = self.classify(input[0])?;
            let mut length = 1;
            let mut dropped = 0;
            while matches!(class, ByteClass::Other | ByteClass::List) && length < input.len() {
                // A `[` may start a list, so it must start a new chunk.
                if class == ByteClass::Other && input[length] == b'[' {
                    break;
                }
                let next_class = self.classify(input[length])?;
                if next_class == ByteClass::Framing {
                    // The byte has already been classified, so it is consumed here, but left out of
                    // the chunk.
                    dropped = 1;
                    break;
                }
                class = next_class;
                length += 1;
            }

            let part = &input[..length];
            *input = &input[length + dropped..];
            match class {
                ByteClass::Other => return Ok(Some(ReplyChunk::Other(part))),
                ByteClass::List => {
                    return Ok(Some(ReplyChunk::List {
                        part,
                        is_last: false,
                    }));
                }
                ByteClass::EndOfList => {
                    return Ok(Some(ReplyChunk::List {
                        part,
                        is_last: true,
                    }));
                }
                ByteClass::Framing => {}
            }
        }
        Ok(None)
    }

    /// Returns whether the stream is between two events, where the proxy could insert an event of
    /// its own.
    pub fn is_between_events(&self) -> bool {
        self.between_events
    }

    /// Checks that the reply has not ended inside a list.
    pub fn finish(&self) -> Result<(), ContentError> {
        if self.scanner.in_list {
            return Err(Expected("the end of the list of tools"));
        }
        Ok(())
    }

    /// Advances the state by one byte, and returns what the byte belongs to.
    fn classify(&mut self, byte: u8) -> Result<ByteClass, ContentError> {
        let Some(line) = self.line else {
            return Ok(self.scanner.step(byte));
        };
        let completes_crlf = self.after_cr && byte == b'\n';
        self.after_cr = byte == b'\r';
        if !completes_crlf {
            self.between_events = matches!((line, byte), (SseLine::Start(0), b'\r' | b'\n'));
        }

        self.line = Some(match (line, byte) {
            _ if completes_crlf => line,
            // A blank line ends the event.
            (SseLine::Start(0), b'\r' | b'\n') => {
                self.finish()?;
                self.scanner = JsonScanner::default();
                line
            }
            (_, b'\r' | b'\n') => SseLine::Start(0),
            (SseLine::Data, _) => return Ok(self.scanner.step(byte)),
            // A byte-order mark at the start of the stream must not hide the `data:` after it.
            (SseLine::Start(0), _) if BYTE_ORDER_MARK.contains(&byte) => line,
            (SseLine::Start(matched), _) if DATA_PREFIX.get(matched) == Some(&byte) => {
                if matched + 1 == DATA_PREFIX.len() {
                    SseLine::Data
                } else {
                    SseLine::Start(matched + 1)
                }
            }
            _ => SseLine::Other,
        });
        Ok(if self.scanner.in_list {
            ByteClass::Framing
        } else {
            ByteClass::Other
        })
    }
}

impl JsonScanner {
    /// Advances the state by one byte of JSON, and returns what the byte belongs to.
    fn step(&mut self, byte: u8) -> ByteClass {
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
                    OUTSIDE_MESSAGE => self.is_batch |= self.depth == 0 && byte == b'[',
                    IN_MESSAGE => self.in_result = byte == b'{' && self.last_key_is("result"),
                    IN_RESULT => {
                        self.in_list = byte == b'[' && self.in_result && self.last_key_is("tools")
                    }
                    _ => {}
                }
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                if level == IN_LIST && self.in_list {
                    self.in_list = false;
                    return ByteClass::EndOfList;
                }
            }
            _ => {}
        }
        if self.in_list {
            ByteClass::List
        } else {
            ByteClass::Other
        }
    }

    fn last_key_is(&self, name: &str) -> bool {
        serde_json::from_slice::<String>(&self.key).is_ok_and(|key| key == name)
    }
}

/// Returns the JSON array `list` with only the tools whose names `is_allowed` accepts.
///
/// The result is never longer than `list`.
pub fn filter_tool_list(
    list: &[u8],
    is_allowed: impl Fn(&str) -> bool,
    limits: &Limits,
) -> Result<Vec<u8>, ContentError> {
    let mut kept = Vec::with_capacity(list.len());
    kept.push(b'[');
    Json::parse(list, limits)?.for_each_item(|tool| {
        if tool_name(tool).is_some_and(|name| is_allowed(&name)) {
            if kept != b"[" {
                kept.push(b',');
            }
            kept.extend_from_slice(tool.text().as_bytes());
        }
        Ok(())
    })?;
    kept.push(b']');
    Ok(kept)
}

/// Returns a tool's name, or `None` if it is missing or ambiguous.
fn tool_name(tool: Json<'_>) -> Option<Cow<'_, str>> {
    let name = tool.member("name").ok()??;
    name.string()
}

/// Returns a whole JSON reply with each of its tool lists filtered. The result is never longer than
/// `reply`.
pub fn filter_reply(
    mut reply: &[u8],
    is_allowed: impl Fn(&str) -> bool,
    limits: &Limits,
) -> Result<Vec<u8>, ContentError> {
    let mut splitter = ToolListSplitter::for_json();
    let mut filtered = Vec::with_capacity(reply.len());
    while let Some(chunk) = splitter.next_chunk(&mut reply)? {
        match chunk {
            ReplyChunk::Other(bytes) => filtered.extend_from_slice(bytes),
            ReplyChunk::List { part, .. } => {
                filtered.append(&mut filter_tool_list(part, &is_allowed, limits)?)
            }
        }
    }
    Ok(filtered)
}

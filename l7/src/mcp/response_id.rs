//! This module finds the `id` of a JSON-RPC response in a body of any size, without buffering the
//! body.
//!
//! An MCP server can send requests to its client. If weir rejects the client's response, for
//! example as too large, it needs the `id` in order to send the server an error instead.

use weir_limits::Limits;
use weir_limits::rpc::RESPONSE_ID_BYTES;

use crate::json::Json;

/// This is one more than the longest key of interest, so that a longer key cannot be mistaken for
/// one.
const MAX_KEY_BYTES: usize = "result".len() + 1;

/// Scans a body incrementally, following only the members of its outermost object.
///
/// It does not validate the JSON, and no policy decision depends on its result.
#[derive(Default)]
pub struct ResponseIdScanner {
    /// The number of open objects and arrays.
    depth: usize,
    in_string: bool,
    /// The previous byte was a backslash that starts an escape.
    escaped: bool,
    /// The first bytes of the current member's key.
    key: Vec<u8>,
    /// Whether the colon of the current member has been read.
    in_value: bool,
    /// The JSON text of the `id` member.
    id: Vec<u8>,
    has_result_or_error: bool,
    state: ScanState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ScanState {
    #[default]
    Reading,
    /// The outermost object has ended.
    Closed,
    NotAResponse,
}

impl ResponseIdScanner {
    /// Scans the next bytes of the body. In a request or notification, scanning stops at the key
    /// `method`.
    pub fn push(&mut self, bytes: &[u8], limits: &Limits) {
        for &byte in bytes {
            if self.state != ScanState::Reading {
                return;
            }
            if self.in_string {
                self.push_string_byte(byte, limits);
            } else if !byte.is_ascii_whitespace() {
                self.push_structural_byte(byte, limits);
            }
        }
    }

    /// Returns `false` once the body is known not to be a response.
    pub fn may_be_response(&self) -> bool {
        self.state != ScanState::NotAResponse
    }

    /// Returns the `id` as it was written, if the body was one complete response whose id is a
    /// string or a number.
    pub fn id(&self, limits: &Limits) -> Option<&str> {
        let id = Json::parse(&self.id, limits).ok()?.text();
        let is_string_or_number =
            id.starts_with(|first: char| first == '"' || first == '-' || first.is_ascii_digit());
        let is_response = self.state == ScanState::Closed && self.has_result_or_error;
        if is_response && is_string_or_number {
            Some(id)
        } else {
            None
        }
    }

    fn push_string_byte(&mut self, byte: u8, limits: &Limits) {
        self.in_string = self.escaped || byte != b'"';
        self.escaped = !self.escaped && byte == b'\\';
        if self.in_value {
            self.push_value_byte(byte, limits);
        } else if self.in_string && self.key.len() < MAX_KEY_BYTES {
            self.key.push(byte);
        }
    }

    fn push_structural_byte(&mut self, byte: u8, limits: &Limits) {
        match (self.depth, byte) {
            (0, b'{') => self.depth = 1,
            (0, _) => self.state = ScanState::NotAResponse,
            (1, b'}') => self.state = ScanState::Closed,
            (1, b',') => {
                self.in_value = false;
                self.key.clear();
            }
            (1, b':') => {
                self.in_value = true;
                match &self.key[..] {
                    b"method" => self.state = ScanState::NotAResponse,
                    b"result" | b"error" => self.has_result_or_error = true,
                    _ => {}
                }
            }
            _ => {
                match byte {
                    b'"' => self.in_string = true,
                    b'{' | b'[' => self.depth += 1,
                    b'}' | b']' => self.depth -= 1,
                    _ => {}
                }
                if self.in_value {
                    self.push_value_byte(byte, limits);
                }
            }
        }
    }

    fn push_value_byte(&mut self, byte: u8, limits: &Limits) {
        if self.key != b"id" {
            return;
        }
        match limits.check(RESPONSE_ID_BYTES, self.id.len() + 1) {
            Ok(()) => self.id.push(byte),
            Err(_) => self.state = ScanState::NotAResponse,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the id in `body`, and asserts that the result is the same if it arrives one byte at
    /// a time.
    fn id_of(body: &str) -> Option<String> {
        let limits = Limits::default();
        let [whole, bytewise] = [usize::MAX, 1].map(|size| {
            let mut scanner = ResponseIdScanner::default();
            for chunk in body.as_bytes().chunks(size) {
                scanner.push(chunk, &limits);
            }
            scanner.id(&limits).map(str::to_owned)
        });
        assert_eq!(whole, bytewise, "{body}");
        whole
    }

    #[test]
    fn the_id_of_a_response_is_found_at_any_position() {
        for (body, id) in [
            (
                r#"{"jsonrpc":"2.0","id":7,"result":{"id":8,"method":"x"}}"#,
                "7",
            ),
            (
                r#" { "result" : ["}", {"a": "\\"}, "\",\"id\":9"], "id" : "a, \"b\"}" } "#,
                r#""a, \"b\"}""#,
            ),
            (r#"{"error":{},"identity":1,"methods":2,"id":-3}"#, "-3"),
        ] {
            assert_eq!(id_of(body).as_deref(), Some(id));
        }
    }

    #[test]
    fn other_bodies_have_no_response_id() {
        for body in [
            r#"{"id":1,"result":{},"method":"ping"}"#,
            r#"{"id":1}"#,
            r#"{"result":{}}"#,
            r#"{"id":1,"result":{}"#,
            r#"{"id":null,"error":{}}"#,
            r#"{"id":{"a":1},"result":{}}"#,
            r#"{"id":"a""b","result":{}}"#,
            r#"[{"id":1,"result":{}}]"#,
            r#"{]]]"#,
        ] {
            assert_eq!(id_of(body), None, "{body}");
        }
    }

    #[test]
    fn an_id_is_bounded() {
        // The limit is 256 bytes, including the two quotes.
        let found = |length: usize| {
            id_of(&format!(
                r#"{{"id":"{}","result":0}}"#,
                "x".repeat(length - 2)
            ))
            .is_some()
        };
        assert_eq!([found(256), found(257)], [true, false]);
    }
}

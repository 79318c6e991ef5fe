//! This module writes the close frames that the relay itself sends when it ends a WebSocket
//! session.

use tungstenite::protocol::frame::coding::{Control, OpCode};

use super::frame::encode_header;

/// The status code with which the relay closes a session (RFC 6455, section 7.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseCode {
    /// The framing is invalid, or a message arrived too slowly.
    Protocol = 1002,
    /// A text message is not UTF-8.
    InvalidText = 1007,
    /// A message was denied.
    PolicyViolation = 1008,
    /// A text message is too large.
    MessageTooBig = 1009,
    /// A reload ended the session, and the client may reconnect.
    ServiceRestart = 1012,
    /// The relay cannot buffer another message at the moment.
    TryAgainLater = 1013,
}

impl CloseCode {
    /// Appends a close frame that has this code and no reason text. A frame for the server is
    /// masked.
    pub fn encode(self, to_server: bool, out: &mut Vec<u8>) {
        // A mask stops a sender from choosing the bytes on the wire. No peer chooses these, so a
        // zero mask will do.
        let mask = to_server.then_some([0; 4]);
        let payload = (self as u16).to_be_bytes();
        let is_final = true;
        encode_header(
            OpCode::Control(Control::Close),
            is_final,
            mask,
            payload.len(),
            out,
        );
        out.extend_from_slice(&payload);
    }
}

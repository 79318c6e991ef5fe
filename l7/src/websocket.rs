//! This module implements what a relay needs of WebSocket (RFC 6455) and permessage-deflate (RFC
//! 7692).
//!
//! An [`UpgradeOffer`] checks the upgrade request and its response. After the upgrade, a
//! [`ClientDecoder`] turns the client's bytes into events, and a [`TextAssembler`] collects the
//! events of one text message into a [`TextMessage`]. The server's bytes are not inspected: a
//! [`FrameTracker`] only follows where its frames end. No result depends on how the input is split
//! into reads.

mod assembler;
mod close;
mod decoder;
mod error;
mod frame;
mod graphql;
mod handshake;
mod message;
#[cfg(test)]
mod tests;
mod tracker;

pub use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

pub use self::assembler::{MaskedChunk, TextAssembler, TextPlan};
pub use self::close::CloseCode;
pub use self::decoder::{ClientDecoder, ClientEvent};
pub use self::error::FrameError;
pub use self::frame::{ParsedHeader, encode_header};
pub use self::handshake::{HandshakeError, UpgradeOffer};
pub use self::message::{OutgoingPayload, TextMessage};
pub use self::tracker::FrameTracker;

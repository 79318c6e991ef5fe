//! This module provides the two ends of a WebSocket session through the supervisor.
//!
//! [`WebSocketPair`] uses tokio-tungstenite, as an independent and well-behaved implementation.
//! [`RawWebSocket`] sends raw bytes, for tests that stall, split or violate the protocol, or that
//! assert on exact frames.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, BufReader, DuplexStream};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};
use tokio_tungstenite::{WebSocketStream, accept_async, client_async};

use super::harness::{Peer, TestHarness};

const UPGRADE_HEADERS: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
pub(super) const DEFLATE: &str =
    "Sec-WebSocket-Extensions: permessage-deflate; client_no_context_takeover\r\n";
/// This header accepts the key in [`upgrade_request`].
pub(super) const ACCEPT: &str = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n";

// Each of these is the first byte of a frame, which holds the FIN bit and the opcode.
pub(super) const TEXT: u8 = 0x81;
pub(super) const BINARY: u8 = 0x82;
pub(super) const CLOSE: u8 = 0x88;
pub(super) const PING: u8 = 0x89;
pub(super) const TEXT_START: u8 = 0x01;
pub(super) const CONTINUATION: u8 = 0x00;
pub(super) const FINAL_CONTINUATION: u8 = 0x80;

// These are close codes (RFC 6455, section 7.4).
pub(super) const NORMAL_CLOSURE: u16 = 1000;
pub(super) const PROTOCOL_ERROR: u16 = 1002;
pub(super) const INVALID_TEXT: u16 = 1007;
pub(super) const POLICY_VIOLATION: u16 = 1008;
pub(super) const MESSAGE_TOO_BIG: u16 = 1009;
pub(super) const SERVICE_RESTART: u16 = 1012;
pub(super) const TRY_AGAIN_LATER: u16 = 1013;

pub(super) type WebSocketPeer = WebSocketStream<BufReader<DuplexStream>>;

/// A tokio-tungstenite client and server that are connected through the supervisor.
pub(super) struct WebSocketPair {
    pub(super) client: WebSocketPeer,
    pub(super) server: WebSocketPeer,
}

impl WebSocketPair {
    /// Connects to `host`, and lets tokio-tungstenite perform both sides of the handshake.
    pub(super) async fn open(harness: &mut TestHarness, host: &str) -> Self {
        let stream = harness.connect(host).await.stream;
        let connect = client_async(format!("ws://{host}/"), stream);
        let accept = async { accept_async(harness.accept_upstream().await.stream).await };
        let (client, server) = tokio::join!(connect, accept);
        let (client, _response) = client.unwrap();
        Self {
            client,
            server: server.unwrap(),
        }
    }

    /// Takes over two streams on which the test has performed the handshake itself.
    pub(super) async fn after_handshake(client: Peer, upstream: Peer) -> Self {
        Self {
            client: WebSocketStream::from_raw_socket(client.stream, Role::Client, None).await,
            server: WebSocketStream::from_raw_socket(upstream.stream, Role::Server, None).await,
        }
    }

    pub(super) async fn send_from_client(&mut self, message: impl Into<Message>) {
        self.client.send(message.into()).await.unwrap();
    }

    pub(super) async fn send_from_server(&mut self, message: impl Into<Message>) {
        self.server.send(message.into()).await.unwrap();
    }

    pub(super) async fn expect_at_client(&mut self, expected: impl Into<Message>) {
        assert_eq!(self.client.next().await.unwrap().unwrap(), expected.into());
    }

    pub(super) async fn expect_at_server(&mut self, expected: impl Into<Message>) {
        assert_eq!(self.server.next().await.unwrap().unwrap(), expected.into());
    }

    /// Returns whether the client has nothing to read, not even the end of the stream.
    pub(super) async fn is_client_idle(&mut self) -> bool {
        timeout(Duration::from_millis(1), self.client.next())
            .await
            .is_err()
    }

    /// Asserts that both peers get a close frame with `code`, and then nothing more.
    pub(super) async fn assert_closed_with(&mut self, code: u16) {
        assert_only_close_frames(self.client.get_mut(), self.server.get_mut(), code).await;
    }
}

/// The two ends of an upgraded connection, on which the test reads and writes raw frames.
pub(super) struct RawWebSocket {
    pub(super) client: Peer,
    pub(super) upstream: Peer,
}

impl RawWebSocket {
    /// Opens a session with no extensions.
    pub(super) async fn open(harness: &mut TestHarness, host: &str) -> Self {
        Self::open_with_extensions(harness, host, "").await
    }

    /// Opens a session that has agreed on compression.
    pub(super) async fn open_with_deflate(harness: &mut TestHarness, host: &str) -> Self {
        Self::open_with_extensions(harness, host, DEFLATE).await
    }

    async fn open_with_extensions(harness: &mut TestHarness, host: &str, extensions: &str) -> Self {
        let mut client = harness.connect(host).await;
        client.send(upgrade_request(host, extensions)).await;
        let mut upstream = harness.accept_upstream().await;
        assert_eq!(
            upstream.read_head().await,
            upgrade_request(host, extensions)
        );
        upstream
            .send(upgrade_response(&[ACCEPT, extensions].concat()))
            .await;
        assert!(client.read_head().await.starts_with("HTTP/1.1 101 "));
        Self { client, upstream }
    }

    /// Asserts that both peers get a close frame with `code`, and then nothing more.
    pub(super) async fn assert_closed_with(&mut self, code: u16) {
        assert_only_close_frames(&mut self.client.stream, &mut self.upstream.stream, code).await;
    }
}

/// Compares raw bytes, because a WebSocket library stops reading at a close frame and would miss
/// anything after it.
async fn assert_only_close_frames(
    client: &mut (impl AsyncRead + Unpin),
    server: &mut (impl AsyncRead + Unpin),
    code: u16,
) {
    assert_eq!(
        read_stream(client).await,
        server_frame(CLOSE, code.to_be_bytes())
    );
    assert_eq!(read_stream(server).await, frame(CLOSE, code.to_be_bytes()));
}

/// Reads bytes until the stream ends.
pub(super) async fn read_all(peer: &mut Peer) -> Vec<u8> {
    read_stream(&mut peer.stream).await
}

async fn read_stream(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    bytes
}

pub(super) fn close_message(code: u16) -> Message {
    Message::Close(Some(CloseFrame {
        code: code.into(),
        reason: "".into(),
    }))
}

/// Returns the header of a client's frame. Its masking key is zero, so the payload can be written
/// unchanged.
pub(super) fn frame_header(first_byte: u8, length: usize) -> Vec<u8> {
    const MASKED: u8 = 0x80;
    const KEY: [u8; 4] = [0; 4];
    // The lengths 126 and 127 announce that the real length follows, in 16 or 64 bits.
    match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..126), _) => [&[first_byte, MASKED | short][..], &KEY].concat(),
        (_, Ok(medium)) => [&[first_byte, MASKED | 126][..], &medium.to_be_bytes(), &KEY].concat(),
        _ => [
            &[first_byte, MASKED | 127][..],
            &(length as u64).to_be_bytes(),
            &KEY,
        ]
        .concat(),
    }
}

/// Returns a client's frame, with a masking key of zero.
pub(super) fn frame(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [
        &frame_header(first_byte, payload.as_ref().len()),
        payload.as_ref(),
    ]
    .concat()
}

/// Returns a server's frame, which has no mask. The payload must be shorter than 126 bytes.
pub(super) fn server_frame(first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    [&[first_byte, u8::try_from(payload.len()).unwrap()], payload].concat()
}

pub(super) fn upgrade_request(host: &str, extra_headers: &str) -> String {
    let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n";
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n{key}{extra_headers}{UPGRADE_HEADERS}\r\n")
}

pub(super) fn upgrade_response(extra_headers: &str) -> String {
    format!("HTTP/1.1 101 Switching Protocols\r\n{extra_headers}{UPGRADE_HEADERS}\r\n")
}

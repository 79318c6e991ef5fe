//! This module provides an HTTP/2 client and an HTTP/2 upstream for tests. Both use prior
//! knowledge, without TLS. It also builds raw frames, for tests in which a peer stalls or floods.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::Request;
use tokio::sync::mpsc;

use super::harness::{TestHarness, run_until_idle};

/// The bytes with which a client starts a connection, before its first SETTINGS frame.
pub(super) const CLIENT_MAGIC: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The stream id of frames that concern the whole connection.
pub(super) const CONNECTION_STREAM: u32 = 0;
pub(super) const NO_FLAGS: u8 = 0;
pub(super) const END_STREAM: u8 = 0x1;
pub(super) const END_HEADERS: u8 = 0x4;
pub(super) const ACK: u8 = 0x1;
pub(super) const PING_PAYLOAD_BYTES: usize = 8;

/// The frame types that tests send (RFC 9113, section 6).
#[derive(Clone, Copy)]
pub(super) enum FrameType {
    Headers = 0x1,
    RstStream = 0x3,
    Settings = 0x4,
    Ping = 0x6,
    WindowUpdate = 0x8,
}

impl FrameType {
    /// Returns the header of a frame that declares a payload of `length` bytes.
    pub(super) fn header(self, flags: u8, stream_id: u32, length: usize) -> Vec<u8> {
        let [_, length @ ..] = u32::try_from(length).unwrap().to_be_bytes();
        [&length[..], &[self as u8, flags], &stream_id.to_be_bytes()].concat()
    }

    /// Returns a whole frame.
    pub(super) fn frame(self, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
        [&self.header(flags, stream_id, payload.len()), payload].concat()
    }
}

/// Returns a SETTINGS frame that changes nothing.
pub(super) fn empty_settings() -> Vec<u8> {
    FrameType::Settings.frame(NO_FLAGS, CONNECTION_STREAM, &[])
}

/// Returns everything that a client must send before its first request.
pub(super) fn client_preface() -> Vec<u8> {
    [CLIENT_MAGIC, &empty_settings()].concat()
}

/// An HTTP/2 client that is connected to one host through the proxy.
pub(super) struct Http2Client {
    pub(super) sender: SendRequest<Bytes>,
    pub(super) host: &'static str,
}

/// The streams that an HTTP/2 upstream has accepted.
type UpstreamStreams = mpsc::Receiver<(Request<RecvStream>, SendResponse<Bytes>)>;

impl Http2Client {
    pub(super) async fn new(harness: &TestHarness, host: &'static str) -> Self {
        let (sender, connection) = h2::client::handshake(harness.connect(host).await.stream)
            .await
            .unwrap();
        tokio::spawn(connection);
        run_until_idle().await;
        Self { sender, host }
    }

    /// Opens a stream. Only a POST is left open for a body.
    pub(super) fn open(
        &self,
        method: &str,
        headers: &[(&str, &str)],
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::builder()
            .method(method)
            .uri(format!("http://{}/", self.host));
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        self.sender
            .clone()
            .send_request(request.body(()).unwrap(), method != "POST")
            .unwrap()
    }

    /// Opens a stream, and returns only its response.
    pub(super) fn request(&self, method: &str, headers: &[(&str, &str)]) -> ResponseFuture {
        let (response, _upload) = self.open(method, headers);
        response
    }

    pub(super) fn get(&self) -> ResponseFuture {
        self.request("GET", &[])
    }
}

/// Serves HTTP/2 on the next connection that the supervisor dials.
pub(super) async fn accept_http2_upstream(harness: &mut TestHarness) -> UpstreamStreams {
    let mut connection = h2::server::handshake(harness.accept_upstream().await.stream)
        .await
        .unwrap();
    let (streams, upstream) = mpsc::channel(1000);
    tokio::spawn(async move {
        while let Some(Ok(stream)) = connection.accept().await {
            streams.try_send(stream).ok();
        }
    });
    upstream
}

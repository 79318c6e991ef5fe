//! One gRPC call on an HTTP/2 stream.
//!
//! A response's length is read separately from its content, so that the caller can reject the
//! message or reserve memory for it before any of it is buffered. Nothing here has a timeout: the
//! caller applies one.

use std::future::poll_fn;

use bytes::{Buf, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Request, StatusCode};

use crate::error::GrpcError;

/// The size of the prefix of each gRPC message: a compression flag of one byte, and a big-endian
/// length of four.
const PREFIX_BYTES: usize = 5;
/// The compression flag of an uncompressed message. weir never offers compression.
const UNCOMPRESSED: u8 = 0;
/// The `grpc-status` of a call that succeeded.
const STATUS_OK: u8 = 0;

/// A unary or streaming call. Dropping it cancels the call.
pub(crate) struct GrpcCall {
    send_stream: SendStream<Bytes>,
    /// The response's head, until it has arrived.
    pending_response: Option<ResponseFuture>,
    /// The response's body, once its head has arrived and been accepted.
    recv_stream: Option<RecvStream>,
    /// Data that has arrived and has not been read yet.
    unread: Bytes,
    /// This is false while a message is partly sent, and stays false if that send is cancelled or
    /// fails.
    is_between_messages: bool,
}

impl GrpcCall {
    /// Sends the request's head. It does not wait for the response's head, which a server may delay
    /// until it has read a message.
    pub(super) fn open(
        mut sender: SendRequest<Bytes>,
        request: Request<()>,
    ) -> Result<Self, GrpcError> {
        let end_of_stream = false;
        let (response, send_stream) = sender.send_request(request, end_of_stream)?;
        Ok(Self {
            send_stream,
            pending_response: Some(response),
            recv_stream: None,
            unread: Bytes::new(),
            is_between_messages: true,
        })
    }

    /// Sends the message that is the concatenation of `parts`. `is_last` also closes the sending
    /// side.
    pub(super) async fn send(&mut self, parts: &[&[u8]], is_last: bool) -> Result<(), GrpcError> {
        self.is_between_messages = false;
        if self.write_message(parts, is_last).await.is_err() {
            // A service that stops reading has often sent a status that says why.
            return Err(self
                .read_length()
                .await
                .err()
                .unwrap_or(GrpcError::Disconnected));
        }
        self.is_between_messages = true;
        Ok(())
    }

    /// Writes a message, copying only as much at a time as flow control allows.
    async fn write_message(&mut self, parts: &[&[u8]], is_last: bool) -> Result<(), GrpcError> {
        let length = parts.iter().map(|part| part.len()).sum();
        let prefix = message_prefix(length);
        let mut current_part = &prefix[..];
        let mut later_parts = parts.iter();
        let mut remaining = PREFIX_BYTES + length;

        while remaining > 0 {
            let frame_size = self.wait_for_capacity(remaining).await?;
            let mut frame = Vec::with_capacity(frame_size);
            while frame.len() < frame_size {
                if current_part.is_empty() {
                    // This cannot fail: `remaining` counts exactly the bytes left in the prefix and the parts.
                    current_part = later_parts.next().ok_or(GrpcError::Disconnected)?;
                }
                let (chunk, rest) =
                    current_part.split_at(current_part.len().min(frame_size - frame.len()));
                frame.extend_from_slice(chunk);
                current_part = rest;
            }
            remaining -= frame_size;
            self.send_stream
                .send_data(frame.into(), is_last && remaining == 0)?;
        }
        Ok(())
    }

    /// Waits until some of `wanted` bytes may be sent, and returns how many.
    async fn wait_for_capacity(&mut self, wanted: usize) -> Result<usize, GrpcError> {
        self.send_stream.reserve_capacity(wanted);
        while self.send_stream.capacity() == 0 {
            poll_fn(|cx| self.send_stream.poll_capacity(cx))
                .await
                .ok_or(GrpcError::Disconnected)??;
        }
        Ok(self.send_stream.capacity().min(wanted))
    }

    /// Queues a short message that gets no response. Returns false if the stream cannot take a
    /// message.
    pub(crate) fn send_without_waiting(&mut self, message: &[u8], is_last: bool) -> bool {
        if !self.is_between_messages {
            return false;
        }
        let framed = [&message_prefix(message.len()), message].concat();
        self.send_stream.send_data(framed.into(), is_last).is_ok()
    }

    /// Waits for the next message to begin, and returns its length. Call [`GrpcCall::read_exact`]
    /// next.
    pub(super) async fn read_length(&mut self) -> Result<usize, GrpcError> {
        let mut prefix = self.read_exact(PREFIX_BYTES).await?;
        if prefix.get_u8() != UNCOMPRESSED {
            return Err(GrpcError::Malformed);
        }
        Ok(prefix.get_u32() as usize)
    }

    /// Reads exactly `length` bytes of the response.
    pub(super) async fn read_exact(&mut self, length: usize) -> Result<Bytes, GrpcError> {
        let mut message = Vec::with_capacity(length);
        while message.len() < length {
            if !self.fill_unread().await? {
                return Err(GrpcError::Disconnected);
            }
            let size = self.unread.len().min(length - message.len());
            message.extend_from_slice(&self.unread.split_to(size));
            self.recv_stream()
                .await?
                .flow_control()
                .release_capacity(size)?;
        }
        Ok(message.into())
    }

    /// Waits for the service to end the call with the status OK and no further message.
    pub(super) async fn finish(&mut self) -> Result<(), GrpcError> {
        if self.fill_unread().await? {
            Err(GrpcError::Malformed)
        } else {
            Ok(())
        }
    }

    /// Waits for the service to end the call. Late messages are discarded, and their window is not
    /// returned.
    pub(super) async fn drain(&mut self) {
        while self.fill_unread().await == Ok(true) {
            self.unread.clear();
        }
    }

    /// Waits until `unread` has data. Returns false if the call ends with the status OK instead.
    async fn fill_unread(&mut self) -> Result<bool, GrpcError> {
        while self.unread.is_empty() {
            let stream = self.recv_stream().await?;
            let Some(data) = stream.data().await else {
                let trailers = stream.trailers().await?.ok_or(GrpcError::Disconnected)?;
                check_status(&trailers)?;
                return Ok(false);
            };
            self.unread = data?;
        }
        Ok(true)
    }

    /// Returns the response's body, after waiting for its head if that has not arrived yet.
    async fn recv_stream(&mut self) -> Result<&mut RecvStream, GrpcError> {
        if let Some(pending) = &mut self.pending_response {
            let response = pending.await;
            self.pending_response = None;
            let (head, body) = response?.into_parts();
            check_response_head(&head)?;
            self.recv_stream = Some(body);
        }
        self.recv_stream.as_mut().ok_or(GrpcError::Disconnected)
    }
}

impl Drop for GrpcCall {
    /// Resets the stream, which also frees the data that is queued for a service that has stopped
    /// reading.
    fn drop(&mut self) {
        self.send_stream.send_reset(Reason::CANCEL);
    }
}

fn message_prefix(length: usize) -> [u8; PREFIX_BYTES] {
    let [.., a, b, c, d] = length.to_be_bytes();
    [UNCOMPRESSED, a, b, c, d]
}

fn check_response_head(head: &http::response::Parts) -> Result<(), GrpcError> {
    // A status in the head is gRPC's "trailers only" response, which ends the call without a
    // message.
    if head.headers.contains_key("grpc-status") {
        check_status(&head.headers)?;
        return Err(GrpcError::Disconnected);
    }
    let is_grpc = head
        .headers
        .get("content-type")
        .is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
    if head.status == StatusCode::OK && is_grpc {
        Ok(())
    } else {
        Err(GrpcError::Malformed)
    }
}

fn check_status(fields: &HeaderMap) -> Result<(), GrpcError> {
    match fields
        .get("grpc-status")
        .and_then(|value| value.to_str().ok()?.parse().ok())
    {
        Some(STATUS_OK) => Ok(()),
        Some(code) => Err(GrpcError::Status(code)),
        None => Err(GrpcError::Malformed),
    }
}

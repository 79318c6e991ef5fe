//! One gRPC call. An answer's length is known, and can be refused or given room, before any of it is held.
//!
//! Nothing here has a deadline: the caller supplies one.

use std::future::poll_fn;

use bytes::{Buf, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Request};

use crate::error::GrpcError;

/// A flag for compression, which is never offered, and a length.
const PREFIX_BYTES: usize = 5;

/// Dropping it cancels the call.
pub(crate) struct Call {
    outgoing: SendStream<Bytes>,
    /// Until it has come.
    head: Option<ResponseFuture>,
    body: Option<RecvStream>,
    /// What has arrived and is not yet read.
    unread: Bytes,
    /// False while a message is half sent.
    in_step: bool,
}

impl Call {
    /// Does not wait for the response's head, which a server may hold until it has read a message.
    pub(crate) fn open(mut sender: SendRequest<Bytes>, request: Request<()>) -> Result<Self, GrpcError> {
        let (head, outgoing) = sender.send_request(request, false)?;
        Ok(Self { outgoing, head: Some(head), body: None, unread: Bytes::new(), in_step: true })
    }

    /// Sends the message that `parts` make up, copying no more at a time than the service will take.
    pub(crate) async fn send(&mut self, parts: &[&[u8]], last: bool) -> Result<(), GrpcError> {
        self.in_step = false;
        if self.write(parts, last).await.is_err() {
            // A service that stops reading has often said why.
            return Err(self.length().await.err().unwrap_or(GrpcError::Disconnected));
        }
        self.in_step = true;
        Ok(())
    }

    async fn write(&mut self, parts: &[&[u8]], last: bool) -> Result<(), GrpcError> {
        let length = parts.iter().map(|part| part.len()).sum();
        let (prefix, mut left) = (prefix(length), PREFIX_BYTES + length);
        let (mut part, mut later) = (&prefix[..], parts.iter());
        while left > 0 {
            self.outgoing.reserve_capacity(left);
            while self.outgoing.capacity() == 0 {
                poll_fn(|cx| self.outgoing.poll_capacity(cx)).await.ok_or(GrpcError::Disconnected)??;
            }
            let size = self.outgoing.capacity().min(left);
            let mut frame = Vec::with_capacity(size);
            while frame.len() < size {
                if part.is_empty() {
                    part = later.next().ok_or(GrpcError::Disconnected)?;
                }
                let (now, rest) = part.split_at(part.len().min(size - frame.len()));
                frame.extend_from_slice(now);
                part = rest;
            }
            left -= size;
            self.outgoing.send_data(frame.into(), last && left == 0)?;
        }
        Ok(())
    }

    /// Queues a short message that gets no answer. False if the stream can't take one.
    pub(crate) fn tell(&mut self, message: &[u8], last: bool) -> bool {
        self.in_step && self.outgoing.send_data([&prefix(message.len()), message].concat().into(), last).is_ok()
    }

    /// Waits for the next message to begin, and gives its length.
    pub(crate) async fn length(&mut self) -> Result<usize, GrpcError> {
        let mut prefix = self.read(PREFIX_BYTES).await?;
        if prefix.get_u8() != 0 {
            return Err(GrpcError::Malformed);
        }
        Ok(prefix.get_u32() as usize)
    }

    pub(crate) async fn read(&mut self, length: usize) -> Result<Bytes, GrpcError> {
        let mut message = Vec::with_capacity(length);
        while message.len() < length {
            if !self.fill().await? {
                return Err(GrpcError::Disconnected);
            }
            let size = self.unread.len().min(length - message.len());
            message.extend_from_slice(&self.unread.split_to(size));
            self.body().await?.flow_control().release_capacity(size)?;
        }
        Ok(message.into())
    }

    /// Waits for the service to end the call with success, and with nothing more said.
    pub(crate) async fn finish(&mut self) -> Result<(), GrpcError> {
        if self.fill().await? { Err(GrpcError::Malformed) } else { Ok(()) }
    }

    /// Waits for the service to end the call. Late answers are dropped, and get no more window.
    pub(crate) async fn drain(&mut self) {
        while self.fill().await == Ok(true) {
            self.unread.clear();
        }
    }

    /// False at a successful end.
    async fn fill(&mut self) -> Result<bool, GrpcError> {
        while self.unread.is_empty() {
            let body = self.body().await?;
            match body.data().await {
                Some(data) => self.unread = data?,
                None => return status(&body.trailers().await?.ok_or(GrpcError::Disconnected)?).map(|()| false),
            }
        }
        Ok(true)
    }

    async fn body(&mut self) -> Result<&mut RecvStream, GrpcError> {
        let body = match self.body.take() {
            Some(body) => body,
            None => {
                let head = self.head.as_mut().ok_or(GrpcError::Disconnected)?.await;
                self.head = None;
                let (head, body) = head?.into_parts();
                if head.headers.contains_key("grpc-status") {
                    return Err(status(&head.headers).err().unwrap_or(GrpcError::Disconnected));
                }
                let media_type = head.headers.get("content-type").map_or(&[][..], |value| value.as_bytes());
                if head.status != 200 || !media_type.starts_with(b"application/grpc") {
                    return Err(GrpcError::Malformed);
                }
                body
            }
        };
        Ok(self.body.insert(body))
    }
}

impl Drop for Call {
    /// Also frees what is queued for a service that has stopped reading.
    fn drop(&mut self) {
        self.outgoing.send_reset(Reason::CANCEL);
    }
}

fn prefix(length: usize) -> [u8; PREFIX_BYTES] {
    let [.., a, b, c, d] = length.to_be_bytes();
    [0, a, b, c, d]
}

fn status(fields: &HeaderMap) -> Result<(), GrpcError> {
    match fields.get("grpc-status").and_then(|value| value.to_str().ok()?.parse().ok()) {
        Some(0) => Ok(()),
        Some(code) => Err(GrpcError::Status(code)),
        None => Err(GrpcError::Malformed),
    }
}

//! This module reads and writes HTTP/1 messages on a buffered stream. The parsers themselves are in
//! `weir_l7`.

use tokio::time::Instant;
use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, HttpError, Request, Response,
    encode_chunk_size, encode_last_chunk,
};
use weir_limits::Deadline;
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_net::{BufferedReader, BufferedWriter};

use crate::body::{BodyFrame, BodySink, BodySource, RequestBody, ResponseWriter};
use crate::error::StreamError;

/// Every response starts with these bytes, so they can be sent before the response is known.
const STATUS_LINE_PREFIX: &[u8] = b"HTTP/1.1 ";

/// Reads the body that follows an HTTP/1 head.
pub(crate) struct Http1Body<'a> {
    reader: &'a mut BufferedReader,
    decoder: BodyDecoder,
    /// The number of bytes that the latest frame borrows from the reader. They are consumed at the
    /// next read.
    borrowed: usize,
    /// The time at which the wait for the rest of a chunk-size line, or of the trailers, began.
    framing_wait_started: Option<Instant>,
}

/// Writes the body of a request to an upstream, or a whole response to a client.
pub(crate) struct Http1Writer<'a> {
    writer: &'a mut BufferedWriter,
    framing: Framing,
    /// Whether the peer speaks HTTP/1.0, which has neither chunks nor 1xx responses.
    is_http10: bool,
    connection_close: bool,
    /// The number of bytes of [`STATUS_LINE_PREFIX`] that probes have sent ahead of the next head.
    probe_bytes_sent: usize,
}

/// Reads a head whose first byte has arrived, under the idle and total timeouts for heads.
///
/// `parse` returns the head and its length in bytes, or `None` if the head is incomplete.
pub(crate) async fn read_head<T>(
    reader: &mut BufferedReader,
    parse: impl Fn(&mut HeadScanner, &[u8]) -> Result<Option<(T, usize)>, HttpError>,
) -> Result<T, StreamError> {
    let limits = reader.limits().clone();
    let mut scanner = HeadScanner::default();
    let mut deadline = None;
    loop {
        if let Some((head, length)) = parse(&mut scanner, reader.bytes())? {
            reader.consume(length);
            return Ok(head);
        }
        let deadline =
            deadline.get_or_insert_with(|| Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL));
        if !deadline.run(reader.fill()).await?? {
            return Err(HttpError::Truncated.into());
        }
    }
}

impl<'a> Http1Body<'a> {
    pub(crate) fn new(reader: &'a mut BufferedReader, framing: Framing) -> Self {
        Self {
            reader,
            decoder: BodyDecoder::new(framing),
            borrowed: 0,
            framing_wait_started: None,
        }
    }

    /// Stops reading, and returns whether the whole body was read, so that the next byte starts a
    /// new message.
    pub(crate) fn finish(self) -> bool {
        self.reader.consume(self.borrowed);
        self.decoder.is_done()
    }
}

impl BodySource for Http1Body<'_> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.reader.consume(std::mem::take(&mut self.borrowed));
        match self
            .decoder
            .decode(self.reader.bytes(), self.reader.limits())?
        {
            BodyEvent::Data(range) => {
                self.borrowed = range.end;
                self.framing_wait_started = None;
                Ok(Some(BodyFrame::Data(&self.reader.bytes()[range])))
            }
            BodyEvent::NeedMore(consumed) => {
                self.reader.consume(consumed);
                Ok(None)
            }
            BodyEvent::End(consumed, trailers) => {
                self.reader.consume(consumed);
                Ok(Some(BodyFrame::End(trailers)))
            }
        }
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        let has_more = if self.decoder.is_mid_framing() {
            // A partial chunk-size line or trailer block has the same timeouts as a partial head.
            let limits = self.reader.limits().clone();
            let started = *self.framing_wait_started.get_or_insert_with(Instant::now);
            let deadline = Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL).since(started);
            Box::pin(deadline.run(self.reader.fill())).await??
        } else {
            self.reader.fill().await?
        };
        if !has_more {
            self.decoder.on_eof()?;
        }
        Ok(())
    }
}

impl RequestBody for Http1Body<'_> {
    async fn client_closed(&mut self) -> Result<(), StreamError> {
        if self.reader.bytes().is_empty() && !self.reader.fill().await? {
            return Ok(());
        }
        // The next request has already arrived. It stays unread, so only a failed write can show a
        // disconnect now.
        std::future::pending().await
    }

    fn chunk_count(&self) -> usize {
        self.decoder.chunk_count()
    }

    fn is_buffered(&self) -> bool {
        false
    }

    fn release(&mut self) {}
}

impl<'a> Http1Writer<'a> {
    /// Creates a writer for the body of a request whose head is already staged in `writer`.
    pub(crate) fn for_request_body(writer: &'a mut BufferedWriter, framing: Framing) -> Self {
        Self {
            writer,
            framing,
            is_http10: false,
            connection_close: false,
            probe_bytes_sent: 0,
        }
    }

    /// Creates a writer for the response to `request`.
    pub(crate) fn for_response(writer: &'a mut BufferedWriter, request: &Request) -> Self {
        Self {
            writer,
            framing: Framing::None,
            is_http10: request.http10,
            connection_close: request.connection_close,
            probe_bytes_sent: 0,
        }
    }

    /// Returns whether the connection must be closed after this response.
    pub(crate) fn closes_connection(&self) -> bool {
        self.connection_close
    }

    /// Encodes a head into the write buffer, leaving out the bytes that probes have already sent.
    fn stage_head(&mut self, response: &Response, framing: Framing, connection_close: bool) {
        let staged = self.writer.staged();
        let start = staged.len();
        response.encode(framing, connection_close, staged);
        staged.drain(start..start + std::mem::take(&mut self.probe_bytes_sent));
    }
}

impl BodySink for Http1Writer<'_> {
    type Error = StreamError;

    async fn write(&mut self, data: &[u8]) -> Result<(), StreamError> {
        // An empty chunk would end the body.
        if data.is_empty() {
            return Ok(());
        }
        let suffix: &[u8] = match self.framing {
            Framing::None => return Ok(()),
            Framing::Chunked => {
                encode_chunk_size(data.len(), self.writer.staged());
                b"\r\n"
            }
            Framing::Length(_) | Framing::UntilClose => b"",
        };
        Ok(self.writer.write(data, suffix).await?)
    }

    async fn flush(&mut self) -> Result<(), StreamError> {
        Ok(self.writer.flush().await?)
    }

    async fn finish(&mut self, trailers: Option<&Fields>) -> Result<(), StreamError> {
        match self.framing {
            Framing::UntilClose => return Ok(self.writer.shutdown().await?),
            Framing::Chunked => encode_last_chunk(trailers, self.writer.staged()),
            Framing::None | Framing::Length(_) => {}
        }
        self.flush().await
    }
}

impl ResponseWriter for Http1Writer<'_> {
    async fn send_interim(&mut self, response: &Response) -> Result<(), StreamError> {
        if !self.is_http10 {
            let connection_close = false;
            self.stage_head(response, Framing::None, connection_close);
        }
        self.flush().await
    }

    fn start(&mut self, response: &Response) -> Result<(), StreamError> {
        // With chunks the client can tell a complete body from a truncated one. With a close it
        // cannot.
        self.framing = match response.framing {
            Framing::Chunked | Framing::UntilClose if self.is_http10 => Framing::UntilClose,
            Framing::UntilClose => Framing::Chunked,
            other => other,
        };
        self.connection_close |= response.connection_close;
        self.stage_head(response, self.framing, self.connection_close);
        Ok(())
    }

    /// Sends one byte of the status line. A closed socket answers it with a reset, which fails the
    /// next write.
    async fn probe(&mut self) -> Result<(), StreamError> {
        if let Some(&byte) = STATUS_LINE_PREFIX.get(self.probe_bytes_sent) {
            self.writer.staged().push(byte);
            self.probe_bytes_sent += 1;
        }
        self.flush().await
    }

    async fn drain(&mut self) -> Result<(), StreamError> {
        self.flush().await
    }
}

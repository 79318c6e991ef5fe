//! HTTP/1 framing, taken off one wire and put on another.

use tokio::time::Instant;
use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, HttpError, Request, Response, encode_chunk_size,
    encode_last_chunk,
};
use weir_limits::Deadline;
use weir_limits::http::{HEAD_IDLE, HEAD_TOTAL};
use weir_net::{BufferedReader, BufferedWriter};

use crate::body::{BodyFrame, BodySink, BodySource, RequestBody, ResponseWriter};
use crate::refusal::StreamError;

/// What every response starts with, and so can be sent before the response is known.
const RESPONSE_START: &[u8] = b"HTTP/1.1 ";

/// The body that follows a head.
pub(crate) struct Incoming<'a> {
    reader: &'a mut BufferedReader,
    decoder: BodyDecoder,
    /// What the latest frame borrowed from the reader.
    lent: usize,
    /// When the first wait for the rest of a chunk-size line or of the trailers began.
    unfinished: Option<Instant>,
}

/// A body on its way to a peer.
pub(crate) struct Outgoing<'a> {
    writer: &'a mut BufferedWriter,
    framing: Framing,
    legacy: bool,
    closes: bool,
    /// How many bytes of [`RESPONSE_START`] have been sent ahead of the next head.
    probed: usize,
}

/// Reads a head whose first byte has arrived, under the idle and total deadlines.
pub(crate) async fn read_head<T>(
    reader: &mut BufferedReader,
    parse: impl Fn(&mut HeadScanner, &[u8]) -> Result<Option<(T, usize)>, HttpError>,
) -> Result<T, StreamError> {
    let (mut scanner, limits) = (HeadScanner::default(), reader.limits().clone());
    let mut deadline = None;
    loop {
        if let Some((head, length)) = parse(&mut scanner, reader.bytes())? {
            reader.consume(length);
            return Ok(head);
        }
        let deadline = deadline.get_or_insert_with(|| Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL));
        if !deadline.run(reader.fill()).await?? {
            return Err(HttpError::Truncated.into());
        }
    }
}

impl<'a> Incoming<'a> {
    pub(crate) fn new(reader: &'a mut BufferedReader, framing: Framing) -> Self {
        Self { reader, decoder: BodyDecoder::new(framing), lent: 0, unfinished: None }
    }

    /// Whether all of the body was read, so that the next byte starts a new message.
    pub(crate) fn finish(self) -> bool {
        self.reader.consume(self.lent);
        self.decoder.is_done()
    }
}

impl BodySource for Incoming<'_> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        self.reader.consume(std::mem::take(&mut self.lent));
        Ok(match self.decoder.decode(self.reader.bytes(), self.reader.limits())? {
            BodyEvent::Data(range) => {
                (self.lent, self.unfinished) = (range.end, None);
                Some(BodyFrame::Data(&self.reader.bytes()[range]))
            }
            BodyEvent::NeedMore(used) => {
                self.reader.consume(used);
                None
            }
            BodyEvent::End(used, trailers) => {
                self.reader.consume(used);
                Some(BodyFrame::End(trailers))
            }
        })
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        let filled = if self.decoder.is_mid_framing() {
            let (limits, began) = (self.reader.limits().clone(), *self.unfinished.get_or_insert_with(Instant::now));
            Box::pin(Deadline::new(&limits, HEAD_IDLE, HEAD_TOTAL).since(began).run(self.reader.fill())).await??
        } else {
            self.reader.fill().await?
        };
        if !filled {
            self.decoder.on_eof()?;
        }
        Ok(())
    }
}

impl RequestBody for Incoming<'_> {
    fn chunks(&self) -> usize {
        self.decoder.chunk_count()
    }

    fn is_held(&self) -> bool {
        false
    }

    fn release(&mut self) {}

    async fn departure(&mut self) -> Result<(), StreamError> {
        if self.reader.bytes().is_empty() && !self.reader.fill().await? {
            return Ok(());
        }
        // The next request is here already. It stays unread, and a failed write will tell if the client goes.
        std::future::pending().await
    }
}

impl<'a> Outgoing<'a> {
    /// For a body whose head has been staged.
    pub(crate) fn new(writer: &'a mut BufferedWriter, framing: Framing) -> Self {
        Self { writer, framing, legacy: false, closes: false, probed: 0 }
    }

    pub(crate) fn reply(writer: &'a mut BufferedWriter, to: &Request) -> Self {
        Self { writer, framing: Framing::None, legacy: to.http10, closes: to.connection_close, probed: 0 }
    }

    /// Whether the client has been told that the connection ends here.
    pub(crate) fn closes(&self) -> bool {
        self.closes
    }

    fn stage_head(&mut self, response: &Response, framing: Framing, close: bool) {
        let staged = self.writer.staged();
        let start = staged.len();
        response.encode(framing, close, staged);
        staged.drain(start..start + std::mem::take(&mut self.probed));
    }
}

impl BodySink for Outgoing<'_> {
    async fn data(&mut self, data: &[u8]) -> Result<(), StreamError> {
        let suffix: &[u8] = match self.framing {
            _ if data.is_empty() => return Ok(()),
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

    async fn end(&mut self, trailers: Option<Fields>) -> Result<(), StreamError> {
        match self.framing {
            Framing::UntilClose => return Ok(self.writer.shutdown().await?),
            Framing::Chunked => encode_last_chunk(trailers.as_ref(), self.writer.staged()),
            Framing::None | Framing::Length(_) => {}
        }
        self.flush().await
    }
}

impl ResponseWriter for Outgoing<'_> {
    async fn interim(&mut self, response: &Response) -> Result<(), StreamError> {
        if !self.legacy {
            self.stage_head(response, Framing::None, false);
        }
        self.flush().await
    }

    /// A socket that has been closed answers a byte with a reset, which fails the next write.
    async fn probe(&mut self) -> Result<(), StreamError> {
        if let Some(&byte) = RESPONSE_START.get(self.probed) {
            self.writer.staged().push(byte);
            self.probed += 1;
        }
        self.flush().await
    }

    fn head(&mut self, response: &Response) -> Result<(), StreamError> {
        // Chunks let the client tell a whole body from a cut one, which the connection's end does not.
        self.framing = match response.framing {
            Framing::Chunked | Framing::UntilClose if self.legacy => Framing::UntilClose,
            Framing::UntilClose => Framing::Chunked,
            other => other,
        };
        self.closes |= response.connection_close;
        self.stage_head(response, self.framing, self.closes);
        Ok(())
    }
}

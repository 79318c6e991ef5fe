//! This response filter replaces secrets with their placeholders, which are what the sandbox has
//! instead of them, in case an upstream echoes a secret that it was sent.

use weir_credentials::Redactor;
use weir_l7::http::{Fields, Response};
use weir_limits::{Buffer, BufferPool, Permit};

use super::filter::{FilterChain, FilterStep, ResponseFilter};
use crate::body::{BodySink, Pacer, ResponseWriter};
use crate::error::ErrorKind;

/// Redaction can make text this many times longer, because a placeholder is longer than the
/// shortest secret.
const MAX_GROWTH_FACTOR: usize = 8;

/// Reserves memory for the output of one redaction step.
pub(crate) struct RedactionBuffer {
    /// A step may redact this many bytes of input.
    pub(crate) max_input_bytes: usize,
    _reservation: Option<Buffer>,
}

impl RedactionBuffer {
    /// Reserves a relay buffer. If the pool is empty, the steps are made small enough to need none.
    pub(crate) fn reserve(buffers: &BufferPool) -> Self {
        let reservation = buffers.relay();
        let output_bytes = reservation
            .as_ref()
            .map_or(BufferPool::UNPOOLED_BYTES, |buffer| buffer.len());
        Self {
            max_input_bytes: output_bytes / MAX_GROWTH_FACTOR,
            _reservation: reservation,
        }
    }
}

/// Redacts secrets from the head, the body and the trailers of a response.
pub(crate) struct RedactFilter<'a> {
    redactor: Redactor,
    buffers: &'a BufferPool,
    /// The reservation for the decompressor's state, if the body is compressed.
    _inflater_reservation: Option<Permit>,
}

impl<'a> RedactFilter<'a> {
    pub(crate) fn new(redactor: Redactor, buffers: &'a BufferPool) -> Self {
        Self {
            redactor,
            buffers,
            _inflater_reservation: None,
        }
    }

    fn redact_head(&mut self, head: &Response) -> Result<Response, ErrorKind> {
        let redacted = self.redactor.redact_head(head)?;
        if self.redactor.inflates() {
            let reservation = self
                .buffers
                .reserve(Redactor::INFLATER_BYTES)
                .map_err(ErrorKind::Overloaded)?;
            self._inflater_reservation = Some(reservation);
        }
        Ok(redacted)
    }

    async fn redact_data(
        &mut self,
        mut data: &[u8],
        mut next: FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<(), ErrorKind> {
        let buffer = RedactionBuffer::reserve(self.buffers);
        let mut redacted = Vec::new();
        let mut pacer = Pacer::default();
        loop {
            let limits = self.buffers.limits();
            let has_more = self.redactor.redact_body(
                &mut data,
                buffer.max_input_bytes,
                &mut redacted,
                limits,
            )?;
            next.write(&redacted).await?;
            if !has_more {
                return Ok(());
            }
            pacer.spend(redacted.len()).await;
            redacted.clear();
        }
    }
}

impl<W: ResponseWriter> ResponseFilter<W> for RedactFilter<'_> {
    fn interim<'a>(
        &'a mut self,
        head: &'a Response,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        FilterStep::handle(async move { next.interim(&self.redact_head(head)?).await })
    }

    fn head<'a>(
        &'a mut self,
        head: &'a Response,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        FilterStep::handle(async move { next.head(&self.redact_head(head)?).await })
    }

    fn data<'a>(&'a mut self, data: &'a [u8], next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        if self.redactor.redacts_body() {
            FilterStep::handle(self.redact_data(data, next))
        } else {
            FilterStep::Pass
        }
    }

    fn finish<'a>(
        &'a mut self,
        trailers: Option<&'a Fields>,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        // The redactor withholds bytes that could be the start of a secret. They can be sent now.
        let mut withheld = Vec::new();
        if let Err(error) = self.redactor.finish(&mut withheld) {
            return FilterStep::Fail(error.into());
        }
        if withheld.is_empty() && trailers.is_none() {
            return FilterStep::Pass;
        }
        let trailers = trailers.map(|trailers| self.redactor.redact_fields(trailers));
        FilterStep::handle(async move {
            next.write(&withheld).await?;
            next.finish(trailers.as_ref()).await
        })
    }
}

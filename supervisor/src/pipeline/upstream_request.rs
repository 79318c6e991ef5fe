//! This module defines the copy of a request into which credentials are injected, and access to the
//! request's body.

use weir_credentials::Redactor;
use weir_l7::Authority;
use weir_l7::http::{Framing, Request};
use weir_limits::credentials::HELD;
use weir_limits::{BufferPool, Limit, Permit};
use weir_net::Destination;

use crate::body::{BodyLimit, BufferedBody, RequestBody, ResponseWriter};
use crate::error::ErrorKind;
use crate::resources::Resources;
use crate::upstream::connections::{UpstreamConnections, UpstreamTarget};

/// The request that is sent upstream in place of the client's. It may contain secrets, so it is
/// never shown or recorded.
pub(super) struct UpstreamRequest {
    pub(super) head: Request,
    /// This removes the injected secrets from the response.
    pub(super) redactor: Option<Redactor>,
    /// This is set for a request to inference.local, which goes to a model and not to the client's
    /// destination.
    pub(super) model: Option<ModelCall>,
    /// The reservation for this second head, and for the bytes that the redactor withholds.
    _reservation: Permit,
}

/// The model endpoint to which one request to inference.local is sent.
pub(super) struct ModelCall {
    pub(super) authority: Authority,
    pub(super) destination: Destination,
    pub(super) connections: UpstreamConnections,
    pub(super) tls: bool,
    /// Whether the call generates text. Such a call has no total timeout, and runs for as long as
    /// its stream moves.
    pub(super) may_stream: bool,
}

/// Gives access to a request's body, which an earlier step may already have buffered.
pub(super) struct BodyAccess<'a, B, W> {
    pub(super) buffered: &'a mut Option<BufferedBody>,
    pub(super) source: &'a mut B,
    /// The writer is needed to send `100 Continue`.
    pub(super) writer: &'a mut W,
}

impl UpstreamRequest {
    /// Reserves memory for `head`, and for what `redactor` may buffer.
    pub(super) fn new(
        head: Request,
        redactor: Option<Redactor>,
        buffers: &BufferPool,
    ) -> Result<Box<Self>, ErrorKind> {
        let field_bytes: usize = head
            .fields
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        let redactor_bytes = redactor.as_ref().map_or(0, Redactor::max_buffered_bytes);
        let size = head.target.as_str().len() + field_bytes + redactor_bytes;
        let reservation = buffers.reserve(size).map_err(ErrorKind::Overloaded)?;
        Ok(Box::new(Self {
            head,
            redactor,
            model: None,
            _reservation: reservation,
        }))
    }

    /// Updates the head to describe the body, which may have been buffered or rewritten since
    /// `original` was copied.
    pub(super) fn update_framing(&mut self, original: &Request, buffered: Option<&BufferedBody>) {
        self.head.expects_continue = original.expects_continue;
        self.head.framing = match (original.framing, buffered) {
            (Framing::Length(_), Some(buffered)) => Framing::Length(buffered.bytes.len() as u64),
            (framing, _) => framing,
        };
    }
}

impl ModelCall {
    pub(super) fn target(&self) -> UpstreamTarget<'_> {
        UpstreamTarget {
            authority: &self.authority,
            destination: &self.destination,
            connections: &self.connections,
            tls: self.tls,
        }
    }
}

impl<B: RequestBody, W: ResponseWriter> BodyAccess<'_, B, W> {
    /// Returns the whole body, or `None` if the request has none. A body that is larger than
    /// `limit` is an error.
    ///
    /// Memory is reserved only if no earlier step has buffered the body.
    pub(super) async fn buffer(
        &mut self,
        resources: &Resources,
        request: &mut Request,
        limit: Limit,
    ) -> Result<Option<&mut BufferedBody>, ErrorKind> {
        if let Some(buffered) = &*self.buffered {
            resources
                .limits
                .check(limit, buffered.bytes.len())
                .map_err(ErrorKind::client)?;
        } else if !request.framing.is_empty() {
            let limit = BodyLimit::new(limit, &resources.limits);
            let buffered = BufferedBody::read_request(
                resources,
                HELD,
                limit,
                request,
                self.source,
                self.writer,
            )
            .await?;
            *self.buffered = Some(buffered);
        }
        Ok(self.buffered.as_mut())
    }
}

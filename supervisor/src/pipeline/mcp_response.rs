//! This module handles the denial of an MCP client's response to a request from the server, such as
//! one for sampling.
//!
//! If such a response were only rejected, the server would wait for it forever, and so would the
//! client's own call. A JSON-RPC error with the same `id` is therefore sent to the server in its
//! place.

use serde_json::json;
use weir_l7::http::{Framing, Request};
use weir_l7::mcp::ResponseIdScanner;
use weir_limits::bodies::{BODY_IDLE, BODY_TOTAL};
use weir_limits::rpc::OVERSIZE_WAIT;
use weir_limits::{Deadline, Limits};

use crate::body::{BodyFrame, BodySource, Pacer, RequestBody};
use crate::error::{ProxyError, StreamError};
use crate::report::error_response::RPC_DENIED;

/// A request body that is scanned for a JSON-RPC response id as it is read, and that can be
/// replaced once it has ended.
pub(super) struct ScannedBody<'a, B> {
    inner: &'a mut B,
    limits: &'a Limits,
    /// This is `None` if the body is not for an MCP server.
    scanner: Option<ResponseIdScanner>,
    has_started: bool,
    replacement: Option<Replacement>,
}

struct Replacement {
    text: String,
    was_read: bool,
}

impl<'a, B: RequestBody> ScannedBody<'a, B> {
    pub(super) fn new(inner: &'a mut B, is_mcp: bool, limits: &'a Limits) -> Self {
        let scanner = if is_mcp {
            Some(ResponseIdScanner::default())
        } else {
            None
        };
        Self {
            inner,
            limits,
            scanner,
            has_started: false,
            replacement: None,
        }
    }

    /// If the body is a JSON-RPC response, replaces it with one that reports `error`, and returns
    /// true.
    pub(super) async fn replace_with_error(
        &mut self,
        request: &mut Request,
        error: &ProxyError,
    ) -> bool {
        let is_denied_or_too_large = matches!(error.class().status, 403 | 413);
        // A client that is still waiting for `100 Continue` will not send its body.
        if !is_denied_or_too_large || request.expects_continue {
            return false;
        }
        let Some(id) = self.read_response_id().await else {
            return false;
        };

        let message = format!("weir denied the client's response: {}", error.kind);
        let rpc_error = json!({ "code": RPC_DENIED, "message": message });
        let text = format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{rpc_error}}}"#);
        request.framing = Framing::Length(text.len() as u64);
        self.replacement = Some(Replacement {
            text,
            was_read: false,
        });
        true
    }

    /// Reads and discards the rest of the body for as long as it may be a response, because the
    /// `id` may come last.
    async fn read_response_id(&mut self) -> Option<String> {
        let limits = self.limits;
        let body_deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        let mut pacer = Pacer::default();
        while self.scanner.as_ref()?.may_be_response() {
            // A body that was rejected for its declared length may never start, so the first wait
            // is short.
            let deadline = if self.has_started {
                body_deadline
            } else {
                Deadline::idle(limits, OVERSIZE_WAIT)
            };
            match self.try_next().ok()? {
                Some(BodyFrame::Data(data)) => pacer.spend(data.len()).await,
                Some(BodyFrame::End(_)) => {
                    return self.scanner.as_ref()?.id(limits).map(str::to_owned);
                }
                None => deadline.run(self.inner.readable()).await.ok()?.ok()?,
            }
        }
        None
    }
}

impl<B: RequestBody> BodySource for ScannedBody<'_, B> {
    fn try_next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        if let Some(replacement) = &mut self.replacement {
            if replacement.was_read {
                return Ok(Some(BodyFrame::End(None)));
            }
            replacement.was_read = true;
            return Ok(Some(BodyFrame::Data(replacement.text.as_bytes())));
        }

        let frame = self.inner.try_next()?;
        if let (Some(scanner), Some(BodyFrame::Data(data))) = (&mut self.scanner, &frame) {
            scanner.push(data, self.limits);
            self.has_started = true;
        }
        Ok(frame)
    }

    async fn readable(&mut self) -> Result<(), StreamError> {
        self.inner.readable().await
    }
}

impl<B: RequestBody> RequestBody for ScannedBody<'_, B> {
    async fn client_closed(&mut self) -> Result<(), StreamError> {
        self.inner.client_closed().await
    }

    fn chunk_count(&self) -> usize {
        self.inner.chunk_count()
    }

    fn is_buffered(&self) -> bool {
        self.inner.is_buffered()
    }

    fn release(&mut self) {
        self.inner.release();
    }
}

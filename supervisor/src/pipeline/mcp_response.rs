//! An MCP client's response to a request of the server's, such as one for sampling.
//!
//! If such a response were only refused, the server would wait for it for ever, and so would the client's own call.
//! So a JSON-RPC error with the same `id` goes to the server in its place.

use serde_json::json;
use weir_l7::http::Framing;
use weir_l7::mcp::ResponseIdScanner;
use weir_limits::bodies::{BODY_IDLE, BODY_TOTAL};
use weir_limits::rpc::OVERSIZE_WAIT;
use weir_limits::{Deadline, Limits};

use super::{Checks, Cleared, Exchange};
use crate::answer::DENIED;
use crate::body::{BodyFrame, BodySource, RequestBody, ResponseWriter};
use crate::held::Pacer;
use crate::refusal::{ProxyError, StreamError};

/// A request's body, which is scanned as it is read, and which can be replaced once it has ended.
pub(super) struct Watched<'a, U> {
    upload: &'a mut U,
    limits: &'a Limits,
    /// Set if the body is for an MCP server.
    scanner: Option<ResponseIdScanner>,
    has_begun: bool,
    replacement: Option<Replacement>,
}

struct Replacement {
    text: String,
    is_given: bool,
}

impl Exchange<'_> {
    /// If `refusal` is of a response, clears an error to go in its place. The error has to pass the same checks.
    pub(super) async fn replace_response(
        &mut self,
        refusal: ProxyError,
        checks: Checks<'_>,
        body: &mut Watched<'_, impl RequestBody>,
        reply: &mut impl ResponseWriter,
    ) -> Result<Cleared, ProxyError> {
        // A client that has yet to be asked for its body will not send it.
        if !matches!(refusal.cause.class().status, 403 | 413) || self.request.expects_continue {
            return Err(refusal);
        }
        let Some(id) = body.response_id().await else { return Err(refusal) };
        let message = format!("weir denied the client's response: {}", refusal.cause);
        let error = json!({ "code": DENIED, "message": message });
        let text = format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#);
        self.request.framing = Framing::Length(text.len() as u64);
        body.replacement = Some(Replacement { text, is_given: false });
        let Ok(cleared) = self.check_body(checks, body, reply).await else { return Err(refusal) };
        self.session.shared.refused(&self.attempt(), &refusal);
        Ok(cleared)
    }
}

impl<'a, U: RequestBody> Watched<'a, U> {
    pub(super) fn new(upload: &'a mut U, may_be_response: bool, limits: &'a Limits) -> Self {
        let scanner = may_be_response.then(ResponseIdScanner::default);
        Self { upload, limits, scanner, has_begun: false, replacement: None }
    }

    /// Reads and drops the rest of the body, for as long as it may be a response. The `id` may come last.
    async fn response_id(&mut self) -> Option<String> {
        let (limits, mut pacer) = (self.limits, Pacer::default());
        let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        while self.scanner.as_ref()?.may_be_response() {
            let wait = if self.has_begun { deadline } else { Deadline::idle(limits, OVERSIZE_WAIT) };
            match self.next().ok()? {
                Some(BodyFrame::Data(data)) => pacer.spend(data.len()).await,
                Some(BodyFrame::End(_)) => return self.scanner.as_ref()?.id(limits).map(str::to_owned),
                None => wait.run(self.upload.more()).await.ok()?.ok()?,
            }
        }
        None
    }
}

impl<U: RequestBody> BodySource for Watched<'_, U> {
    fn next(&mut self) -> Result<Option<BodyFrame<'_>>, StreamError> {
        if let Some(Replacement { text, is_given }) = &mut self.replacement {
            let was_given = std::mem::replace(is_given, true);
            return Ok(Some(if was_given { BodyFrame::End(None) } else { BodyFrame::Data(text.as_bytes()) }));
        }
        let frame = self.upload.next()?;
        if let (Some(scanner), Some(BodyFrame::Data(data))) = (&mut self.scanner, &frame) {
            scanner.push(data, self.limits);
            self.has_begun = true;
        }
        Ok(frame)
    }

    async fn more(&mut self) -> Result<(), StreamError> {
        self.upload.more().await
    }
}

impl<U: RequestBody> RequestBody for Watched<'_, U> {
    async fn departure(&mut self) -> Result<(), StreamError> {
        self.upload.departure().await
    }

    fn chunks(&self) -> usize {
        self.upload.chunks()
    }

    fn is_held(&self) -> bool {
        self.upload.is_held()
    }

    fn release(&mut self) {
        self.upload.release();
    }
}

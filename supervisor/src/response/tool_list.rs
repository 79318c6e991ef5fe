//! This response filter removes the tools that the policy does not allow from an MCP server's tool
//! lists.

use std::sync::Arc;

use weir_l7::http::{Fields, Framing, Method, Request, Response};
use weir_l7::mcp::{ReplyChunk, ToolListSplitter, filter_reply, filter_tool_list};
use weir_l7::{ContentError, Target, json};
use weir_limits::bodies::{BODY_FORWARD, BODY_IDLE, BODY_TOTAL, INSPECTED};
use weir_limits::rpc::TOOL_LIST_BYTES;
use weir_limits::{Deadline, Reservation};
use weir_policy::Grant;

use super::filter::{FilterChain, FilterFuture, FilterStep, ResponseFilter};
use super::sse_sessions::{SseInbox, SseSessions};
use crate::body::{BodyLimit, BodySink, ResponseWriter};
use crate::error::{ErrorKind, ProxyError};
use crate::resources::Resources;
use crate::routing::route::{Route, RouteBasis};
use crate::routing::session::ClientSession;

/// Filters the tool lists in one response.
///
/// A JSON response is buffered whole, together with its head, so that it can still be rejected. In
/// an event stream only a tool list is buffered, and only while it arrives. The filter also inserts
/// the events that [`SseSessions`] queues.
pub(crate) struct ToolListFilter<'a> {
    session: &'a ClientSession,
    route: &'a Arc<Route>,
    /// The method and target of the request select the endpoint whose rules apply.
    method: Method,
    target: Target,
    format: BodyFormat,
    inbox: SseInbox<'a>,
    list: Option<PartialList<'a>>,
}

enum BodyFormat {
    /// The body has no tool list, or its list has already been sent, so it passes unchanged.
    Unfiltered,
    /// The body is one JSON document. This is its head, which has not been sent yet.
    Json(Response),
    EventStream(ToolListSplitter),
}

/// A tool list, or a whole JSON response, that is being buffered.
struct PartialList<'a> {
    bytes: Vec<u8>,
    reservation: Reservation,
    deadline: Deadline<'a>,
}

impl<'a> ToolListFilter<'a> {
    pub(crate) fn new(
        session: &'a ClientSession,
        route: &'a Arc<Route>,
        request: &Request,
        sse_sessions: &'a SseSessions,
    ) -> Self {
        Self {
            session,
            route,
            method: request.method.clone(),
            target: request.target.clone(),
            format: BodyFormat::Unfiltered,
            inbox: sse_sessions.inbox(&route.authority),
            list: None,
        }
    }

    /// Passes on the parts of an event stream that are outside tool lists, and buffers and filters
    /// each list.
    async fn filter_events(
        &mut self,
        mut data: &[u8],
        mut next: FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<(), ErrorKind> {
        self.inbox.observe(data, self.session.limits());
        while let BodyFormat::EventStream(splitter) = &mut self.format {
            match splitter
                .next_chunk(&mut data)
                .map_err(ErrorKind::ToolList)?
            {
                None => break,
                Some(ReplyChunk::Other(bytes)) => next.write(bytes).await?,
                Some(ReplyChunk::List { part, is_last }) => {
                    if self.list.is_none() {
                        // Earlier events must not be delayed while this list waits for memory.
                        next.flush().await?;
                    }
                    self.buffer(part, Framing::Chunked).await?;
                    if is_last {
                        self.send_list(&mut next).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Appends to the buffered list. The first call reserves memory for a list with this `framing`.
    async fn buffer(&mut self, part: &[u8], framing: Framing) -> Result<(), ErrorKind> {
        let Resources { limits, pools, .. } = self.session.resources();
        let too_large = |exceeded| ErrorKind::ToolList(ContentError::Limit(exceeded));
        let limit = BodyLimit::new(TOOL_LIST_BYTES, limits);
        let list = match &mut self.list {
            Some(list) => list,
            slot @ None => {
                let size = limit.bytes_to_reserve(framing, limits).map_err(too_large)?;
                let reservation = pools
                    .body_for(&self.route.authority.host, INSPECTED, size)
                    .await;
                slot.insert(PartialList {
                    reservation: reservation.map_err(ErrorKind::Overloaded)?,
                    bytes: Vec::with_capacity(size),
                    deadline: Deadline::new(limits, BODY_IDLE, BODY_TOTAL),
                })
            }
        };

        // A reload may have raised the limit since the memory was reserved.
        let max_bytes = limit.max_bytes.min(list.bytes.capacity() as u64);
        limits
            .check_within(
                limit.limit,
                (list.bytes.len() + part.len()) as u64,
                max_bytes,
            )
            .map_err(too_large)?;
        list.bytes.extend_from_slice(part);
        Ok(())
    }

    /// Filters the buffered list and sends it, preceded by the head if that was withheld.
    async fn send_list(
        &mut self,
        next: &mut FilterChain<'_, '_, impl ResponseWriter>,
    ) -> Result<(), ErrorKind> {
        let Resources { limits, pools, .. } = self.session.resources();
        let grant = current_grant(self.session, self.route)
            .await
            .map_err(|error| error.kind)?;
        let is_websocket_upgrade = false;
        let inspection = grant
            .evaluate_request(self.method.as_str(), &self.target, is_websocket_upgrade)
            .inspection;
        let (bytes, reservation) = match self.list.take() {
            Some(list) => (list.bytes, Some(list.reservation)),
            None => (Vec::new(), None),
        };

        // Besides the parser's own memory, filtering makes a copy of the list and one of the
        // response around it.
        let length = bytes.len();
        let scratch_bytes = json::scratch_bytes(length) + 2 * length;
        let is_whole_response = matches!(self.format, BodyFormat::Json(_));
        let job_limits = limits.clone();
        let job = move || {
            let is_allowed = |tool: &str| {
                inspection
                    .as_ref()
                    .is_none_or(|rules| grant.may_call_tool(rules, tool))
            };
            let filter = if is_whole_response {
                filter_reply
            } else {
                filter_tool_list
            };
            (filter(&bytes, is_allowed, &job_limits), reservation)
        };
        let output = pools
            .compute(&self.route.authority.host, length, scratch_bytes, job)
            .await;
        let (filtered, mut reservation) = output.map_err(ErrorKind::Overloaded)?;
        let filtered = filtered.map_err(ErrorKind::ToolList)?;
        if let Some(reservation) = &mut reservation {
            reservation.shrink_to(filtered.capacity());
        }

        if let BodyFormat::Json(head) = &mut self.format {
            head.framing = Framing::Length(filtered.len() as u64);
            next.head(head).await?;
            self.format = BodyFormat::Unfiltered;
        }
        Deadline::total(limits, BODY_FORWARD)
            .run(next.write(&filtered))
            .await
            .map_err(ErrorKind::client)?
    }
}

impl<W: ResponseWriter> ResponseFilter<W> for ToolListFilter<'_> {
    fn head<'a>(
        &'a mut self,
        head: &'a Response,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        let media_type = head.fields.media_type();
        let is_event_stream = media_type.eq_ignore_ascii_case(b"text/event-stream");
        let is_json = media_type.eq_ignore_ascii_case(b"application/json");
        let is_success = (200..300).contains(&head.status);
        if !is_success || head.framing.is_empty() || !(is_event_stream || is_json) {
            return FilterStep::Pass;
        }
        if head
            .fields
            .list("content-encoding")
            .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
        {
            return FilterStep::Fail(ErrorKind::ToolList(ContentError::Encoding));
        }

        // Filtering changes the body's length.
        let mut head = head.clone();
        head.fields.remove("content-length");
        FilterStep::handle(async move {
            if is_json {
                self.format = BodyFormat::Json(head);
                return Ok(());
            }
            if let Framing::Length(_) = head.framing {
                head.framing = Framing::Chunked;
            }
            self.format = BodyFormat::EventStream(ToolListSplitter::for_event_stream());
            next.head(&head).await
        })
    }

    fn data<'a>(&'a mut self, data: &'a [u8], next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        match self.format {
            BodyFormat::Unfiltered => FilterStep::Pass,
            BodyFormat::Json(Response { framing, .. }) => {
                FilterStep::handle(self.buffer(data, framing))
            }
            BodyFormat::EventStream(_) => FilterStep::handle(self.filter_events(data, next)),
        }
    }

    fn flush<'a>(&'a mut self, mut next: FilterChain<'a, '_, W>) -> FilterStep<'a> {
        let can_insert = matches!(&self.format, BodyFormat::EventStream(splitter) if splitter.is_between_events());
        if !(can_insert && self.inbox.has_events()) {
            return FilterStep::Pass;
        }
        FilterStep::handle(async move {
            while let Some(event) = self.inbox.try_take() {
                next.write(event.text.as_bytes()).await?;
            }
            next.flush().await
        })
    }

    fn finish<'a>(
        &'a mut self,
        trailers: Option<&'a Fields>,
        mut next: FilterChain<'a, '_, W>,
    ) -> FilterStep<'a> {
        match &self.format {
            BodyFormat::Unfiltered => FilterStep::Pass,
            BodyFormat::EventStream(splitter) => match splitter.finish() {
                Ok(()) => FilterStep::Pass,
                Err(error) => FilterStep::Fail(ErrorKind::ToolList(error)),
            },
            BodyFormat::Json(_) => FilterStep::handle(async move {
                self.send_list(&mut next).await?;
                next.finish(trailers).await
            }),
        }
    }

    /// Waits for an event to insert, and times out a list that is slow to arrive.
    fn idle(&mut self) -> Option<FilterFuture<'_>> {
        if let Some(list) = &self.list {
            let deadline = list.deadline;
            let event_arrived = self.inbox.event_arrived();
            return Some(Box::pin(async move {
                deadline
                    .run(event_arrived)
                    .await
                    .map_err(ErrorKind::upstream)
            }));
        }
        if !self.inbox.is_registered() {
            return None;
        }
        Some(Box::pin(async move {
            self.inbox.event_arrived().await;
            Ok(())
        }))
    }
}

/// Returns the policy's rules under which a tool call on this route would be evaluated now.
///
/// An event stream outlives reloads, and `--learn` or `--ask` may allow a tool that has no rule.
async fn current_grant(session: &ClientSession, route: &Arc<Route>) -> Result<Grant, ProxyError> {
    match session.router().advisor_mode(&route.authority) {
        Some(mode) => {
            session
                .grant(&route.authority, RouteBasis::Advisor(mode))
                .await
        }
        None => Ok(session.snapshot(route).await?.route.grant.clone()),
    }
}

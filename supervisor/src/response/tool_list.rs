//! Keeping the tools that may not be called out of an MCP server's lists.

use std::future::pending;
use std::sync::Arc;

use tokio::sync::watch;
use weir_l7::http::{Fields, Framing, Method, Request, Response};
use weir_l7::mcp::{ReplyChunk, ToolListSplitter, filter_reply, filter_tool_list};
use weir_l7::{ContentError, Target, json};
use weir_limits::bodies::{BODY_FORWARD, BODY_IDLE, BODY_TOTAL, INSPECTED};
use weir_limits::rpc::TOOL_LIST_BYTES;
use weir_limits::{Deadline, Limits, Reservation};
use weir_policy::Grant;

use crate::body::{BodySink, ResponseWriter};
use crate::held::BodyLimit;
use crate::mailboxes::Mailbox;
use crate::refusal::{ErrorKind, ProxyError, StreamError};
use crate::route::Route;
use crate::{ClientSession, Shared};

/// A reply that passes through a filter, if it has one.
pub(crate) struct Listing<'a, R> {
    reply: &'a mut R,
    filter: Option<Box<Filter<'a>>>,
}

/// Holds a JSON reply whole, with its head, so that it can still be refused. Of a stream of events it holds only
/// a list, and only while that arrives.
pub(crate) struct Filter<'a> {
    shared: &'a Shared,
    session: &'a ClientSession,
    route: &'a Arc<Route>,
    asked: (Method, Target),
    form: Form,
    mailbox: Mailbox<'a>,
    held: Option<(Vec<u8>, Reservation)>,
    /// The number of the list that is being read, sent anew with each part of it.
    reading: watch::Sender<Option<u64>>,
    lists: u64,
    /// Why the filter stopped the reply. A sink's own error could only blame the client.
    failure: Option<ErrorKind>,
}

enum Form {
    Other,
    /// The head, until it is sent.
    Json(Response),
    Events(ToolListSplitter),
}

impl<'a, R> Listing<'a, R> {
    pub(crate) fn new(reply: &'a mut R, filter: Option<Box<Filter<'a>>>) -> Self {
        Self { reply, filter }
    }

    /// Ends once a list has been too long in coming. It is run beside the relay, since a sink cannot time its source.
    pub(crate) fn overdue(&self) -> impl Future<Output = ErrorKind> + use<'a, R> {
        let timer =
            self.filter.as_ref().map(|filter| Box::pin(time(filter.reading.subscribe(), &filter.shared.limits)));
        async {
            match timer {
                Some(timer) => timer.await,
                None => pending().await,
            }
        }
    }

    /// The real cause of a relay's failure. If the head was held back, the client has no `status` yet.
    pub(crate) fn blame(self, cause: ErrorKind, status: &mut Option<u16>) -> ErrorKind {
        let Some(filter) = self.filter else { return cause };
        status.take_if(|_| matches!(filter.form, Form::Json(_)));
        filter.failure.unwrap_or(cause)
    }
}

async fn time(mut reading: watch::Receiver<Option<u64>>, limits: &Limits) -> ErrorKind {
    while let Ok(list) = reading.wait_for(Option::is_some).await.map(|list| *list) {
        let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
        while *reading.borrow_and_update() == list {
            match deadline.run(reading.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => return pending().await,
                Err(late) => return ErrorKind::Upstream(late.into()),
            }
        }
    }
    pending().await
}

impl<R: ResponseWriter> ResponseWriter for Listing<'_, R> {
    async fn interim(&mut self, response: &Response) -> Result<(), StreamError> {
        self.reply.interim(response).await
    }

    async fn probe(&mut self) -> Result<(), StreamError> {
        self.reply.probe().await
    }

    fn head(&mut self, response: &Response) -> Result<(), StreamError> {
        let Some(filter) = &mut self.filter else { return self.reply.head(response) };
        let is = |name: &str| response.fields.media_type().eq_ignore_ascii_case(name.as_bytes());
        let events = is("text/event-stream");
        if !(200..300).contains(&response.status) || response.framing.is_empty() || !(events || is("application/json"))
        {
            return self.reply.head(response);
        }
        if response.fields.list("content-encoding").any(|coding| !coding.eq_ignore_ascii_case(b"identity")) {
            return Err(filter.fail(ErrorKind::ToolList(ContentError::Encoding)));
        }
        let mut head = response.clone();
        head.fields.remove("content-length");
        if !events {
            filter.form = Form::Json(head);
            return Ok(());
        }
        if let Framing::Length(_) = head.framing {
            head.framing = Framing::Chunked;
        }
        filter.form = Form::Events(ToolListSplitter::for_event_stream());
        self.reply.head(&head)
    }
}

impl<R: ResponseWriter> BodySink for Listing<'_, R> {
    async fn data(&mut self, data: &[u8]) -> Result<(), StreamError> {
        let Some(filter) = &mut self.filter else { return self.reply.data(data).await };
        Box::pin(filter.data(data, self.reply)).await.map_err(|cause| filter.fail(cause))
    }

    async fn flush(&mut self) -> Result<(), StreamError> {
        match self.filter.as_deref_mut() {
            Some(Filter { form: Form::Json(_), .. }) => return Ok(()),
            Some(Filter { form: Form::Events(lists), mailbox, .. }) if lists.is_between_events() => {
                while let Some((event, _room)) = mailbox.take() {
                    self.reply.data(event.as_bytes()).await?;
                }
            }
            _ => {}
        }
        self.reply.flush().await
    }

    async fn interjection(&mut self) {
        match &mut self.filter {
            Some(filter) => filter.mailbox.arrival().await,
            None => pending().await,
        }
    }

    async fn end(&mut self, trailers: Option<Fields>) -> Result<(), StreamError> {
        if let Some(filter) = &mut self.filter {
            Box::pin(filter.end(self.reply)).await.map_err(|cause| filter.fail(cause))?;
        }
        self.reply.end(trailers).await
    }
}

impl<'a> Filter<'a> {
    pub(crate) fn new(session: &'a ClientSession, route: &'a Arc<Route>, request: &Request) -> Box<Self> {
        let shared = &*session.shared;
        let (mailbox, reading) = (shared.mailboxes.open(&route.to), watch::Sender::new(None));
        Box::new(Self {
            shared,
            session,
            route,
            asked: (request.method.clone(), request.target.clone()),
            form: Form::Other,
            mailbox,
            held: None,
            reading,
            lists: 0,
            failure: None,
        })
    }

    async fn data(&mut self, mut data: &[u8], reply: &mut impl ResponseWriter) -> Result<(), ErrorKind> {
        if matches!(self.form, Form::Events(_)) {
            self.mailbox.watch(data, &self.shared.limits);
        }
        loop {
            let piece = match &mut self.form {
                Form::Other => return reply.data(data).await.map_err(ErrorKind::Client),
                Form::Json(Response { framing, .. }) => {
                    let framing = *framing;
                    return self.hold(data, framing).await;
                }
                Form::Events(lists) => lists.next_chunk(&mut data).map_err(ErrorKind::ToolList)?,
            };
            match piece {
                None => return Ok(()),
                Some(ReplyChunk::Other(bytes)) => reply.data(bytes).await.map_err(ErrorKind::Client)?,
                Some(ReplyChunk::List { part, is_last: ends }) => {
                    if self.held.is_none() {
                        // The events before this one do not wait with it for room.
                        reply.flush().await.map_err(ErrorKind::Client)?;
                    }
                    self.hold(part, Framing::Chunked).await?;
                    if ends {
                        self.release(reply).await?;
                    }
                }
            }
        }
    }

    async fn end(&mut self, reply: &mut impl ResponseWriter) -> Result<(), ErrorKind> {
        match &self.form {
            Form::Other => Ok(()),
            Form::Json(_) => self.release(reply).await,
            Form::Events(lists) => lists.finish().map_err(ErrorKind::ToolList),
        }
    }

    async fn hold(&mut self, part: &[u8], framing: Framing) -> Result<(), ErrorKind> {
        let Shared { limits, pools, .. } = self.shared;
        let oversize = |exceeded| ErrorKind::ToolList(ContentError::Limit(exceeded));
        let bound = BodyLimit { limit: TOOL_LIST_BYTES, bytes: limits.get(TOOL_LIST_BYTES) };
        let (bytes, _) = match &mut self.held {
            Some(held) => held,
            empty => {
                let size = bound.room(framing, limits).map_err(oversize)?;
                let room = pools.body_for(&self.route.to.host, INSPECTED, size).await.map_err(ErrorKind::Overloaded)?;
                self.lists += 1;
                empty.insert((Vec::with_capacity(size), room))
            }
        };
        let most = bound.bytes.min(bytes.capacity() as u64);
        limits.check_within(bound.limit, (bytes.len() + part.len()) as u64, most).map_err(oversize)?;
        bytes.extend_from_slice(part);
        self.reading.send_replace(Some(self.lists));
        Ok(())
    }

    /// Filters what is held and sends it.
    async fn release(&mut self, reply: &mut impl ResponseWriter) -> Result<(), ErrorKind> {
        let Shared { limits, pools, .. } = self.shared;
        self.reading.send_replace(None);
        let grant = self.grant().await.map_err(|refusal| refusal.cause)?;
        let inspection = grant.evaluate_request(self.asked.0.as_str(), &self.asked.1, false).inspection;
        let (bytes, room) = self.held.take().unzip();
        let bytes = bytes.unwrap_or_default();
        // Beside the parser's own, a copy of the list and one of the reply around it.
        let (length, scratch) = (bytes.len(), json::scratch_bytes(bytes.len()) + 2 * bytes.len());
        let (is_json, bounds) = (matches!(self.form, Form::Json(_)), limits.clone());
        let work = move || {
            let offers =
                |tool: &str| inspection.as_ref().is_none_or(|inspection| grant.may_call_tool(inspection, tool));
            let filter = if is_json { filter_reply } else { filter_tool_list };
            (filter(&bytes, offers, &bounds), room)
        };
        let done = pools.compute(&self.route.to.host, length, scratch, work).await;
        let (filtered, mut room) = done.map_err(ErrorKind::Overloaded)?;
        let filtered = filtered.map_err(ErrorKind::ToolList)?;
        room.iter_mut().for_each(|room| room.shrink_to(filtered.capacity()));

        if let Form::Json(head) = &mut self.form {
            head.framing = Framing::Length(filtered.len() as u64);
            reply.head(head).map_err(ErrorKind::Client)?;
            self.form = Form::Other;
        }
        let sent = Deadline::total(limits, BODY_FORWARD).run(reply.data(&filtered)).await;
        sent.map_err(StreamError::from).flatten().map_err(ErrorKind::Client)
    }

    /// What would judge a call now. A stream outlives reloads, and `--learn` or `--ask` may let through what has no rule.
    async fn grant(&mut self) -> Result<Grant, ProxyError> {
        match self.shared.mode_for(&self.route.to) {
            Some(mode) => self.session.grant(&self.route.to, Some(mode)).await,
            None => Ok(self.session.renew(self.route).await?.grant.clone()),
        }
    }

    fn fail(&mut self, cause: ErrorKind) -> StreamError {
        self.failure = Some(cause);
        StreamError::Unanswered
    }
}

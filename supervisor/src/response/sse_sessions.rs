//! This module delivers errors to clients of MCP's legacy HTTP+SSE transport, which read every
//! response from one stream.
//!
//! Such a stream starts with an `endpoint` event, which names the URL that the client posts its
//! calls to. When a post to that URL is denied, the JSON-RPC error is queued here, and the tool
//! list filter inserts it into the stream.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::mpsc;
use weir_l7::{Authority, Target};
use weir_limits::rpc::{ENDPOINT_EVENT_BYTES, UNDELIVERED_ERRORS};
use weir_limits::{BufferPool, Limits, Permit, lock};

/// Maps each open HTTP+SSE session to the queue of events for its stream.
#[derive(Default)]
pub(crate) struct SseSessions(Mutex<HashMap<SessionKey, mpsc::Sender<PendingEvent>>>);

#[derive(PartialEq, Eq, Hash)]
struct SessionKey {
    authority: Authority,
    session_id: Box<str>,
}

/// A complete server-sent event that is waiting to be written, together with its reservation in
/// `memory.streams`.
pub(super) struct PendingEvent {
    pub(super) text: String,
    _reservation: Permit,
}

/// Receives the events that are waiting to be written to one SSE stream.
pub(super) struct SseInbox<'a> {
    sessions: &'a SseSessions,
    authority: &'a Authority,
    /// The start of the stream is collected here until its first event is complete.
    stream_start: Option<Vec<u8>>,
    /// This is set once the stream has named its URL.
    receiver: Option<mpsc::Receiver<PendingEvent>>,
    /// This event has been taken from the queue, and is waiting for a gap between the stream's own
    /// events.
    next_event: Option<PendingEvent>,
}

impl SseSessions {
    /// Creates the inbox for a response from `authority`. It receives nothing unless the response
    /// names a session.
    pub(super) fn inbox<'a>(&'a self, authority: &'a Authority) -> SseInbox<'a> {
        SseInbox {
            sessions: self,
            authority,
            stream_start: Some(Vec::new()),
            receiver: None,
            next_event: None,
        }
    }

    /// Queues each message for the stream that named `target` as its URL, if there is one.
    ///
    /// Messages are dropped when the queue is full or there is no memory for them.
    pub(crate) fn deliver(
        &self,
        authority: &Authority,
        target: &Target,
        messages: impl Iterator<Item = String>,
        buffers: &BufferPool,
    ) {
        let key = SessionKey::new(authority, target.as_str());
        let Some(sender) = lock(&self.0).get(&key).cloned() else {
            return;
        };
        for message in messages {
            let text = format!("event: message\ndata: {message}\n\n");
            let Ok(reservation) = buffers.reserve(text.len()) else {
                return;
            };
            if sender
                .try_send(PendingEvent {
                    text,
                    _reservation: reservation,
                })
                .is_err()
            {
                buffers.limits().hit(UNDELIVERED_ERRORS);
                return;
            }
        }
    }
}

impl SessionKey {
    /// The URL may be relative or absolute. Either way it ends with the session id, as its query or
    /// its last segment.
    fn new(authority: &Authority, url: &str) -> Self {
        let split = url.split_once('?').or_else(|| url.rsplit_once('/'));
        let session_id = split.map_or(url, |(_, session_id)| session_id);
        Self {
            authority: authority.clone(),
            session_id: session_id.into(),
        }
    }
}

impl SseInbox<'_> {
    /// Looks at the stream's bytes before the client gets them, and registers the session if its
    /// first event names one.
    pub(super) fn observe(&mut self, bytes: &[u8], limits: &Limits) {
        let Some(mut start) = self.stream_start.take() else {
            return;
        };
        let max_bytes = limits.size(ENDPOINT_EVENT_BYTES);
        start.extend(
            bytes
                .iter()
                .filter(|byte| **byte != b'\r')
                .take(max_bytes - start.len()),
        );

        let text = String::from_utf8_lossy(&start);
        let mut complete_events = text
            .split_inclusive("\n\n")
            .filter(|event| event.ends_with("\n\n"));
        let first_with_data =
            complete_events.find_map(|event| Some((event, event_field(event, "data:")?)));
        match first_with_data {
            Some((event, url)) if event_field(event, "event:") == Some("endpoint") => {
                let (sender, receiver) = mpsc::channel(limits.size(UNDELIVERED_ERRORS));
                lock(&self.sessions.0).insert(SessionKey::new(self.authority, url), sender);
                self.receiver = Some(receiver);
            }
            // The first event is still incomplete, so more bytes are collected.
            None if start.len() < max_bytes => self.stream_start = Some(start),
            // The stream is not of the legacy transport, so it is not looked at again.
            _ => {}
        }
    }

    /// Returns whether the stream has named its URL, so that events can be delivered to it.
    pub(super) fn is_registered(&self) -> bool {
        self.receiver.is_some()
    }

    /// Waits for an event to arrive. It never returns if one is already waiting. The future is
    /// cancel safe.
    pub(super) async fn event_arrived(&mut self) {
        if self.next_event.is_none()
            && let Some(receiver) = &mut self.receiver
            && let Some(event) = receiver.recv().await
        {
            self.next_event = Some(event);
            return;
        }
        std::future::pending().await
    }

    pub(super) fn has_events(&self) -> bool {
        self.next_event.is_some()
            || self
                .receiver
                .as_ref()
                .is_some_and(|receiver| !receiver.is_empty())
    }

    /// Takes the next event, if one is waiting.
    pub(super) fn try_take(&mut self) -> Option<PendingEvent> {
        self.next_event
            .take()
            .or_else(|| self.receiver.as_mut()?.try_recv().ok())
    }
}

impl Drop for SseInbox<'_> {
    fn drop(&mut self) {
        if self.is_registered() {
            // Dropping the receiver closes its sender, which is how the entry is found.
            self.receiver = None;
            lock(&self.sessions.0).retain(|_, sender| !sender.is_closed());
        }
    }
}

/// Returns the value of the event's first line that starts with `prefix`.
fn event_field<'a>(event: &'a str, prefix: &str) -> Option<&'a str> {
    event
        .lines()
        .find_map(|line| line.strip_prefix(prefix))
        .map(str::trim)
}

//! Errors for clients of MCP's oldest transport, which read every answer from one stream of events.
//!
//! Such a stream opens by naming the URL to post to. A refused post to that URL is answered on that stream.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::mpsc;
use weir_l7::{Authority, Target};
use weir_limits::rpc::{ENDPOINT_EVENT_BYTES, UNDELIVERED_ERRORS};
use weir_limits::{BufferPool, Limits, Permit};

use crate::lock;

/// A destination, and the part of a URL that tells its sessions apart.
type Address = (Authority, Box<str>);

/// A whole event, and its room in `memory.streams`.
type Letter = (String, Permit);

/// One for each stream that is open.
#[derive(Default)]
pub(crate) struct Mailboxes(Mutex<HashMap<Address, mpsc::Sender<Letter>>>);

/// One stream's. It has an address once the stream has named its URL.
pub(crate) struct Mailbox<'a> {
    all: &'a Mailboxes,
    to: &'a Authority,
    /// The start of the stream, until its first event is whole.
    opening: Option<Vec<u8>>,
    letters: Option<mpsc::Receiver<Letter>>,
    arrived: Option<Letter>,
}

impl Mailboxes {
    pub(crate) fn open<'a>(&'a self, to: &'a Authority) -> Mailbox<'a> {
        Mailbox { all: self, to, opening: Some(Vec::new()), letters: None, arrived: None }
    }

    /// Queues each message for the stream that named `target`, if there is one.
    pub(crate) fn send(
        &self,
        to: &Authority,
        target: &Target,
        messages: impl Iterator<Item = String>,
        pool: &BufferPool,
    ) {
        let Some(mailbox) = lock(&self.0).get(&address(to, target.as_str())).cloned() else { return };
        for event in messages.map(|message| format!("event: message\ndata: {message}\n\n")) {
            let Ok(room) = pool.reserve(event.len()) else { return };
            if mailbox.try_send((event, room)).is_err() {
                pool.limits().hit(UNDELIVERED_ERRORS);
                return;
            }
        }
    }
}

impl Mailbox<'_> {
    /// Is shown the stream's bytes, before the client is.
    pub(crate) fn watch(&mut self, bytes: &[u8], limits: &Limits) {
        let Some(mut opening) = self.opening.take() else { return };
        let most = limits.size(ENDPOINT_EVENT_BYTES);
        opening.extend(bytes.iter().filter(|byte| **byte != b'\r').take(most - opening.len()));
        let text = String::from_utf8_lossy(&opening);
        let mut events = text.split_inclusive("\n\n").filter(|event| event.ends_with("\n\n"));
        match events.find_map(|event| Some((field(event, "event:"), field(event, "data:")?))) {
            Some((Some("endpoint"), url)) => {
                let (sender, letters) = mpsc::channel(limits.size(UNDELIVERED_ERRORS));
                lock(&self.all.0).insert(address(self.to, url), sender);
                self.letters = Some(letters);
            }
            None if opening.len() < most => self.opening = Some(opening),
            _ => {}
        }
    }

    /// Ends when a letter arrives while none waits. Nothing is lost if the wait is dropped.
    pub(crate) async fn arrival(&mut self) {
        if let Some(letters) = self.letters.as_mut().filter(|_| self.arrived.is_none())
            && let Some(letter) = letters.recv().await
        {
            self.arrived = Some(letter);
            return;
        }
        std::future::pending().await
    }

    pub(crate) fn take(&mut self) -> Option<Letter> {
        self.arrived.take().or_else(|| self.letters.as_mut()?.try_recv().ok())
    }
}

impl Drop for Mailbox<'_> {
    fn drop(&mut self) {
        if self.letters.take().is_some() {
            lock(&self.all.0).retain(|_, mailbox| !mailbox.is_closed());
        }
    }
}

fn field<'a>(event: &'a str, name: &str) -> Option<&'a str> {
    event.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

/// The URL may be relative or whole. Either way it ends in the session's id, as a query or as the last segment.
fn address(to: &Authority, url: &str) -> Address {
    (to.clone(), url.split_once('?').or_else(|| url.rsplit_once('/')).map_or(url, |(_, id)| id).into())
}

//! The sandbox's name server, over UDP and TCP. What it answers is decided in `answers` and `records`.

mod answers;
mod records;

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::UdpSocket;
use tokio::sync::OnceCell;
use weir_advisor::Advisor;
use weir_l7::dns::{DnsMessage, DnsQuestion, DnsReply, RecordType, truncate_for_udp};
use weir_l7::{Authority, Host};
use weir_limits::egress::{OPENING, QUERY_BYTES, SLOW_QUERIES};
use weir_limits::{Deadline, Limits};
use weir_net::{BufferedReader, BufferedStream, DestinationError, FairUdpReceiver, Network};
use weir_policy::DenyReason;

use self::answers::AnswerPlan;
use crate::admission::listener_health::ListenerHealth;
use crate::error::ErrorKind;
use crate::fake_ip::{FakeIpLookup, FakeIpTable};
use crate::generation::GenerationStore;
use crate::report::reporter::Reporter;

/// Answers the sandbox's DNS queries, and maps fake IPs back to their names.
pub(crate) struct NameServer {
    limits: Limits,
    network: Arc<Network>,
    generations: Arc<GenerationStore>,
    advisor: Arc<Advisor>,
    reporter: Arc<Reporter>,
    fake_ips: FakeIpTable,
    /// Set once this machine's search domains have been read.
    ready: OnceCell<()>,
    /// The SRV and TXT questions that were passed on for names that only a wildcard allows.
    wildcard_questions: Mutex<HashSet<(Host, RecordType)>>,
}

/// Where a captured connection wants to go.
pub(crate) struct CapturedDestination {
    pub(crate) authority: Authority,
    /// Set if its address can't be trusted to mean that destination.
    pub(crate) error: Option<ErrorKind>,
}

impl NameServer {
    pub(crate) fn new(
        limits: &Limits,
        network: Arc<Network>,
        generations: Arc<GenerationStore>,
        advisor: Arc<Advisor>,
        reporter: Arc<Reporter>,
    ) -> Self {
        Self {
            limits: limits.clone(),
            network,
            generations,
            advisor,
            reporter,
            fake_ips: FakeIpTable::new(limits),
            ready: OnceCell::new(),
            wildcard_questions: Mutex::default(),
        }
    }

    /// Returns the table of fake IPs as lines of text.
    pub(crate) fn fake_ip_snapshot(&self) -> Vec<String> {
        self.fake_ips.snapshot()
    }

    /// Gives each name the address that it has in `lines`.
    pub(crate) fn restore_fake_ips(&self, lines: &[String]) {
        // The names after a damaged line lose their addresses, and connections to those are rejected.
        let _ = self.fake_ips.restore(lines.iter().map(String::as_str));
    }

    /// Gives each name in `file` the address that it had, and adds every new one, so that a client's cached address
    /// still means its name after a restart. Only for a supervisor that has answered no query yet.
    pub(crate) fn persist_fake_ips(&self, file: &Path) -> io::Result<()> {
        self.fake_ips.persist_to(file, self.network.fake_ip_range())
    }

    pub(crate) async fn serve_datagrams(&self, socket: &UdpSocket, health: &ListenerHealth) -> ! {
        let mut receiver = FairUdpReceiver::new(socket, &self.limits);
        let mut waiting = FuturesUnordered::new();
        let send = |answer: Option<Vec<u8>>, client| {
            if let Some(answer) = answer.and_then(truncate_for_udp) {
                // An answer that does not fit the socket's buffer is lost like any datagram, and asked for again.
                let _ = socket.try_send_to(&answer, client);
            }
        };
        loop {
            self.limits.level(SLOW_QUERIES, waiting.len());
            let (query, client) = tokio::select! {
                biased;
                Some(()) = waiting.next() => continue,
                received = health.accept_with_retry(async || receiver.recv().await) => received,
            };
            let question = match DnsMessage::parse(&query, &self.limits) {
                DnsMessage::Question(question) => question,
                DnsMessage::Answered(answer) => {
                    send(Some(answer), client);
                    continue;
                }
                DnsMessage::Ignored => continue,
            };
            match self.plan_answer(&question, client).await {
                AnswerPlan::Reply(reply) => send(question.encode_response(reply), client),
                plan if !self.can_queue(&plan, waiting.len()) => {
                    send(question.encode_response(DnsReply::ServerFailure), client)
                }
                plan => waiting
                    .push(async move { send(question.encode_response(self.execute_plan(plan, client).await), client) }),
            }
        }
    }

    /// DNS over TCP: each message has its length in front.
    pub(crate) async fn serve_stream(&self, mut stream: BufferedStream, client: SocketAddr) -> Option<()> {
        loop {
            let deadline = Deadline::total(&self.limits, OPENING);
            let prefix = deadline.run(peek_exact(&mut stream.reader, 2)).await.ok()??;
            let length = usize::from(u16::from_be_bytes([prefix[0], prefix[1]]));
            self.limits.check(QUERY_BYTES, length).ok()?;
            let message = deadline.run(peek_exact(&mut stream.reader, 2 + length)).await.ok()??;
            let received = DnsMessage::parse(&message[2..], &self.limits);
            stream.reader.consume(2 + length);
            let answer = match received {
                DnsMessage::Question(question) => self.answer(&question, client).await?,
                DnsMessage::Answered(answer) => answer,
                DnsMessage::Ignored => return None,
            };
            let deadline = Deadline::total(&self.limits, OPENING);
            let prefix = u16::try_from(answer.len()).ok()?.to_be_bytes();
            deadline.run(stream.writer.write(&prefix, &answer)).await.ok()?.ok()?;
            deadline.run(stream.writer.flush()).await.ok()?.ok()?;
            // A client can send many queries in one piece, and none of the steps above need wait for them.
            tokio::task::yield_now().await;
        }
    }
}

async fn peek_exact(reader: &mut BufferedReader, length: usize) -> Option<&[u8]> {
    while reader.bytes().len() < length {
        reader.fill().await.ok().filter(|more| *more)?;
    }
    reader.bytes().get(..length)
}

impl NameServer {
    async fn answer(&self, question: &DnsQuestion, client: SocketAddr) -> Option<Vec<u8>> {
        let plan = self.plan_answer(question, client).await;
        question.encode_response(self.execute_plan(plan, client).await)
    }

    /// Whether one more answer may wait beside those that do. Queries for records leave half of the places.
    fn can_queue(&self, plan: &AnswerPlan, waiting: usize) -> bool {
        let counted = if matches!(plan, AnswerPlan::Forward(_)) { 2 * waiting } else { waiting };
        self.limits.check(SLOW_QUERIES, counted + 1).is_ok()
    }

    /// Turns the address that a captured connection was meant for back into a name.
    pub(crate) fn captured_destination(&self, address: SocketAddr) -> CapturedDestination {
        let stale = ErrorKind::Address(DestinationError::StaleFakeIp);
        let (host, error) = match self.fake_ips.lookup(address.ip(), self.network.fake_ip_range()) {
            FakeIpLookup::Name(name) => (name, None),
            FakeIpLookup::Literal => (address.ip().into(), None),
            FakeIpLookup::Ambiguous(name) if !self.generations.current().policy.lists_host(&name) => {
                (name, Some(ErrorKind::Policy(DenyReason::HostNotListed)))
            }
            FakeIpLookup::Ambiguous(_) | FakeIpLookup::Stale => (address.ip().into(), Some(stale)),
        };
        CapturedDestination { authority: Authority { host, port: address.port() }, error }
    }
}

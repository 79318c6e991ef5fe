//! The sandbox's name server, over UDP and TCP. What it answers is decided in `answers` and `records`.

mod answers;
mod records;

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Mutex;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::OnceCell;
use weir_l7::dns::{Question, Received, RecordType, Reply, fit_datagram};
use weir_l7::{Authority, Host};
use weir_limits::Deadline;
use weir_limits::egress::{OPENING, QUERY_BYTES, SLOW_QUERIES};
use weir_net::{FairReceiver, Reader, Unreachable, Wire};
use weir_policy::Reason;

use self::answers::Plan;
use crate::listen::Door;
use crate::refusal::Cause;
use crate::stand_ins::Meaning;
use crate::{Session, Shared, Supervisor};

/// What the name server remembers, beside the table of fake addresses.
#[derive(Default)]
pub(crate) struct NameServer {
    /// Set once this machine's search domains have been read.
    ready: OnceCell<()>,
    /// The SRV and TXT questions that were passed on for names that only a wildcard allows.
    wildcard_questions: Mutex<HashSet<(Host, RecordType)>>,
}

/// Where a captured connection wants to go.
pub(crate) struct Dialled {
    pub(crate) to: Authority,
    /// Set if its address can't be trusted to mean that destination.
    pub(crate) refused: Option<Cause>,
}

impl Supervisor {
    /// Serves DNS to the sandbox.
    pub async fn serve_dns(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.accept_from(async || Ok((tcp.accept().await?.0, Door::Dns))) => never,
        }
    }

    /// Gives each name in `file` the address that it had, and adds every new one, so that a client's cached address
    /// still means its name after a restart. Only for a supervisor that has answered no query yet.
    pub fn keep_stand_ins(&self, file: &Path) -> io::Result<()> {
        self.0.stand_ins.keep_in(file, self.0.network.fake_ip_range())
    }

    pub(crate) async fn serve_datagrams(&self, socket: &UdpSocket) -> ! {
        let shared = &*self.0;
        let mut receiver = FairReceiver::new(socket, &shared.limits);
        let mut waiting = FuturesUnordered::new();
        let send = |answer: Option<Vec<u8>>, client| {
            if let Some(answer) = answer.and_then(fit_datagram) {
                // An answer that does not fit the socket's buffer is lost like any datagram, and asked for again.
                let _ = socket.try_send_to(&answer, client);
            }
        };
        loop {
            shared.limits.level(SLOW_QUERIES, waiting.len());
            let (query, client) = tokio::select! {
                biased;
                Some(()) = waiting.next() => continue,
                received = shared.accepted(async || receiver.recv().await) => received,
            };
            let question = match Received::parse(&query, &shared.limits) {
                Received::Question(question) => question,
                Received::Answered(answer) => {
                    send(Some(answer), client);
                    continue;
                }
                Received::Ignored => continue,
            };
            match shared.plan(&question, client).await {
                Plan::Reply(reply) => send(question.answer(reply), client),
                plan if !shared.may_wait(&plan, waiting.len()) => send(question.answer(Reply::Failure), client),
                plan => {
                    waiting.push(async move { send(question.answer(shared.carry_out(plan, client).await), client) })
                }
            }
        }
    }
}

/// DNS over TCP: each message has its length in front.
pub(crate) async fn serve_stream(session: &Session, mut wire: Wire) -> Option<()> {
    let shared = &*session.shared;
    loop {
        let deadline = Deadline::total(&shared.limits, OPENING);
        let prefix = deadline.run(exactly(&mut wire.reader, 2)).await.ok()??;
        let length = usize::from(u16::from_be_bytes([prefix[0], prefix[1]]));
        shared.limits.check(QUERY_BYTES, length).ok()?;
        let message = deadline.run(exactly(&mut wire.reader, 2 + length)).await.ok()??;
        let received = Received::parse(&message[2..], &shared.limits);
        wire.reader.consume(2 + length);
        let answer = match received {
            Received::Question(question) => shared.answer(&question, session.ends.client).await?,
            Received::Answered(answer) => answer,
            Received::Ignored => return None,
        };
        let deadline = Deadline::total(&shared.limits, OPENING);
        let prefix = u16::try_from(answer.len()).ok()?.to_be_bytes();
        deadline.run(wire.writer.write(&prefix, &answer)).await.ok()?.ok()?;
        deadline.run(wire.writer.flush()).await.ok()?.ok()?;
        // A client can send many queries in one piece, and none of the steps above need wait for them.
        tokio::task::yield_now().await;
    }
}

async fn exactly(reader: &mut Reader, length: usize) -> Option<&[u8]> {
    while reader.bytes().len() < length {
        reader.fill().await.ok().filter(|more| *more)?;
    }
    reader.bytes().get(..length)
}

impl Shared {
    async fn answer(&self, question: &Question, client: SocketAddr) -> Option<Vec<u8>> {
        let plan = self.plan(question, client).await;
        question.answer(self.carry_out(plan, client).await)
    }

    /// Whether one more answer may wait beside those that do. Queries for records leave half of the places.
    fn may_wait(&self, plan: &Plan, waiting: usize) -> bool {
        let counted = if matches!(plan, Plan::Forward(_)) { 2 * waiting } else { waiting };
        self.limits.check(SLOW_QUERIES, counted + 1).is_ok()
    }

    /// Whether `named` is `to` without its search domain, as `api:80` is `api.corp.example:80`.
    pub(crate) fn is_short_name(&self, named: &Authority, to: &Authority) -> bool {
        named.port == to.port && self.network.is_short_name(&named.host, &to.host)
    }

    /// As [`Shared::is_short_name`], for the value of a Host header.
    pub(crate) fn is_short_host(&self, header: &[u8], to: &Authority, default_port: u16) -> bool {
        let named = str::from_utf8(header).ok().and_then(|text| Authority::parse(text, Some(default_port)).ok());
        named.is_some_and(|named| self.is_short_name(&named, to))
    }

    /// Turns the address that a captured connection was meant for back into a name.
    pub(crate) fn dialled(&self, address: SocketAddr) -> Dialled {
        let stale = Cause::Address(Unreachable::StaleFakeAddress);
        let (host, refused) = match self.stand_ins.meaning(address.ip(), self.network.fake_ip_range()) {
            Meaning::Name(name) => (name, None),
            Meaning::Literal => (address.ip().into(), None),
            Meaning::Ambiguous(name) if !self.generation().policy.names(&name) => {
                (name, Some(Cause::Policy(Reason::HostNotListed)))
            }
            Meaning::Ambiguous(_) | Meaning::Stale => (address.ip().into(), Some(stale)),
        };
        Dialled { to: Authority { host, port: address.port() }, refused }
    }
}

//! This module receives the sandbox's DNS queries over UDP and TCP, and sends the responses.

use std::net::SocketAddr;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::UdpSocket;
use weir_l7::dns::{DnsMessage, DnsQuestion, DnsReply, truncate_for_udp};
use weir_limits::Deadline;
use weir_limits::egress::{OPENING, QUERY_BYTES, SLOW_QUERIES};
use weir_net::{BufferedReader, BufferedStream, BufferedWriter, FairUdpReceiver};

use super::plan::AnswerPlan;
use super::server::NameServer;
use crate::admission::listener_health::ListenerHealth;

/// Over TCP, each message is preceded by its length as a 16-bit number.
const LENGTH_PREFIX_BYTES: usize = size_of::<u16>();

impl NameServer {
    /// Serves DNS over UDP. Answers that have to wait do so concurrently, and do not delay other
    /// queries.
    pub(crate) async fn serve_datagrams(&self, socket: &UdpSocket, health: &ListenerHealth) -> ! {
        let mut receiver = FairUdpReceiver::new(socket, &self.limits);
        let mut slow_answers = FuturesUnordered::new();
        loop {
            self.limits.level(SLOW_QUERIES, slow_answers.len());
            let (query, client) = tokio::select! {
                biased;
                Some(()) = slow_answers.next() => continue,
                received = health.accept_with_retry(async || receiver.recv().await) => received,
            };

            let question = match DnsMessage::parse(&query, &self.limits) {
                DnsMessage::Question(question) => question,
                DnsMessage::Answered(response) => {
                    send_datagram(socket, response, client);
                    continue;
                }
                DnsMessage::Ignored => continue,
            };

            match self.plan_answer(&question, client).await {
                AnswerPlan::Reply(reply) => send_reply(socket, &question, reply, client),
                plan if self.can_queue(&plan, slow_answers.len()) => {
                    slow_answers.push(async move {
                        let reply = self.execute_plan(plan, client).await;
                        send_reply(socket, &question, reply, client);
                    })
                }
                _ => send_reply(socket, &question, DnsReply::ServerFailure, client),
            }
        }
    }

    /// Returns whether one more answer may wait, in addition to the `waiting` ones.
    fn can_queue(&self, plan: &AnswerPlan, waiting: usize) -> bool {
        // Forwarded queries may fill only half of the queue, so that they cannot starve the lookups
        // of new names.
        let counted = if matches!(plan, AnswerPlan::Forward(_)) {
            2 * waiting
        } else {
            waiting
        };
        self.limits.check(SLOW_QUERIES, counted + 1).is_ok()
    }

    /// Serves DNS over one TCP connection, until the client closes it, stalls or sends something
    /// invalid.
    pub(crate) async fn serve_stream(&self, mut stream: BufferedStream, client: SocketAddr) {
        while self.serve_one_query(&mut stream, client).await.is_some() {
            // A client can send many queries at once, in which case serving them never has to wait.
            tokio::task::yield_now().await;
        }
    }

    /// Reads one query and sends its response. Returns `None` if the connection is to be closed.
    async fn serve_one_query(&self, stream: &mut BufferedStream, client: SocketAddr) -> Option<()> {
        let response = match self.read_message(&mut stream.reader).await? {
            DnsMessage::Question(question) => {
                let plan = self.plan_answer(&question, client).await;
                question.encode_response(self.execute_plan(plan, client).await)?
            }
            DnsMessage::Answered(response) => response,
            DnsMessage::Ignored => return None,
        };
        self.write_message(&mut stream.writer, &response).await
    }

    async fn read_message(&self, reader: &mut BufferedReader) -> Option<DnsMessage> {
        // The timeout for a new connection's first bytes also bounds each whole query and response.
        let deadline = Deadline::total(&self.limits, OPENING);
        fill_to(reader, LENGTH_PREFIX_BYTES, &deadline).await?;
        let length = usize::from(u16::from_be_bytes(*reader.bytes().first_chunk()?));
        self.limits.check(QUERY_BYTES, length).ok()?;

        let end = LENGTH_PREFIX_BYTES + length;
        fill_to(reader, end, &deadline).await?;
        let message = DnsMessage::parse(&reader.bytes()[LENGTH_PREFIX_BYTES..end], &self.limits);
        reader.consume(end);
        Some(message)
    }

    async fn write_message(&self, writer: &mut BufferedWriter, message: &[u8]) -> Option<()> {
        let prefix = u16::try_from(message.len()).ok()?.to_be_bytes();
        let write = async {
            writer.write(&prefix, message).await?;
            writer.flush().await
        };
        match Deadline::total(&self.limits, OPENING).run(write).await {
            Ok(Ok(())) => Some(()),
            Ok(Err(_)) | Err(_) => None,
        }
    }
}

/// Reads until `reader` has buffered `length` bytes. Returns `None` if the stream ends, fails or
/// times out first.
async fn fill_to(
    reader: &mut BufferedReader,
    length: usize,
    deadline: &Deadline<'_>,
) -> Option<()> {
    while reader.bytes().len() < length {
        let has_more = deadline.run(reader.fill()).await.ok()?.ok()?;
        if !has_more {
            return None;
        }
    }
    Some(())
}

fn send_reply(socket: &UdpSocket, question: &DnsQuestion, reply: DnsReply, client: SocketAddr) {
    if let Some(response) = question.encode_response(reply) {
        send_datagram(socket, response, client);
    }
}

fn send_datagram(socket: &UdpSocket, response: Vec<u8>, client: SocketAddr) {
    if let Some(datagram) = truncate_for_udp(response) {
        // A response that does not fit in the socket's buffer is lost like any datagram, and the
        // client asks again.
        let _ = socket.try_send_to(&datagram, client);
    }
}

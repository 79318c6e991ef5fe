//! The sandbox's name server. It answers every name with a stand-in, and never asks anyone else.

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::A;
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::net::{TcpListener, UdpSocket};
use weir_l7::Host;
use weir_limits::Deadline;
use weir_limits::egress::{OPENING, QUERY_BYTES};
use weir_net::{Reader, Wire};

use crate::listen::Door;
use crate::{Session, Shared, Supervisor};

/// In seconds. Short, since a denied name's address may be recycled.
const TTL: u32 = 10;

impl Supervisor {
    /// Serves DNS to the sandbox.
    pub async fn serve_dns(&self, udp: UdpSocket, tcp: TcpListener) -> ! {
        tokio::select! {
            never = self.serve_datagrams(&udp) => never,
            never = self.accept_from(async || Ok((tcp.accept().await?.0, Door::Dns))) => never,
        }
    }

    /// The answer to one DNS message, or `None` if it deserves none.
    pub fn answer_dns(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.0.answer(query)
    }

    async fn serve_datagrams(&self, socket: &UdpSocket) -> ! {
        let mut query = vec![0; self.0.limits.size(QUERY_BYTES) + 1];
        loop {
            let (length, client) = self.0.accepted(async || socket.recv_from(&mut query).await).await;
            if let Some(answer) = self.answer_dns(&query[..length]) {
                // An answer that does not fit the socket's buffer is lost like any datagram, and asked for again.
                let _ = socket.try_send_to(&answer, client);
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
        let answer = shared.answer(&message[2..])?;
        wire.reader.consume(2 + length);
        wire.writer.write(&u16::try_from(answer.len()).ok()?.to_be_bytes(), &answer).await.ok()?;
        deadline.run(wire.writer.flush()).await.ok()?.ok()?;
    }
}

async fn exactly(reader: &mut Reader, length: usize) -> Option<&[u8]> {
    while reader.bytes().len() < length {
        reader.fill().await.ok().filter(|more| *more)?;
    }
    reader.bytes().get(..length)
}

impl Shared {
    fn answer(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let [high, low, flags, ..] = *bytes else { return None };
        let is_response = flags & 0x80 != 0;
        if is_response {
            return None;
        }
        let mut answer = Message::new(u16::from_be_bytes([high, low]), MessageType::Response, OpCode::Query);
        answer.metadata.recursion_available = true;
        let query = self.limits.check(QUERY_BYTES, bytes.len()).ok().and_then(|()| Message::from_vec(bytes).ok());
        answer.metadata.response_code = match &query {
            Some(query) if query.metadata.op_code != OpCode::Query => ResponseCode::NotImp,
            Some(Message { metadata, queries, .. }) if queries.len() == 1 => {
                answer.metadata.recursion_desired = metadata.recursion_desired;
                answer.add_query(queries[0].clone());
                match self.stand_in(&queries[0]) {
                    Ok(record) => answer.add_answers(record).metadata.response_code,
                    Err(code) => code,
                }
            }
            _ => ResponseCode::FormErr,
        };
        answer.to_vec().ok()
    }

    fn stand_in(&self, query: &Query) -> Result<Option<Record>, ResponseCode> {
        let host = Host::parse(&query.name().to_ascii()).ok();
        let host = host.filter(|host| host.ip().is_none() && !host.as_str().ends_with(".arpa"));
        let host = host.ok_or(ResponseCode::NXDomain)?;
        if query.query_type() != RecordType::A || query.query_class() != DNSClass::IN {
            return Ok(None);
        }
        let address = match self.policy.names(&host) {
            true => self.stand_ins.allowed(&host).map_err(|_| ResponseCode::ServFail)?,
            false => self.stand_ins.denied(&host),
        };
        Ok(Some(Record::from_rdata(query.name().clone(), TTL, RData::A(A(address)))))
    }
}

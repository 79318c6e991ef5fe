//! Reading a DNS query and writing its answer.

use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Record};
pub use hickory_proto::rr::{RData, RecordType};
use weir_limits::Limits;
use weir_limits::egress::QUERY_BYTES;

use crate::Host;

/// How long a client may keep an answer, in seconds. It is short because a reload may change the answer.
const TTL_SECONDS: u32 = 10;
/// The largest answer that every client takes over UDP (RFC 1035, section 2.3.4).
const MAX_UDP_BYTES: usize = 512;

/// What a message from a client turned out to be.
pub enum DnsMessage {
    /// A question about a host name.
    Question(DnsQuestion),
    /// Something that has only one possible answer, which is given here.
    Answered(Vec<u8>),
    /// A response or a fragment, which must get no answer.
    Ignored,
}

/// A client's question about a host name, in the Internet class.
pub struct DnsQuestion {
    /// The name that is asked about.
    pub name: Host,
    /// The type of record that is wanted.
    pub record_type: RecordType,
    id: u16,
    recursion_desired: bool,
    query: Query,
}

/// What a question is answered with.
#[derive(Clone, Debug, PartialEq)]
pub enum DnsReply {
    /// The name exists, and has these records of the type. There may be none.
    Records(Vec<RData>),
    /// NXDOMAIN.
    NoSuchName,
    /// SERVFAIL.
    ServerFailure,
}

/// A name whose meaning RFC 6761 fixes, so that no name server is asked about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialUse {
    /// `localhost` and the names under it.
    Loopback,
    /// `invalid`, the names under it, and the zones under `arpa`, which name no hosts but in `home.arpa`.
    Nonexistent,
}

impl DnsMessage {
    /// Reads one message.
    pub fn parse(bytes: &[u8], limits: &Limits) -> Self {
        let [high, low, flags, ..] = *bytes else { return Self::Ignored };
        let is_response = flags & 0x80 != 0;
        if is_response {
            return Self::Ignored;
        }
        let id = u16::from_be_bytes([high, low]);
        let recursion_desired = flags & 0x01 != 0;
        let answered = |code, query: Option<&Query>| {
            let mut response = new_response(id, recursion_desired, code);
            response.add_queries(query.cloned());
            response.to_vec().map_or(Self::Ignored, Self::Answered)
        };

        let message = limits.check(QUERY_BYTES, bytes.len()).ok().and_then(|()| Message::from_vec(bytes).ok());
        let Some(message) = message else { return answered(ResponseCode::FormErr, None) };
        if message.metadata.op_code != OpCode::Query {
            return answered(ResponseCode::NotImp, None);
        }
        let [query] = &message.queries[..] else { return answered(ResponseCode::FormErr, None) };
        let Some(name) = Host::parse(&query.name().to_ascii()).ok().filter(|host| host.ip().is_none()) else {
            return answered(ResponseCode::NXDomain, Some(query));
        };
        if query.query_class() != DNSClass::IN {
            return answered(ResponseCode::NoError, Some(query));
        }
        Self::Question(DnsQuestion {
            name,
            record_type: query.query_type(),
            id,
            recursion_desired,
            query: query.clone(),
        })
    }
}

impl DnsQuestion {
    /// Writes the answer. Over UDP, it must then go through [`fit_datagram`].
    pub fn encode_response(&self, reply: DnsReply) -> Option<Vec<u8>> {
        let (code, records) = match reply {
            DnsReply::Records(records) => (ResponseCode::NoError, records),
            DnsReply::NoSuchName => (ResponseCode::NXDomain, Vec::new()),
            DnsReply::ServerFailure => (ResponseCode::ServFail, Vec::new()),
        };
        let mut response = new_response(self.id, self.recursion_desired, code);
        response.add_query(self.query.clone());
        response.add_answers(
            records.into_iter().map(|data| Record::from_rdata(self.query.name().clone(), TTL_SECONDS, data)),
        );
        response.to_vec().ok()
    }
}

impl DnsReply {
    /// The name exists, and has no record of the type.
    pub const EMPTY: Self = Self::Records(Vec::new());

    /// One A or AAAA record.
    pub fn address(address: impl Into<IpAddr>) -> Self {
        Self::Records(vec![address.into().into()])
    }
}

impl SpecialUse {
    /// The special use of `host`, if it has one.
    pub fn of(host: &Host) -> Option<Self> {
        let mut labels = host.as_str().rsplit('.');
        match labels.next()? {
            "localhost" => Some(Self::Loopback),
            "invalid" => Some(Self::Nonexistent),
            "arpa" if labels.next() != Some("home") => Some(Self::Nonexistent),
            _ => None,
        }
    }
}

/// Replaces an answer that is too large for UDP with one that tells the client to ask again over TCP.
pub fn truncate_for_udp(answer: Vec<u8>) -> Option<Vec<u8>> {
    if answer.len() <= MAX_UDP_BYTES {
        return Some(answer);
    }
    Message::from_vec(&answer).ok()?.truncate().to_vec().ok()
}

fn new_response(id: u16, recursion_desired: bool, code: ResponseCode) -> Message {
    let mut response = Message::new(id, MessageType::Response, OpCode::Query);
    response.metadata.recursion_available = true;
    response.metadata.recursion_desired = recursion_desired;
    response.metadata.response_code = code;
    response
}

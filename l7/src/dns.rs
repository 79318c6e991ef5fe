//! This module parses the queries that a sandbox sends to the supervisor's name server, and encodes
//! the responses.

use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Record};
pub use hickory_proto::rr::{RData, RecordType};
use weir_limits::Limits;
use weir_limits::egress::QUERY_BYTES;

use crate::host::Host;

/// A client may cache an answer for this long. The time is short because a reload may change the
/// answer.
const TTL_SECONDS: u32 = 10;
/// Every client accepts a UDP response of this size (RFC 1035, section 2.3.4).
const MAX_UDP_BYTES: usize = 512;
/// This is the QR bit, in the third byte of a message.
const RESPONSE_FLAG: u8 = 0x80;
/// This is the RD bit, in the third byte of a message.
const RECURSION_DESIRED_FLAG: u8 = 0x01;

/// A DNS message from a client, classified by what the server must do with it.
pub enum DnsMessage {
    /// The message is a query about a host name, whose answer depends on the policy.
    Question(DnsQuestion),
    /// The message is malformed or unsupported, so it has only one possible response, which is
    /// encoded here.
    Answered(Vec<u8>),
    /// The message is a response, or is too short to have an id, and must not be answered.
    Ignored,
}

/// A client's question about a host name, in the Internet class.
pub struct DnsQuestion {
    /// The name that the client asks about.
    pub name: Host,
    /// The type of record that the client wants.
    pub record_type: RecordType,
    id: u16,
    recursion_desired: bool,
    query: Query,
}

/// The answer to a [`DnsQuestion`].
#[derive(Clone, Debug, PartialEq)]
pub enum DnsReply {
    /// The name exists, and has these records of the requested type. The list may be empty.
    Records(Vec<RData>),
    /// The name does not exist (NXDOMAIN).
    NoSuchName,
    /// The server could not answer (SERVFAIL).
    ServerFailure,
}

/// A class of names whose meaning RFC 6761 fixes, so that no name server is asked about them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialUse {
    /// The name is `localhost`, or is under it.
    Loopback,
    /// The name is `invalid` or is under it, or is under `arpa`, where only `home.arpa` has hosts.
    Nonexistent,
}

impl DnsMessage {
    /// Parses one message. Over TCP, `bytes` must not include the length prefix.
    pub fn parse(bytes: &[u8], limits: &Limits) -> Self {
        // The id and the flags are read by hand, so that even a malformed query can be answered.
        let [id_high, id_low, flags, ..] = *bytes else {
            return Self::Ignored;
        };
        if flags & RESPONSE_FLAG != 0 {
            return Self::Ignored;
        }
        let id = u16::from_be_bytes([id_high, id_low]);
        let recursion_desired = flags & RECURSION_DESIRED_FLAG != 0;
        // The response repeats the query if there is exactly one and it could be parsed.
        let answered = |code, query: Option<&Query>| {
            let mut response = new_response(id, recursion_desired, code);
            response.add_queries(query.cloned());
            response.to_vec().map_or(Self::Ignored, Self::Answered)
        };

        if limits.check(QUERY_BYTES, bytes.len()).is_err() {
            return answered(ResponseCode::FormErr, None);
        }
        let Ok(message) = Message::from_vec(bytes) else {
            return answered(ResponseCode::FormErr, None);
        };
        if message.metadata.op_code != OpCode::Query {
            return answered(ResponseCode::NotImp, None);
        }
        let [query] = &message.queries[..] else {
            return answered(ResponseCode::FormErr, None);
        };

        let name = match Host::parse(&query.name().to_ascii()) {
            Ok(name) if name.ip().is_none() => name,
            _ => return answered(ResponseCode::NXDomain, Some(query)),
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
    /// Encodes the response to this question. Before it is sent over UDP, it must go through
    /// [`truncate_for_udp`].
    pub fn encode_response(&self, reply: DnsReply) -> Option<Vec<u8>> {
        let (code, records) = match reply {
            DnsReply::Records(records) => (ResponseCode::NoError, records),
            DnsReply::NoSuchName => (ResponseCode::NXDomain, Vec::new()),
            DnsReply::ServerFailure => (ResponseCode::ServFail, Vec::new()),
        };
        let mut response = new_response(self.id, self.recursion_desired, code);
        response.add_query(self.query.clone());
        for data in records {
            response.add_answer(Record::from_rdata(
                self.query.name().clone(),
                TTL_SECONDS,
                data,
            ));
        }
        response.to_vec().ok()
    }
}

impl DnsReply {
    /// This reply says that the name exists, but has no record of the requested type.
    pub const EMPTY: Self = Self::Records(Vec::new());

    /// Returns a reply with one A or AAAA record.
    pub fn address(address: impl Into<IpAddr>) -> Self {
        let address: IpAddr = address.into();
        Self::Records(vec![RData::from(address)])
    }
}

impl SpecialUse {
    /// Returns the special use of `host`, or `None` for an ordinary name.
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

/// Replaces a response that is too large for UDP with a truncated one, which tells the client to
/// retry over TCP.
pub fn truncate_for_udp(response: Vec<u8>) -> Option<Vec<u8>> {
    if response.len() <= MAX_UDP_BYTES {
        return Some(response);
    }
    let message = Message::from_vec(&response).ok()?;
    message.truncate().to_vec().ok()
}

fn new_response(id: u16, recursion_desired: bool, code: ResponseCode) -> Message {
    let mut response = Message::new(id, MessageType::Response, OpCode::Query);
    response.metadata.recursion_available = true;
    response.metadata.recursion_desired = recursion_desired;
    response.metadata.response_code = code;
    response
}

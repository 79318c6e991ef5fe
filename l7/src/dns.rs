//! Answering a DNS query with one IPv4 address.

use std::net::Ipv4Addr;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::A;
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use weir_limits::Limits;
use weir_limits::egress::QUERY_BYTES;

use crate::Host;

/// In seconds. Short, since a denied name's address may be recycled.
const TTL: u32 = 10;

/// The answer to one message, or `None` if it deserves none. A name that gets no `address` is a server failure.
pub fn answer(bytes: &[u8], limits: &Limits, address: impl FnOnce(&Host) -> Option<Ipv4Addr>) -> Option<Vec<u8>> {
    let [high, low, flags, ..] = *bytes else { return None };
    let is_response = flags & 0x80 != 0;
    if is_response {
        return None;
    }
    let mut answer = Message::new(u16::from_be_bytes([high, low]), MessageType::Response, OpCode::Query);
    answer.metadata.recursion_available = true;
    let query = limits.check(QUERY_BYTES, bytes.len()).ok().and_then(|()| Message::from_vec(bytes).ok());
    answer.metadata.response_code = match &query {
        Some(query) if query.metadata.op_code != OpCode::Query => ResponseCode::NotImp,
        Some(Message { metadata, queries, .. }) if queries.len() == 1 => {
            answer.metadata.recursion_desired = metadata.recursion_desired;
            answer.add_query(queries[0].clone());
            match record(&queries[0], address) {
                Ok(record) => answer.add_answers(record).metadata.response_code,
                Err(code) => code,
            }
        }
        _ => ResponseCode::FormErr,
    };
    answer.to_vec().ok()
}

fn record(query: &Query, address: impl FnOnce(&Host) -> Option<Ipv4Addr>) -> Result<Option<Record>, ResponseCode> {
    let host = Host::parse(&query.name().to_ascii()).ok();
    let host = host.filter(|host| host.ip().is_none() && !host.as_str().ends_with(".arpa"));
    let host = host.ok_or(ResponseCode::NXDomain)?;
    if query.query_type() != RecordType::A || query.query_class() != DNSClass::IN {
        return Ok(None);
    }
    let address = address(&host).ok_or(ResponseCode::ServFail)?;
    Ok(Some(Record::from_rdata(query.name().clone(), TTL, RData::A(A(address)))))
}

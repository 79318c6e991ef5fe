//! The nftables rules of a sandbox's network namespace.
//!
//! They hand every TCP connection that is not for the sandbox itself to the supervisor's listener, and note the ports
//! on which the sandbox's own loopback has refused a connection. In `nft`'s words, for IPv4 and likewise for IPv6:
//!
//! ```text
//! ip daddr != { 127.0.0.0/8, 192.0.0.8 } meta l4proto tcp tproxy ip to :61443
//! ip saddr 127.0.0.0/8 tcp flags == rst|ack tcp sequence 0 add @refused { tcp sport }
//! ip saddr 127.0.0.0/8 tcp flags == syn|ack delete @refused { tcp sport }
//! ```
//!
//! `tproxy` rewrites nothing and tracks nothing. So both ends see the addresses that the program asked for, and there
//! is no table of connections to fill up, as there would be with `redirect`.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;

use libc::c_int;
use weir_limits::sandbox::REFUSED_PORTS;

use crate::inside::{CAPTURE_PORT, SANDBOX_ADDRESS};
use crate::netlink::{self, attribute, nested};

const TABLE: &[u8] = b"weir\0";
const CHAIN: &[u8] = b"capture\0";
const REFUSED_SET: &[u8] = b"refused\0";

// The numbers below are those of linux/netfilter/nf_tables.h and nfnetlink.h.
const SUBSYSTEM: u8 = 10;
const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;
const NEW_TABLE: u8 = 0;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;
const NEW_SET: u8 = 9;
const GET_ELEMENTS: u8 = 13;
const FAMILY_INET: u8 = 1;
const SET_ADD: c_int = 0;
const SET_DELETE: c_int = 2;
/// The type of each item of a list, and of a value inside a `data` attribute.
const LIST_ITEM: u16 = 1;
const DATA_VALUE: u16 = 1;
/// Every expression here reads or writes this one register.
const REGISTER: c_int = libc::NFT_REG_1;

// Offsets in a TCP header, and two values of its flags.
const TCP_SOURCE_PORT: usize = 0;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const SYN_ACK: u8 = 0x12;
const RST_ACK: u8 = 0x14;

/// What differs between the rules for IPv4 and those for IPv6.
struct IpVersion {
    family: u8,
    source_offset: usize,
    destination_offset: usize,
    /// The first bytes of every loopback address.
    loopback: &'static [u8],
    /// The sandbox's other address, if it has one.
    own_address: Option<&'static [u8]>,
}

const IP_VERSIONS: [IpVersion; 2] = [
    IpVersion {
        family: 2,
        source_offset: 12,
        destination_offset: 16,
        loopback: &[127],
        own_address: Some(&SANDBOX_ADDRESS.octets()),
    },
    IpVersion {
        family: 10,
        source_offset: 8,
        destination_offset: 24,
        loopback: &Ipv6Addr::LOCALHOST.octets(),
        own_address: None,
    },
];

/// Installs all of the rules in the current network namespace, or none. Returns the socket for [`refused_ports`].
pub(crate) fn install() -> io::Result<OwnedFd> {
    const MANGLE_PRIORITY: c_int = -150;
    const SET_IS_DYNAMIC: c_int = 0x20;
    const TYPE_INET_SERVICE: c_int = 13;

    let batch_header = [0, 0, 0, SUBSYSTEM];
    let table = attribute(1, TABLE);
    let hook = nested(4, &[int_attribute(1, libc::NF_INET_PRE_ROUTING), int_attribute(2, MANGLE_PRIORITY)]);
    let capacity = c_int::try_from(REFUSED_PORTS.row().default).map_err(io::Error::other)?;
    let set = [
        table.clone(),
        attribute(2, REFUSED_SET),
        int_attribute(3, SET_IS_DYNAMIC),
        int_attribute(4, TYPE_INET_SERVICE),
        // The length of a key, the set's description, and its id within this batch.
        int_attribute(5, 2),
        nested(9, &[int_attribute(1, capacity)]),
        int_attribute(10, 1),
    ];
    let mut batch = vec![
        netlink::message(BATCH_BEGIN, 0, &batch_header),
        command(NEW_TABLE, libc::NLM_F_CREATE, std::slice::from_ref(&table)),
        command(NEW_CHAIN, libc::NLM_F_CREATE, &[table.clone(), attribute(3, CHAIN), hook, attribute(7, b"filter\0")]),
        command(NEW_SET, libc::NLM_F_CREATE, &set),
    ];
    let mut rules = IP_VERSIONS.iter().flat_map(IpVersion::rules).peekable();
    while let Some(rule) = rules.next() {
        // Errors are reported in any case and in order, so the last message's acknowledgement speaks for them all.
        let ack = if rules.peek().is_none() { libc::NLM_F_ACK } else { 0 };
        let flags = libc::NLM_F_CREATE | libc::NLM_F_APPEND | ack;
        batch.push(command(NEW_RULE, flags, &[table.clone(), attribute(2, CHAIN), nested(4, &rule)]));
    }
    batch.push(netlink::message(BATCH_END, 0, &batch_header));

    let socket = netlink::socket(Some(rustix::net::netlink::NETFILTER))?;
    netlink::exchange(&socket, &batch.concat())?;
    Ok(socket)
}

/// The ports of loopback that have refused a connection, and have not accepted one since.
pub(crate) fn refused_ports(socket: &OwnedFd) -> io::Result<Vec<u16>> {
    const ELEMENTS: u16 = 3;
    const KEY: u16 = 1;

    let request = command(GET_ELEMENTS, libc::NLM_F_DUMP, &[attribute(1, TABLE), attribute(2, REFUSED_SET)]);
    let replies = netlink::exchange(socket, &request)?;
    let mut found: Vec<&[u8]> = replies.iter().filter_map(|reply| reply.get(size_of::<u32>()..)).collect();
    for kind in [ELEMENTS, LIST_ITEM, KEY, DATA_VALUE] {
        found = found.into_iter().flat_map(|attributes| netlink::values(attributes, kind)).collect();
    }
    Ok(found.into_iter().filter_map(|key| key.try_into().ok()).map(u16::from_be_bytes).collect())
}

impl IpVersion {
    /// Each rule, as the list of its expressions.
    fn rules(&self) -> [Vec<Vec<u8>>; 3] {
        let network =
            |offset, operator, value| match_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, operator, value);
        let tcp = |offset, value| match_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, libc::NFT_CMP_EQ, value);
        let is_tcp = [match_meta(libc::NFT_META_NFPROTO, self.family), match_meta(libc::NFT_META_L4PROTO, 6)].concat();
        let from_loopback = network(self.source_offset, libc::NFT_CMP_EQ, self.loopback);

        let mut capture = vec![is_tcp.clone()];
        for address in [self.loopback].into_iter().chain(self.own_address) {
            capture.push(network(self.destination_offset, libc::NFT_CMP_NEQ, address));
        }
        capture.push(expression(
            b"immediate\0",
            &[int_attribute(1, REGISTER), data_attribute(2, &CAPTURE_PORT.to_be_bytes())],
        ));
        capture.push(expression(b"tproxy\0", &[int_attribute(1, self.family.into()), int_attribute(3, REGISTER)]));

        // Only the reset that answers a SYN has the sequence number 0.
        let is_refusal = [tcp(TCP_FLAGS, &[RST_ACK]), tcp(TCP_SEQUENCE, &[0; 4])].concat();
        let refused = vec![is_tcp.clone(), from_loopback.clone(), is_refusal, update_refused_set(SET_ADD)];
        let accepted = vec![is_tcp, from_loopback, tcp(TCP_FLAGS, &[SYN_ACK]), update_refused_set(SET_DELETE)];
        [capture, refused, accepted]
    }
}

fn match_meta(key: c_int, value: u8) -> Vec<u8> {
    [expression(b"meta\0", &[int_attribute(1, REGISTER), int_attribute(2, key)]), compare(libc::NFT_CMP_EQ, &[value])]
        .concat()
}

fn match_payload(header: c_int, offset: usize, operator: c_int, value: &[u8]) -> Vec<u8> {
    [load_payload(header, offset, value.len()), compare(operator, value)].concat()
}

/// Adds the packet's source port to the set, or deletes it.
fn update_refused_set(operation: c_int) -> Vec<u8> {
    let update =
        expression(b"dynset\0", &[attribute(1, REFUSED_SET), int_attribute(3, operation), int_attribute(4, REGISTER)]);
    [load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_SOURCE_PORT, size_of::<u16>()), update].concat()
}

fn load_payload(header: c_int, offset: usize, length: usize) -> Vec<u8> {
    let [offset, length] = [offset, length].map(|small| c_int::try_from(small).unwrap_or(c_int::MAX));
    expression(
        b"payload\0",
        &[int_attribute(1, REGISTER), int_attribute(2, header), int_attribute(3, offset), int_attribute(4, length)],
    )
}

fn compare(operator: c_int, value: &[u8]) -> Vec<u8> {
    expression(b"cmp\0", &[int_attribute(1, REGISTER), int_attribute(2, operator), data_attribute(3, value)])
}

fn expression(name: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(LIST_ITEM, &[attribute(1, name), nested(2, attributes)])
}

fn data_attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(DATA_VALUE, value)])
}

fn int_attribute(kind: u16, value: c_int) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn command(kind: u8, flags: c_int, attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [&[FAMILY_INET, 0, 0, 0][..], &attributes.concat()].concat();
    netlink::message(u16::from_be_bytes([SUBSYSTEM, kind]), flags, &body)
}

//! This module installs the nftables rules of a sandbox's network namespace.
//!
//! The rules send every TCP connection that is not for the sandbox itself to the listener of weir's
//! proxy, on [`CAPTURE_PORT`]. They also record the ports on which the sandbox's own loopback has
//! refused a connection. In `nft` syntax, the rules for IPv4 are these, and those for IPv6 are
//! similar:
//!
//! ```text
//! ip daddr != { 127.0.0.0/8, 192.0.0.8 } meta l4proto tcp tproxy ip to :61443
//! ip saddr 127.0.0.0/8 tcp flags == rst|ack tcp sequence 0 add @refused { tcp sport }
//! ip saddr 127.0.0.0/8 tcp flags == syn|ack delete @refused { tcp sport }
//! ```
//!
//! `tproxy` rewrites nothing and tracks nothing. So both ends see the addresses that the program
//! asked for, and there is no table of connections to fill up, as there would be with `redirect`.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;

use libc::c_int;
use weir_limits::sandbox::REFUSED_PORTS;

use crate::netlink::{self, attribute, nested};
use crate::well_known::{CAPTURE_PORT, SANDBOX_ADDRESS};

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
const FAMILY_IPV4: u8 = 2;
const FAMILY_IPV6: u8 = 10;
const SET_ADD: c_int = 0;
const SET_DELETE: c_int = 2;
const PROTOCOL_TCP: u8 = 6;
/// Every expression here reads or writes this one register.
const REGISTER: c_int = libc::NFT_REG_1;

/// These are the attribute types, which are named `NFTA_*` in the kernel's header.
mod nfta {
    pub(super) const LIST_ELEM: u16 = 1;
    pub(super) const DATA_VALUE: u16 = 1;
    /// Tables, chains, sets and rules all name their table with this type.
    pub(super) const TABLE: u16 = 1;
    pub(super) const CHAIN_NAME: u16 = 3;
    pub(super) const CHAIN_HOOK: u16 = 4;
    pub(super) const CHAIN_TYPE: u16 = 7;
    pub(super) const HOOK_HOOKNUM: u16 = 1;
    pub(super) const HOOK_PRIORITY: u16 = 2;
    pub(super) const SET_NAME: u16 = 2;
    pub(super) const SET_FLAGS: u16 = 3;
    pub(super) const SET_KEY_TYPE: u16 = 4;
    pub(super) const SET_KEY_LEN: u16 = 5;
    pub(super) const SET_DESC: u16 = 9;
    pub(super) const SET_ID: u16 = 10;
    pub(super) const SET_DESC_SIZE: u16 = 1;
    pub(super) const SET_ELEM_LIST_SET: u16 = 2;
    pub(super) const SET_ELEM_LIST_ELEMENTS: u16 = 3;
    pub(super) const SET_ELEM_KEY: u16 = 1;
    pub(super) const RULE_CHAIN: u16 = 2;
    pub(super) const RULE_EXPRESSIONS: u16 = 4;
    pub(super) const EXPR_NAME: u16 = 1;
    pub(super) const EXPR_DATA: u16 = 2;
    /// The `immediate`, `meta`, `payload` and `cmp` expressions all name their register with this
    /// type.
    pub(super) const REGISTER: u16 = 1;
    pub(super) const IMMEDIATE_DATA: u16 = 2;
    pub(super) const META_KEY: u16 = 2;
    pub(super) const PAYLOAD_BASE: u16 = 2;
    pub(super) const PAYLOAD_OFFSET: u16 = 3;
    pub(super) const PAYLOAD_LEN: u16 = 4;
    pub(super) const CMP_OP: u16 = 2;
    pub(super) const CMP_DATA: u16 = 3;
    pub(super) const TPROXY_FAMILY: u16 = 1;
    pub(super) const TPROXY_REG_PORT: u16 = 3;
    pub(super) const DYNSET_SET_NAME: u16 = 1;
    pub(super) const DYNSET_OP: u16 = 3;
    pub(super) const DYNSET_SREG_KEY: u16 = 4;
}

// Offsets in a TCP header, and two values of its flags.
const TCP_SOURCE_PORT: usize = 0;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const SYN_ACK: u8 = 0x12;
const RST_ACK: u8 = 0x14;

/// The details that differ between the rules for IPv4 and those for IPv6.
struct IpVersion {
    family: u8,
    /// The positions of the two addresses in the IP header.
    source_offset: usize,
    destination_offset: usize,
    /// The first bytes of every loopback address.
    loopback: &'static [u8],
    /// The sandbox's other address, if it has one.
    own_address: Option<&'static [u8]>,
}

const IP_VERSIONS: [IpVersion; 2] = [
    IpVersion {
        family: FAMILY_IPV4,
        source_offset: 12,
        destination_offset: 16,
        loopback: &[127],
        own_address: Some(&SANDBOX_ADDRESS.octets()),
    },
    IpVersion {
        family: FAMILY_IPV6,
        source_offset: 8,
        destination_offset: 24,
        loopback: &Ipv6Addr::LOCALHOST.octets(),
        own_address: None,
    },
];

/// Installs all of the rules in the current network namespace, or none. Returns the socket for
/// [`refused_ports`].
pub(crate) fn install() -> io::Result<OwnedFd> {
    // This `nfgenmsg` has no family, version 0, and the subsystem as its 16-bit resource id.
    let batch_header = [0, 0, 0, SUBSYSTEM];
    let mut batch = vec![
        netlink::message(BATCH_BEGIN, 0, &batch_header),
        new_table(),
        new_chain(),
        new_refused_set()?,
    ];
    let mut rules = IP_VERSIONS.iter().flat_map(IpVersion::rules).peekable();
    while let Some(rule) = rules.next() {
        // The kernel always reports errors, in order, so acknowledging the last message covers them
        // all.
        let ack = if rules.peek().is_none() {
            libc::NLM_F_ACK
        } else {
            0
        };
        let flags = libc::NLM_F_CREATE | libc::NLM_F_APPEND | ack;
        let attributes = [
            table(),
            attribute(nfta::RULE_CHAIN, CHAIN),
            nested(nfta::RULE_EXPRESSIONS, &rule),
        ];
        batch.push(command(NEW_RULE, flags, &attributes));
    }
    batch.push(netlink::message(BATCH_END, 0, &batch_header));

    let socket = netlink::socket(Some(rustix::net::netlink::NETFILTER))?;
    netlink::exchange(&socket, &batch.concat())?;
    Ok(socket)
}

/// Returns the loopback ports that have refused a connection, and have not accepted one since.
pub(crate) fn refused_ports(socket: &OwnedFd) -> io::Result<Vec<u16>> {
    let request = command(
        GET_ELEMENTS,
        libc::NLM_F_DUMP,
        &[table(), attribute(nfta::SET_ELEM_LIST_SET, REFUSED_SET)],
    );
    let replies = netlink::exchange(socket, &request)?;

    // Skip each reply's four-byte header, and then descend through the nested attributes to the
    // keys.
    let mut values: Vec<&[u8]> = replies
        .iter()
        .filter_map(|reply| reply.get(size_of::<u32>()..))
        .collect();
    for kind in [
        nfta::SET_ELEM_LIST_ELEMENTS,
        nfta::LIST_ELEM,
        nfta::SET_ELEM_KEY,
        nfta::DATA_VALUE,
    ] {
        values = values
            .into_iter()
            .flat_map(|attributes| netlink::values(attributes, kind))
            .collect();
    }
    Ok(values
        .into_iter()
        .filter_map(|key| key.try_into().ok())
        .map(u16::from_be_bytes)
        .collect())
}

fn table() -> Vec<u8> {
    attribute(nfta::TABLE, TABLE)
}

fn new_table() -> Vec<u8> {
    command(NEW_TABLE, libc::NLM_F_CREATE, &[table()])
}

fn new_chain() -> Vec<u8> {
    const MANGLE_PRIORITY: c_int = -150;
    let hook = [
        int_attribute(nfta::HOOK_HOOKNUM, libc::NF_INET_PRE_ROUTING),
        int_attribute(nfta::HOOK_PRIORITY, MANGLE_PRIORITY),
    ];
    let attributes = [
        table(),
        attribute(nfta::CHAIN_NAME, CHAIN),
        nested(nfta::CHAIN_HOOK, &hook),
        attribute(nfta::CHAIN_TYPE, b"filter\0"),
    ];
    command(NEW_CHAIN, libc::NLM_F_CREATE, &attributes)
}

fn new_refused_set() -> io::Result<Vec<u8>> {
    const SET_IS_DYNAMIC: c_int = 0x20;
    const TYPE_INET_SERVICE: c_int = 13;
    const PORT_BYTES: c_int = 2;
    const ID_IN_BATCH: c_int = 1;

    let capacity = c_int::try_from(REFUSED_PORTS.row().default).map_err(io::Error::other)?;
    let attributes = [
        table(),
        attribute(nfta::SET_NAME, REFUSED_SET),
        int_attribute(nfta::SET_FLAGS, SET_IS_DYNAMIC),
        int_attribute(nfta::SET_KEY_TYPE, TYPE_INET_SERVICE),
        int_attribute(nfta::SET_KEY_LEN, PORT_BYTES),
        nested(
            nfta::SET_DESC,
            &[int_attribute(nfta::SET_DESC_SIZE, capacity)],
        ),
        int_attribute(nfta::SET_ID, ID_IN_BATCH),
    ];
    Ok(command(NEW_SET, libc::NLM_F_CREATE, &attributes))
}

impl IpVersion {
    /// Returns this version's three rules, each as the list of its expressions.
    fn rules(&self) -> [Vec<Vec<u8>>; 3] {
        let network = |offset, operator, value| {
            match_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, operator, value)
        };
        let tcp = |offset, value| {
            match_payload(
                libc::NFT_PAYLOAD_TRANSPORT_HEADER,
                offset,
                libc::NFT_CMP_EQ,
                value,
            )
        };
        let is_tcp = [
            match_meta(libc::NFT_META_NFPROTO, self.family),
            match_meta(libc::NFT_META_L4PROTO, PROTOCOL_TCP),
        ]
        .concat();
        let from_loopback = network(self.source_offset, libc::NFT_CMP_EQ, self.loopback);

        let mut capture = vec![is_tcp.clone()];
        for address in [self.loopback].into_iter().chain(self.own_address) {
            capture.push(network(self.destination_offset, libc::NFT_CMP_NEQ, address));
        }
        let port = data_attribute(nfta::IMMEDIATE_DATA, &CAPTURE_PORT.to_be_bytes());
        capture.push(expression(
            b"immediate\0",
            &[int_attribute(nfta::REGISTER, REGISTER), port],
        ));
        let family = int_attribute(nfta::TPROXY_FAMILY, self.family.into());
        capture.push(expression(
            b"tproxy\0",
            &[family, int_attribute(nfta::TPROXY_REG_PORT, REGISTER)],
        ));

        // Only the reset that answers a SYN has the sequence number 0.
        let is_refusal = [tcp(TCP_FLAGS, &[RST_ACK]), tcp(TCP_SEQUENCE, &[0; 4])].concat();
        let refused = vec![
            is_tcp.clone(),
            from_loopback.clone(),
            is_refusal,
            update_refused_set(SET_ADD),
        ];
        let accepted = vec![
            is_tcp,
            from_loopback,
            tcp(TCP_FLAGS, &[SYN_ACK]),
            update_refused_set(SET_DELETE),
        ];
        [capture, refused, accepted]
    }
}

fn match_meta(key: c_int, value: u8) -> Vec<u8> {
    let load = expression(
        b"meta\0",
        &[
            int_attribute(nfta::REGISTER, REGISTER),
            int_attribute(nfta::META_KEY, key),
        ],
    );
    [load, compare(libc::NFT_CMP_EQ, &[value])].concat()
}

fn match_payload(header: c_int, offset: usize, operator: c_int, value: &[u8]) -> Vec<u8> {
    [
        load_payload(header, offset, value.len()),
        compare(operator, value),
    ]
    .concat()
}

/// Returns the expressions that add the packet's source port to the set, or delete it.
fn update_refused_set(operation: c_int) -> Vec<u8> {
    let attributes = [
        attribute(nfta::DYNSET_SET_NAME, REFUSED_SET),
        int_attribute(nfta::DYNSET_OP, operation),
        int_attribute(nfta::DYNSET_SREG_KEY, REGISTER),
    ];
    let update = expression(b"dynset\0", &attributes);
    [
        load_payload(
            libc::NFT_PAYLOAD_TRANSPORT_HEADER,
            TCP_SOURCE_PORT,
            size_of::<u16>(),
        ),
        update,
    ]
    .concat()
}

fn load_payload(header: c_int, offset: usize, length: usize) -> Vec<u8> {
    let [offset, length] =
        [offset, length].map(|small| c_int::try_from(small).unwrap_or(c_int::MAX));
    let attributes = [
        int_attribute(nfta::REGISTER, REGISTER),
        int_attribute(nfta::PAYLOAD_BASE, header),
        int_attribute(nfta::PAYLOAD_OFFSET, offset),
        int_attribute(nfta::PAYLOAD_LEN, length),
    ];
    expression(b"payload\0", &attributes)
}

fn compare(operator: c_int, value: &[u8]) -> Vec<u8> {
    let attributes = [
        int_attribute(nfta::REGISTER, REGISTER),
        int_attribute(nfta::CMP_OP, operator),
        data_attribute(nfta::CMP_DATA, value),
    ];
    expression(b"cmp\0", &attributes)
}

fn expression(name: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(
        nfta::LIST_ELEM,
        &[
            attribute(nfta::EXPR_NAME, name),
            nested(nfta::EXPR_DATA, attributes),
        ],
    )
}

fn data_attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(nfta::DATA_VALUE, value)])
}

fn int_attribute(kind: u16, value: c_int) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

/// Encodes one nftables message.
fn command(kind: u8, flags: c_int, attributes: &[Vec<u8>]) -> Vec<u8> {
    // The body begins with an `nfgenmsg`: the family, version 0, and no resource id.
    let body = [&[FAMILY_INET, 0, 0, 0][..], &attributes.concat()].concat();
    netlink::message(u16::from_be_bytes([SUBSYSTEM, kind]), flags, &body)
}

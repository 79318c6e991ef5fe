//! This module builds the socket filter that throttles the senders of a DNS flood. The filter is a
//! classic BPF program, with the constants of `linux/filter.h`.

use socket2::SockFilter;

// These are the opcodes. `SockFilter::new` takes an opcode, the numbers of instructions to skip if
// a condition holds and if it does not, and an operand.
const LOAD_HALF_WORD: u16 = 0x28;
const LOAD_WORD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

/// The filter of a UDP socket sees the UDP header first, which starts with the source port.
const SOURCE_PORT_OFFSET: u32 = 0;
/// Loading from this offset (`SKF_AD_OFF + SKF_AD_RANDOM`) yields a random number.
const RANDOM_NUMBER_OFFSET: u32 = 0xffff_f038;
/// A throttled datagram passes only if these bits of a random number are all zero, which is one
/// time in 256.
const SAMPLE_MASK: u32 = 0xff;

// A filter returns the number of bytes of the datagram to keep.
const PASS: SockFilter = SockFilter::new(RETURN, 0, 0, u32::MAX);
const DROP: SockFilter = SockFilter::new(RETURN, 0, 0, 0);

/// Returns a program that drops most datagrams from `ports`, and passes all others.
///
/// The few that pass show the receiver whether a flood is still going on. A jump can skip at most
/// 255 instructions, so any ports beyond that number are not throttled.
pub(super) fn throttle_ports(ports: impl ExactSizeIterator<Item = u16>) -> Vec<SockFilter> {
    let count = u8::try_from(ports.len()).unwrap_or(u8::MAX);
    let mut program = vec![SockFilter::new(LOAD_HALF_WORD, 0, 0, SOURCE_PORT_OFFSET)];

    // A match jumps over the remaining comparisons and the `PASS` that follows them.
    for (port, distance) in ports.zip((1..=count).rev()) {
        program.push(SockFilter::new(JUMP_IF_EQUAL, distance, 0, port.into()));
    }
    program.push(PASS);

    // This part is reached only for a throttled port. If any sampled bit is set, it skips `PASS`
    // and drops the datagram.
    program.push(SockFilter::new(LOAD_WORD, 0, 0, RANDOM_NUMBER_OFFSET));
    program.push(SockFilter::new(JUMP_IF_ANY_BIT, 1, 0, SAMPLE_MASK));
    program.extend([PASS, DROP]);
    program
}

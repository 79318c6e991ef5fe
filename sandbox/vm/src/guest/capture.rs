//! Sending connections for any address and port to one listener.
//!
//! Init is root in its own kernel, so it needs none of the native sandbox's seccomp. A socket-lookup program hands
//! the listener whatever is not for the guest itself, and the connection keeps the address that was asked for.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};

use weir_native::well_known::SANDBOX_ADDRESS;
use weir_sys::bpf::{Instruction, attach_socket_lookup};

/// Captures for as long as the result is open.
pub(super) fn send_to(listener: &TcpListener) -> io::Result<OwnedFd> {
    attach_socket_lookup(listener.as_fd(), program)
}

fn program(map: i32) -> Vec<Instruction> {
    // Offsets in `bpf_sk_lookup`, and the kernel's functions.
    const FAMILY: i16 = 8;
    const PROTOCOL: i16 = 12;
    const IPV4: i16 = 40;
    const IPV6: i16 = 44;
    const FIND: i32 = 1;
    const RELEASE: i32 = 86;
    const ASSIGN: i32 = 124;
    // Where a jump can go.
    const AT_IPV6: i16 = 9;
    const AT_CAPTURE: i16 = 17;
    const AT_END: i16 = 31;
    const IF_EQUAL: u8 = 0x16;
    const IF_NOT: u8 = 0x56;
    const IF_NULL: u8 = 0x15;

    let load = |offset| Instruction(0x61, 2 | 6 << 4, offset, 0);
    let copy = |to: u8, from: u8| Instruction(0xbf, to | from << 4, 0, 0);
    let set = |to, number| Instruction(0xb7, to, 0, number);
    let call = |function| Instruction(0x85, 0, 0, function);
    let jump = |test, number, to| Instruction(test, 2, to, number);
    let mut code = vec![
        copy(6, 1),
        load(PROTOCOL),
        jump(IF_NOT, libc::IPPROTO_TCP, AT_END),
        load(FAMILY),
        jump(IF_NOT, libc::AF_INET, AT_IPV6),
        load(IPV4),
        jump(IF_EQUAL, i32::from_le_bytes(SANDBOX_ADDRESS.octets()), AT_END),
        // Its first byte alone.
        Instruction(0x54, 2, 0, 0xff),
        jump(IF_EQUAL, 127, AT_END),
    ];
    // Anything but ::1. An IPv4 connection reads as zeros here.
    for offset in [0, 4, 8] {
        code.extend([load(IPV6 + offset), jump(IF_NOT, 0, AT_CAPTURE)]);
    }
    code.extend([
        load(IPV6 + 12),
        jump(IF_EQUAL, i32::from_le_bytes([0, 0, 0, 1]), AT_END),
        // The key, on the stack, and the map, whose number takes two instructions.
        Instruction(0x62, 10, -4, 0),
        copy(2, 10),
        Instruction(0x07, 2, 0, -4),
        Instruction(0x18, 1 | 1 << 4, 0, map),
        Instruction(0, 0, 0, 0),
        call(FIND),
        Instruction(IF_NULL, 0, AT_END, 0),
        copy(7, 0),
        copy(1, 6),
        copy(2, 7),
        set(3, 0),
        call(ASSIGN),
        copy(1, 7),
        call(RELEASE),
        // Pass, with or without a socket.
        set(0, 1),
        Instruction(0x95, 0, 0, 0),
    ]);
    // A jump counts from the instruction after it.
    for (after, instruction) in (1..).zip(&mut code).filter(|(_, it)| [IF_EQUAL, IF_NOT, IF_NULL].contains(&it.0)) {
        instruction.2 -= after;
    }
    code
}

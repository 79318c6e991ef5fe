//! Captures the guest's outbound TCP connections with an eBPF socket-lookup (`sk_lookup`) program.
//!
//! The program steers every connection that is not for the guest itself to one listener, and the
//! accepted socket keeps the address that the client asked for. The native sandbox needs seccomp
//! for this job, but init is root in its own kernel.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use weir_native::well_known::SANDBOX_ADDRESS;
use weir_sys::bpf::{Instruction, attach_socket_lookup};

// Offsets of fields in `struct bpf_sk_lookup`.
const FAMILY: i16 = 8;
const PROTOCOL: i16 = 12;
const LOCAL_IP4: i16 = 40;
const LOCAL_IP6: i16 = 44;

// Numbers of the kernel's helper functions.
const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;

// Opcodes. The conditional jumps compare a register with an immediate value.
const LOAD_WORD: u8 = 0x61;
const LOAD_DOUBLE_IMMEDIATE: u8 = 0x18;
const STORE_WORD_IMMEDIATE: u8 = 0x62;
const MOVE_REGISTER: u8 = 0xbf;
const MOVE_IMMEDIATE: u8 = 0xb7;
const ADD_IMMEDIATE: u8 = 0x07;
const AND_32_IMMEDIATE: u8 = 0x54;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_32_IF_EQUAL: u8 = 0x16;
const JUMP_32_IF_NOT_EQUAL: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// Registers. R0 holds results, R1 to R3 hold arguments, and R6 and R7 survive calls.
const R0: u8 = 0;
const R1: u8 = 1;
const R2: u8 = 2;
const R3: u8 = 3;
const CONTEXT: u8 = 6;
const LISTENER: u8 = 7;
const FRAME_POINTER: u8 = 10;
/// As the source register of a 64-bit load, this marks the immediate value as a map's descriptor.
const PSEUDO_MAP_FD: u8 = 1;

// Indexes of the instructions that jumps go to.
const LABEL_IPV6: i16 = 9;
const LABEL_CAPTURE: i16 = 17;
const LABEL_PASS: i16 = 31;

/// The verdict that lets the lookup go on, with the socket that the program assigned if it assigned
/// one.
const SK_PASS: i32 = 1;

/// Steers connections to `listener` for as long as the returned descriptor is open.
pub(super) fn steer_connections_to(listener: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    attach_socket_lookup(listener, assemble)
}

/// Assembles the program. `socket_map` is the descriptor of a map that holds the listener under the
/// key 0.
fn assemble(socket_map: i32) -> Vec<Instruction> {
    // An instruction is an opcode, its two registers packed into one byte, an offset and an
    // immediate value.
    let registers = |destination: u8, source: u8| destination | source << 4;
    let load_field = |offset| Instruction(LOAD_WORD, registers(R2, CONTEXT), offset, 0);
    let copy =
        |destination, source| Instruction(MOVE_REGISTER, registers(destination, source), 0, 0);
    let set = |destination, value| Instruction(MOVE_IMMEDIATE, destination, 0, value);
    let call = |helper| Instruction(CALL, 0, 0, helper);
    let if_field_is = |value, label| Instruction(JUMP_32_IF_EQUAL, R2, label, value);
    let if_field_is_not = |value, label| Instruction(JUMP_32_IF_NOT_EQUAL, R2, label, value);

    let mut code = vec![
        copy(CONTEXT, R1),
        load_field(PROTOCOL),
        if_field_is_not(libc::IPPROTO_TCP, LABEL_PASS),
        load_field(FAMILY),
        if_field_is_not(libc::AF_INET, LABEL_IPV6),
        // The guest's own address and 127.0.0.0/8 are not captured. The address is in network
        // order, so its first octet is the low byte.
        load_field(LOCAL_IP4),
        if_field_is(i32::from_le_bytes(SANDBOX_ADDRESS.octets()), LABEL_PASS),
        Instruction(AND_32_IMMEDIATE, R2, 0, 0xff),
        if_field_is(127, LABEL_PASS),
        // LABEL_IPV6: ::1 is not captured. For an IPv4 connection this field reads as zeros, so
        // that falls through.
        load_field(LOCAL_IP6),
        if_field_is_not(0, LABEL_CAPTURE),
        load_field(LOCAL_IP6 + 4),
        if_field_is_not(0, LABEL_CAPTURE),
        load_field(LOCAL_IP6 + 8),
        if_field_is_not(0, LABEL_CAPTURE),
        load_field(LOCAL_IP6 + 12),
        if_field_is(i32::from_le_bytes([0, 0, 0, 1]), LABEL_PASS),
        // LABEL_CAPTURE: look the listener up, with the key on the stack. Loading the map takes two
        // instructions.
        Instruction(STORE_WORD_IMMEDIATE, FRAME_POINTER, -4, 0),
        copy(R2, FRAME_POINTER),
        Instruction(ADD_IMMEDIATE, R2, 0, -4),
        Instruction(
            LOAD_DOUBLE_IMMEDIATE,
            registers(R1, PSEUDO_MAP_FD),
            0,
            socket_map,
        ),
        Instruction(0, 0, 0, 0),
        call(MAP_LOOKUP_ELEM),
        Instruction(JUMP_IF_EQUAL, R0, LABEL_PASS, 0),
        // Assign the connection to the listener, and release the reference that the lookup took.
        copy(LISTENER, R0),
        copy(R1, CONTEXT),
        copy(R2, LISTENER),
        set(R3, 0),
        call(SK_ASSIGN),
        copy(R1, LISTENER),
        call(SK_RELEASE),
        // LABEL_PASS
        set(R0, SK_PASS),
        Instruction(EXIT, 0, 0, 0),
    ];

    // Each jump's label becomes an offset from the instruction after the jump.
    for (next_index, Instruction(opcode, _, offset, _)) in (1..).zip(&mut code) {
        if [JUMP_IF_EQUAL, JUMP_32_IF_EQUAL, JUMP_32_IF_NOT_EQUAL].contains(opcode) {
            *offset -= next_index;
        }
    }
    code
}

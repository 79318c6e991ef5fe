//! This module loads an eBPF socket-lookup (`sk_lookup`) program, with which a VM's guest sends
//! every outgoing connection to one listener.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use crate::syscall::{checked, new_fd};

// These numbers are from linux/bpf.h.
const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_PROG_LOAD: u32 = 5;
const BPF_LINK_CREATE: u32 = 28;
const BPF_MAP_TYPE_SOCKMAP: u32 = 15;
const BPF_PROG_TYPE_SK_LOOKUP: u32 = 30;
const BPF_SK_LOOKUP: u32 = 36;
/// The position of `expected_attach_type` among the 32-bit words of the attributes of
/// `BPF_PROG_LOAD`.
const ATTACH_TYPE_WORD: usize = 17;

/// One eBPF instruction. Its fields are the opcode, the two registers, the offset and the immediate
/// value.
#[repr(C)]
pub struct Instruction(pub u8, pub u8, pub i16, pub i32);

/// Attaches a socket-lookup program to the current network namespace, for as long as the returned
/// link is open.
///
/// `program` is given the descriptor of a socket map that holds `listener` under the key 0, and
/// returns the code.
pub fn attach_socket_lookup(
    listener: BorrowedFd<'_>,
    program: impl FnOnce(RawFd) -> Vec<Instruction>,
) -> io::Result<OwnedFd> {
    let namespace = File::open("/proc/self/ns/net")?;
    let map = create_socket_map(listener)?;
    let loaded = load_program(&program(map.as_raw_fd()))?;
    // SAFETY: the attributes hold no address, and the command returns a new descriptor.
    unsafe {
        new_fd(bpf(
            BPF_LINK_CREATE,
            &[fd_word(&loaded), fd_word(&namespace), BPF_SK_LOOKUP],
        ))
    }
}

fn create_socket_map(listener: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    const KEY_BYTES: u32 = 4;
    const VALUE_BYTES: u32 = 4;
    const MAX_ENTRIES: u32 = 1;
    // SAFETY: the attributes hold no address, and the command returns a new descriptor.
    let map = unsafe {
        new_fd(bpf(
            BPF_MAP_CREATE,
            &[BPF_MAP_TYPE_SOCKMAP, KEY_BYTES, VALUE_BYTES, MAX_ENTRIES],
        ))
    }?;

    let key = 0u32;
    let value = fd_word(listener);
    let [key_low, key_high] = address_words(&raw const key);
    let [value_low, value_high] = address_words(&raw const value);
    // SAFETY: the key and the value have the sizes that the map was created with, and outlive the
    // call.
    checked(unsafe {
        bpf(
            BPF_MAP_UPDATE_ELEM,
            &[fd_word(&map), 0, key_low, key_high, value_low, value_high],
        )
    })?;
    Ok(map)
}

fn load_program(code: &[Instruction]) -> io::Result<OwnedFd> {
    let length = u32::try_from(code.len()).map_err(io::Error::other)?;
    let [code_low, code_high] = address_words(code.as_ptr());
    let [licence_low, licence_high] = address_words(c"".as_ptr());
    let leading = [
        BPF_PROG_TYPE_SK_LOOKUP,
        length,
        code_low,
        code_high,
        licence_low,
        licence_high,
    ];

    let mut attributes = [0; ATTACH_TYPE_WORD + 1];
    attributes[..leading.len()].copy_from_slice(&leading);
    attributes[ATTACH_TYPE_WORD] = BPF_SK_LOOKUP;
    // SAFETY: the code and the licence outlive the call, and the command returns a new descriptor.
    unsafe { new_fd(bpf(BPF_PROG_LOAD, &attributes)) }
}

/// Makes the `bpf` system call. `attributes` are the leading 32-bit words of the command's
/// `bpf_attr`.
///
/// # Safety
///
/// Every address among the attributes must be valid for what the command does with it.
unsafe fn bpf(command: u32, attributes: &[u32]) -> i64 {
    // SAFETY: the kernel reads `attributes`, and the caller guarantees the addresses in it.
    unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    }
}

fn fd_word(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd().cast_unsigned()
}

/// Splits an address into its low and high 32-bit words.
fn address_words<T>(pointer: *const T) -> [u32; 2] {
    let [a, b, c, d, e, f, g, h] = (pointer.expose_provenance() as u64).to_le_bytes();
    [
        u32::from_le_bytes([a, b, c, d]),
        u32::from_le_bytes([e, f, g, h]),
    ]
}

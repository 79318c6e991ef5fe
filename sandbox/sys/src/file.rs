//! This module has file operations that the standard library lacks.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::syscall::checked;

/// `F_SETSIG` has this number on every architecture that weir runs on.
const F_SETSIG: libc::c_int = 10;
/// The `statfs` magic numbers of NFS and of two versions of SMB.
const NETWORK_FILE_SYSTEMS: [rustix::fs::FsWord; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// Returns whether some process has the file open for writing.
///
/// This asks for a read lease, which the kernel denies while there is a writer. It returns `false`
/// when the kernel cannot tell, as for another user's file.
pub fn is_being_written(file: &File) -> bool {
    let fd = file.as_raw_fd();
    // SAFETY: these calls take only integers. A writer that arrives during the lease raises SIGURG,
    // which is ignored by default.
    let lease = unsafe {
        if libc::fcntl(fd, F_SETSIG, libc::SIGURG) == -1 {
            return false;
        }
        let lease = checked(libc::fcntl(fd, libc::F_SETLEASE, libc::F_RDLCK));
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK);
        lease
    };
    // A network file system returns the same error when it merely has no lease to give.
    let is_local =
        rustix::fs::fstatfs(file).is_ok_and(|stat| !NETWORK_FILE_SYSTEMS.contains(&stat.f_type));
    is_local && lease.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Closes `fd`, and returns the error that dropping it would discard.
pub fn close(fd: OwnedFd) -> io::Result<()> {
    // SAFETY: we own the descriptor, and do not use it again.
    checked(unsafe { libc::close(fd.into_raw_fd()) })?;
    Ok(())
}

/// Writes all of `bytes`. It blocks even if another program has made the stream non-blocking.
pub fn write_all(stream: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => {
                // If the wait fails, the next write reports why.
                let _ = rustix::event::poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None);
            }
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

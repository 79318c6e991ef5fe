//! This module installs seccomp filters, and receives the user notifications that a filter can
//! send.
//!
//! The rules themselves are in the `seccomp` module of `weir-native`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use libc::sock_filter;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::syscall::{checked, new_fd};

/// Installs a filter on the calling thread. This is safe to call between `fork` and `exec`.
pub fn install_filter(code: &[sock_filter]) -> io::Result<()> {
    set_mode_filter(code, 0)?;
    Ok(())
}

/// Installs a filter that returns `SECCOMP_RET_USER_NOTIF` for some calls, and returns the
/// descriptor for a [`Listener`].
pub fn install_filter_with_listener(code: &[sock_filter]) -> io::Result<OwnedFd> {
    // Once the listener has received a call, only a fatal signal interrupts that call.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let returned = set_mode_filter(code, flags)?;
    // SAFETY: with `NEW_LISTENER`, the call returns a new descriptor.
    unsafe { new_fd(returned) }
}

fn set_mode_filter(code: &[sock_filter], flags: libc::c_ulong) -> io::Result<i64> {
    let len = code.len().try_into().map_err(|_| Errno::TOOBIG)?;
    let program = libc::sock_fprog {
        len,
        filter: code.as_ptr().cast_mut(),
    };
    // SAFETY: `program` points to `len` instructions, which outlive the call; the kernel copies
    // them.
    checked(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    })
}

/// The receiving end of a filter's user notifications.
pub struct Listener(OwnedFd);

/// A system call that is suspended until the [`Listener`] responds.
pub type Notification = libc::seccomp_notif;

/// What the [`Listener`] does with a suspended system call.
pub enum Response {
    /// The kernel runs the call as it was made.
    Continue,
    /// The call is not run, and returns this result.
    Return(Result<(), Errno>),
}

impl Listener {
    /// Wraps a descriptor that [`install_filter_with_listener`] returned, usually in another
    /// process.
    pub fn new(fd: OwnedFd) -> Listener {
        Listener(fd)
    }

    /// Blocks until a call is suspended. Returns `None` once no process uses the filter any more.
    pub fn receive(&self) -> Option<Notification> {
        loop {
            let mut ready = [PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None)).ok()?;
            if ready[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            // SAFETY: the structure is plain data. The request needs it zeroed, and fills it in.
            unsafe {
                let mut call: Notification = mem::zeroed();
                if libc::ioctl(
                    self.0.as_raw_fd(),
                    libc::SECCOMP_IOCTL_NOTIF_RECV,
                    &raw mut call,
                ) == 0
                {
                    return Some(call);
                }
            }
        }
    }

    /// Returns whether the caller is still waiting, which proves that its pid has not been reused.
    pub fn is_pending(&self, call: &Notification) -> bool {
        // SAFETY: this request reads one `u64`.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
                &raw const call.id,
            ) != -1
        }
    }

    /// Lets the suspended call go on. This does nothing if the caller has died.
    pub fn respond(&self, call: &Notification, response: Response) {
        const USER_NOTIF_FLAG_CONTINUE: u32 = 1;
        let mut reply = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: 0,
            flags: 0,
        };
        match response {
            Response::Continue => reply.flags = USER_NOTIF_FLAG_CONTINUE,
            Response::Return(Ok(())) => {}
            Response::Return(Err(errno)) => reply.error = -errno.raw_os_error(),
        }
        // SAFETY: this request reads one `seccomp_notif_resp`.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw mut reply,
            )
        };
    }
}

//! A running QEMU process, and the evidence that explains its failure: the end of its console
//! output, and any error on its disk.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;

use weir_limits::vm::CONSOLE_BYTES;
use weir_limits::{Limits, lock};
use weir_sys::process::ChildProcess;

use super::qmp::Monitor;
use crate::error::VmError;
use crate::tools::QEMU;

/// A QEMU process. Dropping it kills the process.
pub(crate) struct QemuProcess {
    child: Arc<ChildProcess>,
    /// The socket of a second QMP monitor, which is used only to listen for events.
    events_socket: UnixStream,
    /// The operating system's message for the first error on the guest's disk.
    disk_failure: Arc<OnceLock<String>>,
    /// The last `vm.console_bytes` that QEMU and the guest's console printed.
    console_tail: Arc<Mutex<VecDeque<u8>>>,
    console_thread: Mutex<Option<thread::JoinHandle<()>>>,
}

impl QemuProcess {
    /// Calls `spawn` on a new thread, which then reads `output` until QEMU exits.
    ///
    /// QEMU's parent-death signal fires when the thread that spawned it ends, so that thread must
    /// last as long as QEMU does.
    pub(super) fn start(
        spawn: impl FnOnce() -> io::Result<ChildProcess> + Send + 'static,
        output: PipeReader,
        events_socket: UnixStream,
        limits: &Limits,
    ) -> io::Result<QemuProcess> {
        let console_tail = Arc::<Mutex<VecDeque<u8>>>::default();
        let thread_tail = Arc::clone(&console_tail);
        let max_bytes = limits.size(CONSOLE_BYTES);
        let (child_sender, child_receiver) = mpsc::sync_channel(1);
        let console_thread = thread::Builder::new()
            .name("weir-qemu".into())
            .spawn(move || {
                let _ = child_sender.send(spawn());
                keep_tail(output, &thread_tail, max_bytes);
            })?;

        let child = child_receiver.recv().map_err(io::Error::other)??;
        Ok(QemuProcess {
            child: Arc::new(child),
            events_socket,
            disk_failure: Arc::default(),
            console_tail,
            console_thread: Mutex::new(Some(console_thread)),
        })
    }

    /// Starts a thread that kills QEMU at the first error on the guest's disk. It must be called
    /// before the guest runs.
    ///
    /// A guest that was told of a failed write would carry on, and later read zeros in place of its
    /// data. So QEMU is configured to pause the guest instead, which leaves the disk as a power
    /// failure would.
    pub(crate) fn watch_disk(&self, limits: &Limits) -> io::Result<()> {
        let mut events = Monitor::connect(self.events_socket.try_clone()?, limits)?;
        let child = Arc::downgrade(&self.child);
        let disk_failure = Arc::clone(&self.disk_failure);
        thread::Builder::new()
            .name("weir-disk".into())
            .spawn(move || {
                let Ok(cause) = events.wait_for_disk_error() else {
                    return;
                };
                disk_failure.get_or_init(|| cause);
                if let Some(child) = child.upgrade() {
                    child.kill_and_wait();
                }
            })?;
        Ok(())
    }

    /// Returns the disk error that ended the guest, if there was one.
    pub(crate) fn disk_failure(&self) -> Option<VmError> {
        self.disk_failure.get().cloned().map(VmError::Disk)
    }

    /// Kills QEMU, and waits until all of its output has been read. Returns its exit code if it had
    /// exited by itself.
    pub(crate) fn kill(&self) -> Option<i32> {
        let exit_code = self.child.kill_and_wait();
        if let Some(thread) = lock(&self.console_thread).take() {
            let _ = thread.join();
        }
        exit_code
    }

    /// Kills QEMU, and returns the best explanation for `error`, which may be only a symptom of
    /// QEMU's own failure.
    pub(crate) fn kill_and_diagnose(&self, error: VmError) -> VmError {
        let exit_code = self.kill();
        if let Some(failure) = self.disk_failure() {
            return failure;
        }
        let console = printable_text(&mut lock(&self.console_tail));
        if !console.is_empty() {
            return VmError::Console {
                source: Box::new(error),
                console,
            };
        }
        match exit_code {
            // The child cannot print before `exec`, so it reports a failure there by exiting with
            // the `errno`.
            Some(errno @ 1..) => VmError::Operation {
                action: "confine and start",
                path: Some(QEMU.program.into()),
                source: io::Error::from_raw_os_error(errno),
            },
            _ => error,
        }
    }
}

/// Reads `output` to its end, keeping only the last `max_bytes` in `tail`.
fn keep_tail(mut output: impl Read, tail: &Mutex<VecDeque<u8>>, max_bytes: usize) {
    let mut buffer = vec![0; max_bytes];
    loop {
        let count = match output.read(&mut buffer) {
            Ok(count @ 1..) => count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        let mut tail = lock(tail);
        let excess = (tail.len() + count).saturating_sub(max_bytes);
        tail.drain(..excess);
        tail.extend(&buffer[..count]);
    }
}

/// Converts console output, which the guest controls, to text that is safe to show on a terminal.
fn printable_text(tail: &mut VecDeque<u8>) -> String {
    let text = String::from_utf8_lossy(tail.make_contiguous()).replace('\r', "");
    weir_text::printable(text.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tail_of_the_console_is_kept_and_it_is_sanitized() {
        let tail = Mutex::default();
        let max_bytes = Limits::default().size(CONSOLE_BYTES);
        keep_tail(
            format!("{}\x1b[2J\r\nend", "x".repeat(100_000)).as_bytes(),
            &tail,
            max_bytes,
        );
        assert_eq!(lock(&tail).len(), max_bytes);
        assert!(printable_text(&mut lock(&tail)).ends_with("x\u{fffd}[2J\nend"));
    }
}

//! A minimal blocking client for QMP, QEMU's monitor protocol.
//!
//! Each command and each reply is one line of JSON, and events may arrive between them. A guest may
//! have compromised QEMU, so replies are bounded in size and time, and their text is sanitized.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::backend::MEMORY;
use weir_limits::vm::{ANSWER, MESSAGE_BYTES};

use crate::{blocking, message};

const MIGRATION_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The block size for copying a guest's memory. On its own, `io::copy` would move 8 KiB at a time.
const MIGRATION_BUFFER_BYTES: usize = 256 * 1024;
/// A migration bandwidth, in bytes a second, that is in effect unlimited. QEMU's default is meant
/// to spare a network.
const UNLIMITED_BANDWIDTH: u64 = 1 << 40;

/// A connection to one of QEMU's monitors.
pub(crate) struct Monitor {
    socket: BufReader<UnixStream>,
    limits: Limits,
    last_command_id: u64,
}

impl Monitor {
    /// Performs the QMP handshake on `socket`.
    pub(crate) fn connect(socket: UnixStream, limits: &Limits) -> io::Result<Monitor> {
        set_timeouts(&socket, limits)?;
        let mut monitor = Monitor {
            socket: BufReader::new(socket),
            limits: limits.clone(),
            last_command_id: 0,
        };
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    /// Lets the guest's processors run.
    pub(crate) fn run_guest(&mut self) -> io::Result<()> {
        self.execute("cont", json!({}))?;
        Ok(())
    }

    /// Pauses the guest's processors.
    pub(crate) fn pause_guest(&mut self) -> io::Result<()> {
        self.execute("stop", json!({}))?;
        Ok(())
    }

    /// Returns the versioned machine type, such as `pc-q35-7.2`.
    pub(crate) fn machine_type(&mut self) -> io::Result<String> {
        let class = self.execute("qom-get", json!({"path": "/machine", "property": "type"}))?;
        let name = class
            .as_str()
            .and_then(|class| class.strip_suffix("-machine"))
            .ok_or_else(message::malformed)?;
        // The name goes on a later command line, where a comma would begin an option.
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        {
            return Err(message::malformed());
        }
        Ok(name.to_owned())
    }

    /// Writes the memory and device state of a paused guest to `snapshot`.
    pub(crate) fn save_memory(&mut self, snapshot: &mut impl Write) -> io::Result<()> {
        self.execute(
            "migrate-set-parameters",
            json!({"max-bandwidth": UNLIMITED_BANDWIDTH}),
        )?;
        // Nothing changes while the guest is paused, so each page is sent once, and twice the
        // memory is a safe bound.
        let max_bytes = 2 * self.limits.get(MEMORY);
        let outgoing = self.start_migration("migrate")?;
        self.copy_migration_stream(outgoing.take(max_bytes), snapshot)?;
        self.wait_for_migration()
    }

    /// Loads what [`Monitor::save_memory`] wrote, into a QEMU that was started with
    /// `-incoming defer`.
    pub(crate) fn load_memory(&mut self, snapshot: impl Read) -> io::Result<()> {
        let incoming = self.start_migration("migrate-incoming")?;
        self.copy_migration_stream(snapshot, incoming)?;
        self.wait_for_migration()
    }

    /// Waits until QEMU has noticed that a migration was abandoned, if one was started. The guest
    /// may not run before that.
    pub(crate) fn wait_for_abandoned_migration(&mut self) -> io::Result<()> {
        if self
            .execute("query-migrate", json!({}))?
            .get("status")
            .is_some()
        {
            let _ = self.wait_for_migration();
        }
        Ok(())
    }

    /// Waits, with no timeout, until a read or a write on one of the guest's disks fails. Returns
    /// the cause.
    pub(super) fn wait_for_disk_error(&mut self) -> io::Result<String> {
        self.socket.get_ref().set_read_timeout(None)?;
        loop {
            let message = self.read_message()?;
            if message["event"] == "BLOCK_IO_ERROR" {
                let reason = message["data"]["reason"]
                    .as_str()
                    .unwrap_or("QEMU gave no cause");
                return Ok(weir_text::printable(reason));
            }
        }
    }

    /// Starts a migration over a new socket pair, and returns the host's end. QEMU never gets
    /// access to the snapshot's file.
    fn start_migration(&mut self, command: &str) -> io::Result<UnixStream> {
        let (host_end, qemu_end) = UnixStream::pair()?;
        self.execute_with_fds("getfd", json!({"fdname": "memory"}), &[qemu_end.as_fd()])?;
        self.execute(command, json!({"uri": "fd:memory"}))?;
        set_timeouts(&host_end, &self.limits)?;
        Ok(host_end)
    }

    /// Copies a migration stream, and then drops both ends, which closes the migration's socket.
    fn copy_migration_stream(&self, reader: impl Read, mut writer: impl Write) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(MIGRATION_BUFFER_BYTES, reader);
        io::copy(&mut reader, &mut writer).map_err(|error| name_timeout(error, &self.limits))?;
        Ok(())
    }

    fn wait_for_migration(&mut self) -> io::Result<()> {
        let deadline = blocking::answer_deadline(&self.limits);
        while Instant::now() < deadline {
            match self.execute("query-migrate", json!({}))?["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => return Err(io::Error::other("QEMU gave up")),
                _ => thread::sleep(MIGRATION_POLL_INTERVAL),
            }
        }
        Err(blocking::timeout_error(&self.limits))
    }

    fn execute(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.execute_with_fds(command, arguments, &[])
    }

    /// Sends a command, with at most one descriptor, and returns its result.
    fn execute_with_fds(
        &mut self,
        command: &str,
        arguments: Value,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<Value> {
        self.last_command_id += 1;
        let line = format!(
            "{}\n",
            json!({"execute": command, "arguments": arguments, "id": self.last_command_id})
        );
        let mut control_space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut control_space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        rustix::net::sendmsg(
            self.socket.get_ref(),
            &[IoSlice::new(line.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;

        let deadline = blocking::answer_deadline(&self.limits);
        while Instant::now() < deadline {
            let mut message = self.read_message()?;
            // The greeting, events and late replies to earlier commands are skipped.
            if message["id"] != self.last_command_id {
                continue;
            }
            if let Some(cause) = message["error"]["desc"].as_str() {
                return Err(io::Error::other(weir_text::printable(cause)));
            }
            return Ok(message
                .get_mut("return")
                .map(Value::take)
                .unwrap_or_default());
        }
        Err(blocking::timeout_error(&self.limits))
    }

    fn read_message(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        let mut bounded = (&mut self.socket).take(self.limits.get(MESSAGE_BYTES) + 1);
        let length = bounded
            .read_until(b'\n', &mut line)
            .map_err(|error| name_timeout(error, &self.limits))?;
        if length == 0 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "QEMU has ended",
            ));
        }
        self.limits
            .check(MESSAGE_BYTES, length)
            .map_err(io::Error::other)?;
        serde_json::from_slice(&line).map_err(|_| message::malformed())
    }
}

fn set_timeouts(socket: &UnixStream, limits: &Limits) -> io::Result<()> {
    socket.set_read_timeout(Some(limits.time(ANSWER)))?;
    socket.set_write_timeout(Some(limits.time(ANSWER)))
}

/// Replaces a socket's timeout, which appears as `WouldBlock`, with an error that names
/// `vm.answer_timeout`.
fn name_timeout(error: io::Error, limits: &Limits) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock {
        blocking::timeout_error(limits)
    } else {
        error
    }
}

//! QEMU's monitor: a line of JSON each way for a command, with events in between.

use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_limits::Limits;
use weir_limits::vm::{ANSWER, MESSAGE_BYTES};

use super::{message, patient};

const POLL: Duration = Duration::from_millis(5);

pub(super) struct Monitor {
    socket: BufReader<UnixStream>,
    limits: Limits,
    asked: u64,
}

impl Monitor {
    pub(super) fn new(socket: UnixStream, limits: &Limits) -> io::Result<Monitor> {
        let mut monitor =
            Monitor { socket: BufReader::new(bounded(socket, limits)?), limits: limits.clone(), asked: 0 };
        monitor.ask("qmp_capabilities", json!({})).map(|_| monitor)
    }

    pub(super) fn ask(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.ask_with(command, arguments, &[])
    }

    /// The machine's type, with its version.
    pub(super) fn machine(&mut self) -> io::Result<String> {
        let class = self.ask("qom-get", json!({"path": "/machine", "property": "type"}))?;
        let name = class.as_str().and_then(|class| class.strip_suffix("-machine"));
        // It goes on a later command line, where a comma would begin an option.
        let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
        name.filter(is_plain).map(str::to_owned).ok_or_else(message::malformed)
    }

    /// Starts `migrate` or `migrate-incoming`, and returns our end. QEMU never gets at the snapshot's file.
    pub(super) fn migrate(&mut self, command: &str) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.ask_with("getfd", json!({"fdname": "memory"}), &[theirs.as_fd()])?;
        self.ask(command, json!({"uri": "fd:memory"}))?;
        bounded(ours, &self.limits)
    }

    pub(super) fn await_migration(&mut self) -> io::Result<()> {
        let due = patient::answer_deadline(&self.limits);
        while Instant::now() < due {
            match self.ask("query-migrate", json!({}))?["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => return Err(io::Error::other("QEMU gave up")),
                _ => thread::sleep(POLL),
            }
        }
        Err(patient::timeout_error(&self.limits))
    }

    /// Waits, for as long as QEMU runs, until a read or a write of one of its disks fails, and returns the cause.
    pub(super) fn await_disk_error(&mut self) -> io::Result<String> {
        self.socket.get_ref().set_read_timeout(None)?;
        loop {
            let line = self.line()?;
            if line["event"] == "BLOCK_IO_ERROR" {
                return Ok(weir_text::printable(line["data"]["reason"].as_str().unwrap_or("QEMU gave no cause")));
            }
        }
    }

    fn ask_with(&mut self, command: &str, arguments: Value, fds: &[BorrowedFd<'_>]) -> io::Result<Value> {
        self.asked += 1;
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments, "id": self.asked}));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        rustix::net::sendmsg(
            self.socket.get_ref(),
            &[IoSlice::new(line.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;

        let due = patient::answer_deadline(&self.limits);
        while Instant::now() < due {
            let mut reply = self.line()?;
            match reply["error"]["desc"].as_str() {
                _ if reply["id"] != self.asked => {}
                Some(cause) => return Err(io::Error::other(weir_text::printable(cause))),
                None => return Ok(reply.get_mut("return").map(Value::take).unwrap_or_default()),
            }
        }
        Err(patient::timeout_error(&self.limits))
    }

    fn line(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        let read = (&mut self.socket).take(self.limits.get(MESSAGE_BYTES) + 1).read_until(b'\n', &mut line);
        match read.map_err(|error| named(error, &self.limits))? {
            0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "QEMU has ended")),
            length => self.limits.check(MESSAGE_BYTES, length).map_err(io::Error::other)?,
        }
        serde_json::from_slice(&line).map_err(|_| message::malformed())
    }
}

fn bounded(socket: UnixStream, limits: &Limits) -> io::Result<UnixStream> {
    socket.set_read_timeout(Some(limits.time(ANSWER)))?;
    socket.set_write_timeout(Some(limits.time(ANSWER))).map(|()| socket)
}

/// Gives a socket's time-out the name of its limit.
pub(super) fn named(error: io::Error, limits: &Limits) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { patient::timeout_error(limits) } else { error }
}

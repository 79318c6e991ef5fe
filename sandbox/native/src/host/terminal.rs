//! Relaying between the host's terminal and the sandbox's own. The host's never enters the sandbox.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios};

use super::console;
use super::streams::{self, OutputRelay};

/// The orders that the thread which reads keys takes.
const READ_KEYS: u8 = 1;
const IGNORE_KEYS: u8 = 0;

/// Restores the host's terminal when dropped.
pub(super) struct TerminalRelay {
    host: BorrowedFd<'static>,
    master: OwnedFd,
    /// Standard input is a terminal.
    has_input: bool,
    /// Standard output is too, so no other program of a pipeline is using it, and it can be made raw.
    interactive: bool,
    /// So is standard error, so all that the sandbox shows goes through weir.
    relays_all: bool,
    /// The modes to restore, while the host's terminal is raw.
    saved_modes: Option<Termios>,
    /// Orders for the thread that reads keys, which ends when this is dropped.
    key_reader: PipeWriter,
    /// Whether that thread has been told to read.
    is_attached: bool,
}

impl TerminalRelay {
    /// Starts to relay output. The receiver ends once the sandbox is gone and all of that is written.
    pub(super) fn new(master: OwnedFd, terminals: [bool; 3]) -> io::Result<(TerminalRelay, OutputRelay)> {
        let host = streams::standard_streams()[[1, 2].into_iter().find(|&number| terminals[number]).unwrap_or(0)];
        let interactive = terminals[0] && terminals[1];
        let (has_input, relays_all) = (terminals[0], interactive && terminals[2]);
        let (control, key_reader) = io::pipe()?;
        if has_input {
            // Started now, since by the next `fg` the command may have used up the user's processes.
            let master = master.try_clone()?;
            thread::Builder::new().name("weir-input".into()).spawn(move || relay_keys(&master, &control))?;
        }
        let terminal = TerminalRelay {
            host,
            master,
            has_input,
            interactive,
            relays_all,
            saved_modes: None,
            key_reader,
            is_attached: false,
        };
        // From the background, the host's modes are those of whichever program is in front.
        let mut modes = termios::tcgetattr(if is_foreground(host) { host } else { terminal.master.as_fd() })?;
        if !interactive {
            // The host's terminal stays as it is, and does these itself.
            modes.local_modes -= LocalModes::ECHO;
            modes.output_modes -= OutputModes::OPOST;
        }
        termios::tcsetattr(&terminal.master, OptionalActions::Now, &modes)?;
        terminal.resize();
        let output = streams::spawn_relay(terminal.master.try_clone()?, host)?;
        Ok((terminal, output))
    }

    /// Takes the keyboard, if it is wanted and weir is in the foreground.
    pub(super) fn attach(&mut self) -> io::Result<()> {
        let stdin = rustix::stdio::stdin();
        if !self.awaits_foreground() || !is_foreground(stdin) {
            return Ok(());
        }
        if self.interactive {
            let mut modes = termios::tcgetattr(stdin)?;
            self.saved_modes = Some(modes.clone());
            modes.make_raw();
            termios::tcsetattr(stdin, OptionalActions::Now, &modes)?;
        }
        self.resize();
        self.set_attached(true);
        if self.relays_all {
            console::enable();
        }
        Ok(())
    }

    /// Gives the keyboard back, with the modes that it had.
    pub(super) fn detach(&mut self) {
        console::revoke();
        self.set_attached(false);
        if let Some(modes) = self.saved_modes.take().filter(|_| is_foreground(rustix::stdio::stdin())) {
            // This fails only when the terminal is gone.
            let _ = termios::tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &modes);
        }
    }

    fn set_attached(&mut self, is_attached: bool) {
        self.is_attached = is_attached;
        // This fails only if there is no thread, or it has ended because the terminal is gone.
        let _ = self.key_reader.write_all(&[if is_attached { READ_KEYS } else { IGNORE_KEYS }]);
    }

    pub(super) fn awaits_foreground(&self) -> bool {
        self.has_input && !self.is_attached
    }

    pub(super) fn is_raw(&self) -> bool {
        self.saved_modes.is_some()
    }

    pub(super) fn has_hung_up(&self) -> bool {
        termios::tcgetattr(self.host).is_err()
    }

    /// Copies the size. The kernel then sends SIGWINCH inside.
    pub(super) fn resize(&self) {
        let _ = termios::tcgetwinsize(self.host).and_then(|size| termios::tcsetwinsize(&self.master, size));
    }
}

impl Drop for TerminalRelay {
    fn drop(&mut self) {
        self.detach();
    }
}

/// A terminal that is not the controlling one has no job control, and is always ours to use.
fn is_foreground(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).map_or_else(|error| error == Errno::NOTTY, |job| job == rustix::process::getpgrp())
}

fn relay_keys(master: &OwnedFd, control: &PipeReader) -> Result<(), Errno> {
    let stdin = rustix::stdio::stdin();
    let mut buffer = [0; libc::PIPE_BUF];
    let mut mode = [IGNORE_KEYS];
    loop {
        let mut ready = [PollFd::new(control, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let watched = if mode == [READ_KEYS] { 2 } else { 1 };
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready[..watched], None))?;
        if !ready[0].revents().is_empty() {
            if rustix::io::read(control, &mut mode)? == 0 {
                return Ok(());
            }
            continue;
        }
        if ready[1].revents().intersects(!PollFlags::IN) {
            return Ok(());
        }
        match rustix::io::read(stdin, &mut buffer) {
            // Ctrl-D, on a terminal that is not raw.
            Ok(0) => streams::write_all(
                master.as_fd(),
                &[termios::tcgetattr(master)?.special_codes[SpecialCodeIndex::VEOF]],
            )?,
            Ok(count) => streams::write_all(master.as_fd(), console::route_keys(&buffer[..count]))?,
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
    }
}

//! This module relays between the host's terminal and the sandbox's own pseudo-terminal. The host's
//! terminal never enters the sandbox.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios};
use weir_sys::file::write_all;

use super::console;
use super::stdio::{OutputRelay, spawn_relay, standard_streams};

// These bytes tell the thread that reads keys what to do.
const READ_KEYS: u8 = 1;
const IGNORE_KEYS: u8 = 0;

/// Connects the two terminals, and restores the modes of the host's when dropped.
pub(super) struct TerminalRelay {
    /// The host's terminal.
    host: BorrowedFd<'static>,
    /// The master side of the sandbox's pseudo-terminal.
    master: OwnedFd,
    /// Whether standard input is a terminal.
    has_input: bool,
    /// Whether standard output is a terminal too. No other program of a pipeline is then using it,
    /// so it can be made raw.
    interactive: bool,
    /// Whether standard error is a terminal too, so that everything the sandbox displays goes
    /// through weir.
    relays_all: bool,
    /// The modes to restore, while the host's terminal is raw.
    saved_modes: Option<Termios>,
    /// The control pipe of the thread that reads keys. The thread ends when this is dropped.
    key_reader: PipeWriter,
    /// Whether that thread has been told to read keys.
    is_attached: bool,
}

impl TerminalRelay {
    /// Starts to relay output. `terminals` says which of the standard streams are terminals.
    ///
    /// The returned relay completes once the sandbox is gone and all of its output is written.
    pub(super) fn new(
        master: OwnedFd,
        terminals: [bool; 3],
    ) -> io::Result<(TerminalRelay, OutputRelay)> {
        let [stdin, stdout, stderr] = standard_streams();
        let host = match terminals {
            [_, true, _] => stdout,
            [_, _, true] => stderr,
            _ => stdin,
        };
        let [has_input, has_output, has_errors] = terminals;
        let interactive = has_input && has_output;
        let relays_all = interactive && has_errors;

        let (control, key_reader) = io::pipe()?;
        if has_input {
            // The thread starts now, because by the next `fg` the command may have used up the
            // user's limit on processes.
            let master = master.try_clone()?;
            thread::Builder::new()
                .name("weir-input".into())
                .spawn(move || relay_keys(&master, &control))?;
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

        // While weir is in the background, the host terminal has the modes of whichever program is
        // in the foreground.
        let mut modes = termios::tcgetattr(if is_foreground(host) {
            host
        } else {
            terminal.master.as_fd()
        })?;
        if !interactive {
            // The host's terminal is not made raw, so it echoes input and translates output itself.
            modes.local_modes -= LocalModes::ECHO;
            modes.output_modes -= OutputModes::OPOST;
        }
        termios::tcsetattr(&terminal.master, OptionalActions::Now, &modes)?;
        terminal.resize();

        let output = spawn_relay(terminal.master.try_clone()?, host)?;
        Ok((terminal, output))
    }

    /// Starts to relay keys, if the command has a terminal for input and weir is in the foreground.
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

    /// Stops relaying keys, and restores the modes of the host's terminal.
    pub(super) fn detach(&mut self) {
        console::revoke();
        self.set_attached(false);
        if let Some(modes) = self.saved_modes.take()
            && is_foreground(rustix::stdio::stdin())
        {
            // This fails only when the terminal is gone.
            let _ = termios::tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &modes);
        }
    }

    fn set_attached(&mut self, is_attached: bool) {
        self.is_attached = is_attached;
        // This fails only if there is no thread, or it has ended because the terminal is gone.
        let _ = self
            .key_reader
            .write_all(&[if is_attached { READ_KEYS } else { IGNORE_KEYS }]);
    }

    /// Returns whether keys should be relayed but are not, as when weir is in the background.
    pub(super) fn awaits_foreground(&self) -> bool {
        self.has_input && !self.is_attached
    }

    /// Returns whether the host's terminal is in raw mode.
    pub(super) fn is_raw(&self) -> bool {
        self.saved_modes.is_some()
    }

    /// Returns whether the host's terminal is gone.
    pub(super) fn has_hung_up(&self) -> bool {
        termios::tcgetattr(self.host).is_err()
    }

    /// Copies the window size to the sandbox's terminal. The kernel then sends SIGWINCH inside the
    /// sandbox.
    pub(super) fn resize(&self) {
        let _ = termios::tcgetwinsize(self.host)
            .and_then(|size| termios::tcsetwinsize(&self.master, size));
    }
}

impl Drop for TerminalRelay {
    fn drop(&mut self) {
        self.detach();
    }
}

/// Returns whether weir is in the foreground of `terminal`. A terminal that is not the controlling
/// one has no job control, and always counts.
fn is_foreground(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).map_or_else(
        |error| error == Errno::NOTTY,
        |job| job == rustix::process::getpgrp(),
    )
}

/// Copies keys from standard input to `master`, while the last byte from `control` is
/// [`READ_KEYS`].
fn relay_keys(master: &OwnedFd, control: &PipeReader) -> Result<(), Errno> {
    let stdin = rustix::stdio::stdin();
    let mut buffer = [0; libc::PIPE_BUF];
    let mut mode = [IGNORE_KEYS];
    loop {
        let mut ready = [
            PollFd::new(control, PollFlags::IN),
            PollFd::new(&stdin, PollFlags::IN),
        ];
        // While keys are ignored, only the control pipe is polled.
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
            // Reading nothing means that Ctrl-D was typed on a terminal that is not raw.
            Ok(0) => {
                let end_of_file = termios::tcgetattr(master)?.special_codes[SpecialCodeIndex::VEOF];
                write_all(master.as_fd(), &[end_of_file])?;
            }
            Ok(count) => write_all(master.as_fd(), console::route_keys(&buffer[..count]))?,
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
    }
}

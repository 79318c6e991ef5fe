//! This module borrows the host's terminal from the sandbox for a moment, so that weir can ask the
//! user a question that the sandbox can neither see nor answer.
//!
//! The terminal relay's threads share the state here, which is global because a process has only
//! one terminal.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use weir_limits::lock;
use weir_sys::file::write_all;

const CTRL_C: u8 = 3;
/// The number of keyboard reads that may wait for the [`Console`]. A person never types so far
/// ahead, and further reads are dropped.
const KEY_BACKLOG: usize = 16;
/// How long the [`Console`]'s owner gets to restore the screen, when the sandbox ends or stops.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

/// This lock is held during each write of the sandbox's output, and for as long as a [`Console`]
/// exists.
static SCREEN: Mutex<()> = Mutex::new(());
static KEYBOARD: Mutex<Keyboard> = Mutex::new(Keyboard {
    available: false,
    taken: false,
    sender: None,
});
static RELEASED: Condvar = Condvar::new();

struct Keyboard {
    /// Whether a [`Console`] may be acquired.
    available: bool,
    /// Whether a [`Console`] exists.
    taken: bool,
    /// The channel that carries keys to the [`Console`], until it is revoked.
    sender: Option<SyncSender<Vec<u8>>>,
}

/// Exclusive use of the host's terminal, in raw mode. While this exists, the sandbox gets no key
/// except Ctrl-C, and its output waits.
pub struct Console {
    keys: Receiver<Vec<u8>>,
    _screen: MutexGuard<'static, ()>,
}

impl Console {
    /// Takes the terminal, after waiting for the sandbox's current write to finish.
    ///
    /// Returns `None` unless weir is in the foreground and all three standard streams are
    /// terminals. Through a pipe, the sandbox could still reach the screen.
    pub fn acquire() -> Option<Self> {
        if !lock(&KEYBOARD).available {
            return None;
        }
        let screen = lock_screen();

        // The terminal may have been revoked while we waited for the screen.
        let mut keyboard = lock(&KEYBOARD);
        if !keyboard.available {
            return None;
        }
        let (sender, keys) = mpsc::sync_channel(KEY_BACKLOG);
        keyboard.taken = true;
        keyboard.sender = Some(sender);
        Some(Self {
            keys,
            _screen: screen,
        })
    }

    /// Returns the next keys that are typed, or no keys after `timeout`. After an error, the caller
    /// must drop the console.
    pub fn read(&self, timeout: Duration) -> io::Result<Vec<u8>> {
        match self.keys.recv_timeout(timeout) {
            Ok(keys) if keys.contains(&CTRL_C) => Err(io::ErrorKind::Interrupted.into()),
            Ok(keys) => Ok(keys),
            Err(RecvTimeoutError::Timeout) => Ok(Vec::new()),
            Err(RecvTimeoutError::Disconnected) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    /// Writes to the terminal. If the terminal has gone, the next read reports that.
    pub fn write(&self, text: &str) {
        let _ = write_all(rustix::stdio::stdout(), text.as_bytes());
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let mut keyboard = lock(&KEYBOARD);
        keyboard.taken = false;
        keyboard.sender = None;
        RELEASED.notify_all();
    }
}

/// Allows a [`Console`] to be acquired.
pub(super) fn enable() {
    lock(&KEYBOARD).available = true;
}

/// Stops allowing a [`Console`], and waits briefly for the current one to be dropped.
pub(super) fn revoke() {
    let mut keyboard = lock(&KEYBOARD);
    keyboard.available = false;
    keyboard.sender = None;
    drop(RELEASED.wait_timeout_while(keyboard, RELEASE_TIMEOUT, |keyboard| keyboard.taken));
}

/// Waits until no [`Console`] exists, and keeps one from being acquired while the guard lives.
pub(super) fn lock_screen() -> MutexGuard<'static, ()> {
    lock(&SCREEN)
}

/// Passes typed keys to the [`Console`] if there is one, and returns the keys that the sandbox is
/// to get.
pub(super) fn route_keys(keys: &[u8]) -> &[u8] {
    let keyboard = lock(&KEYBOARD);
    if let Some(sender) = &keyboard.sender {
        let _ = sender.try_send(keys.to_vec());
    }
    if !keyboard.taken {
        keys
    } else if keys.contains(&CTRL_C) {
        &[CTRL_C]
    } else {
        &[]
    }
}

//! Taking the host's terminal from the sandbox for a moment, so that weir can speak to a person unobserved.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;
use weir_limits::lock;

use super::streams;

const CTRL_C: u8 = 3;
/// Reads of the keyboard that have yet to be looked at. A person is never so far ahead, and more are dropped.
const KEY_BACKLOG: usize = 16;
/// What whoever has the terminal is given to put it back, when the sandbox ends or stops.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

/// Held for each write of the sandbox's output, and for as long as a [`Console`] lives.
static SCREEN: Mutex<()> = Mutex::new(());
static KEYBOARD: Mutex<Keyboard> = Mutex::new(Keyboard { available: false, taken: false, sender: None });
static RELEASED: Condvar = Condvar::new();

struct Keyboard {
    available: bool,
    taken: bool,
    sender: Option<SyncSender<Vec<u8>>>,
}

/// The host's terminal, in raw mode. While this lives, the sandbox gets no key but Ctrl-C, and its output waits.
pub struct Console {
    keys: Receiver<Vec<u8>>,
    _screen: MutexGuard<'static, ()>,
}

impl Console {
    /// Blocks until the sandbox's write in progress is done. `None` unless weir is in the foreground and all three
    /// streams are terminals: through a pipe, the sandbox could still reach the screen.
    pub fn acquire() -> Option<Self> {
        lock(&KEYBOARD).available.then_some(())?;
        let screen = lock_screen();
        let mut keyboard = lock(&KEYBOARD);
        let (sender, keys) = mpsc::sync_channel(KEY_BACKLOG);
        keyboard.available.then(|| {
            (keyboard.taken, keyboard.sender) = (true, Some(sender));
            Self { keys, _screen: screen }
        })
    }

    /// What is typed next, or nothing if `patience` runs out. An error means that the terminal must be given back.
    pub fn read(&self, timeout: Duration) -> io::Result<Vec<u8>> {
        match self.keys.recv_timeout(timeout) {
            Ok(keys) if keys.contains(&CTRL_C) => Err(io::ErrorKind::Interrupted.into()),
            Ok(keys) => Ok(keys),
            Err(RecvTimeoutError::Timeout) => Ok(Vec::new()),
            Err(RecvTimeoutError::Disconnected) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    /// A terminal that has gone is found by the next read.
    pub fn write(&self, text: &str) {
        let _ = streams::write_all(rustix::stdio::stdout(), text.as_bytes());
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let mut keyboard = lock(&KEYBOARD);
        (keyboard.taken, keyboard.sender) = (false, None);
        RELEASED.notify_all();
    }
}

pub(super) fn enable() {
    lock(&KEYBOARD).available = true;
}

pub(super) fn revoke() {
    let mut keyboard = lock(&KEYBOARD);
    (keyboard.available, keyboard.sender) = (false, None);
    drop(RELEASED.wait_timeout_while(keyboard, RELEASE_TIMEOUT, |keyboard| keyboard.taken));
}

pub(super) fn lock_screen() -> MutexGuard<'static, ()> {
    lock(&SCREEN)
}

/// What the sandbox gets of these keys.
pub(super) fn route_keys(keys: &[u8]) -> &[u8] {
    let keyboard = lock(&KEYBOARD);
    if let Some(sender) = &keyboard.sender {
        let _ = sender.try_send(keys.to_vec());
    }
    match keyboard.taken {
        true if keys.contains(&CTRL_C) => &[CTRL_C],
        true => &[],
        false => keys,
    }
}

//! Taking the host's terminal from the sandbox for a moment, so that weir can speak to a person unobserved.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;
use weir_limits::lock;

use super::streams;

const INTERRUPT: u8 = 3;
/// Reads of the keyboard that have yet to be looked at. A person is never so far ahead, and more are dropped.
const BACKLOG: usize = 16;
/// What whoever has the terminal is given to put it back, when the sandbox ends or stops.
const HAND_BACK: Duration = Duration::from_millis(500);

/// Held for each write of the sandbox's output, and for as long as a [`Console`] lives.
static SCREEN: Mutex<()> = Mutex::new(());
static KEYBOARD: Mutex<Keyboard> = Mutex::new(Keyboard { available: false, taken: false, to: None });
static RETURNED: Condvar = Condvar::new();

struct Keyboard {
    available: bool,
    taken: bool,
    to: Option<SyncSender<Vec<u8>>>,
}

/// The host's terminal, in raw mode. While this lives, the sandbox gets no key but Ctrl-C, and its output waits.
pub struct Console {
    keys: Receiver<Vec<u8>>,
    _screen: MutexGuard<'static, ()>,
}

impl Console {
    /// Blocks until the sandbox's write in progress is done. `None` unless weir is in the foreground and all three
    /// streams are terminals: through a pipe, the sandbox could still reach the screen.
    pub fn take() -> Option<Self> {
        lock(&KEYBOARD).available.then_some(())?;
        let screen = screen();
        let mut keyboard = lock(&KEYBOARD);
        let (to, keys) = mpsc::sync_channel(BACKLOG);
        keyboard.available.then(|| {
            (keyboard.taken, keyboard.to) = (true, Some(to));
            Self { keys, _screen: screen }
        })
    }

    /// What is typed next, or nothing if `patience` runs out. An error means that the terminal must be given back.
    pub fn read(&self, patience: Duration) -> io::Result<Vec<u8>> {
        match self.keys.recv_timeout(patience) {
            Ok(keys) if keys.contains(&INTERRUPT) => Err(io::ErrorKind::Interrupted.into()),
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
        (keyboard.taken, keyboard.to) = (false, None);
        RETURNED.notify_all();
    }
}

pub(super) fn offer() {
    lock(&KEYBOARD).available = true;
}

pub(super) fn recall() {
    let mut keyboard = lock(&KEYBOARD);
    (keyboard.available, keyboard.to) = (false, None);
    drop(RETURNED.wait_timeout_while(keyboard, HAND_BACK, |keyboard| keyboard.taken));
}

pub(super) fn screen() -> MutexGuard<'static, ()> {
    lock(&SCREEN)
}

/// What the sandbox gets of these keys.
pub(super) fn route(keys: &[u8]) -> &[u8] {
    let keyboard = lock(&KEYBOARD);
    if let Some(to) = &keyboard.to {
        let _ = to.try_send(keys.to_vec());
    }
    match keyboard.taken {
        true if keys.contains(&INTERRUPT) => &[INTERRUPT],
        true => &[],
        false => keys,
    }
}

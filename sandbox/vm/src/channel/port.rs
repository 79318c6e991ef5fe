//! The two threads that move frames between the VM's serial port and the state of the channel that
//! it carries, and the lock that they share with the channel's streams.

use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use weir_limits::vm::FRAME_BYTES;
use weir_limits::{Limits, lock};

use super::state::{ChannelState, CloseReason};

/// The number of maximum-size frames that one read from the port can take in.
const READ_BUFFER_FRAMES: usize = 4;

/// The channel's state behind a lock.
pub(super) struct SharedState {
    state: Mutex<ChannelState>,
    /// Wakes the writer thread when there are frames to send, or when the channel has closed.
    output_ready: Condvar,
}

impl SharedState {
    pub(super) fn new(state: ChannelState) -> SharedState {
        SharedState {
            state: Mutex::new(state),
            output_ready: Condvar::new(),
        }
    }

    /// Runs `operation` on the state, and wakes the writer thread if that has given it work.
    pub(super) fn update<T>(&self, operation: impl FnOnce(&mut ChannelState) -> T) -> T {
        let mut state = lock(&self.state);
        let had_output = state.has_output();
        let result = operation(&mut state);
        if (!had_output && state.has_output()) || state.close_reason().is_some() {
            self.output_ready.notify_one();
        }
        result
    }

    /// Waits for frames to send, and takes them. The result is empty once the channel has closed
    /// and all are sent.
    fn wait_for_output(&self) -> Vec<u8> {
        let is_idle =
            |state: &mut ChannelState| !state.has_output() && state.close_reason().is_none();
        self.output_ready
            .wait_while(lock(&self.state), is_idle)
            .unwrap_or_else(PoisonError::into_inner)
            .transmit()
    }
}

/// Starts the thread that reads frames from the port until the channel closes.
pub(super) fn spawn_reader(
    shared: Arc<SharedState>,
    mut port: impl Read + Send + 'static,
    limits: &Limits,
) -> io::Result<()> {
    let mut buffer = vec![0; READ_BUFFER_FRAMES * limits.size(FRAME_BYTES)];
    let read_frames = move || {
        let mut filled = 0;
        while shared.update(|state| state.close_reason()).is_none() {
            match port.read(&mut buffer[filled..]) {
                Ok(count @ 1..) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => shared.update(|state| state.terminate(CloseReason::PortClosed)),
            }
            // An incomplete frame is moved to the front of the buffer, to be completed by the next
            // read.
            let consumed = shared.update(|state| state.receive(&buffer[..filled]));
            buffer.copy_within(consumed..filled, 0);
            filled -= consumed;
        }
    };
    thread::Builder::new()
        .name("weir-vm-read".into())
        .spawn(read_frames)?;
    Ok(())
}

/// Starts the thread that writes frames to the port until the channel closes.
pub(super) fn spawn_writer(
    shared: Arc<SharedState>,
    mut port: impl Write + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let write_frames = move || {
        loop {
            let frames = shared.wait_for_output();
            if frames.is_empty() {
                return;
            }
            if port.write_all(&frames).is_err() {
                shared.update(|state| state.terminate(CloseReason::PortClosed));
                return;
            }
        }
    };
    thread::Builder::new()
        .name("weir-vm-write".into())
        .spawn(write_frames)
}

//! The fuzzer's ways into what reads a guest's bytes.

use std::path::{Path, PathBuf};
use std::task::{Poll, Waker};

use weir_limits::Limits;

use super::Opening;
use super::channel::{Side, State};
use super::tree::{Conflicts, Receiver, survey};

/// Gives each piece to the host's end as a guest would, and uses the streams that come of it.
pub fn channel<'a>(pieces: impl Iterator<Item = &'a [u8]>) {
    let (mut state, waker) = (State::new(Side::Host, &Limits::default()), Waker::noop());
    let (mut input, mut streams) = (Vec::new(), Vec::new());
    for piece in pieces {
        input.extend_from_slice(piece);
        let taken = state.receive(&input);
        input.drain(..taken);
        if let Poll::Ready(Some((id, note))) = state.accept(waker) {
            let _ = serde_json::from_slice::<Opening>(&note);
            streams.push(id);
        }
        match (piece.len() % 5, streams.last().copied()) {
            (0, _) | (_, None) => {
                if let Poll::Ready(Ok(id)) = state.open(piece, waker) {
                    streams.push(id);
                }
            }
            (1, Some(id)) => drop(state.read(id, &mut [0; 512], waker)),
            (2, Some(id)) => drop(state.write(id, piece, waker)),
            (3, Some(_)) => streams.pop().into_iter().for_each(|id| state.close(id)),
            (_, Some(_)) => drop(state.transmit()),
        }
    }
}

/// Applies `stream` to the tree at `root`, as the changes of a guest that may not write under `frozen`.
pub fn tree(root: &Path, frozen: &Path, aside: PathBuf, stream: &[u8]) {
    let (limits, conflicts) = (&Limits::default(), &mut Conflicts::new(aside));
    let is_writable = &|path: &Path| !path.starts_with(frozen);
    let _ = survey(root, |_| true, limits)
        .and_then(|known| Receiver { root, known, is_writable, owner: None, conflicts, limits }.receive(stream));
    let _ = conflicts.to_string();
}

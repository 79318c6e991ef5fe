//! The fuzzer's ways into what reads a guest's bytes.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::task::{Poll, Waker};

use weir_limits::Limits;

use super::GuestConnection;
use super::channel::{ChannelState, Side};
use super::copy_back::{Attempt, ChangeSource, Manifest, WritableTree, remove_staging};
use super::tree::scan;

/// Gives each piece to the host's end as a guest would, and uses the streams that come of it.
pub fn channel<'a>(pieces: impl Iterator<Item = &'a [u8]>) {
    let (mut state, waker) = (ChannelState::new(Side::Host, &Limits::default()), Waker::noop());
    let (mut input, mut streams) = (Vec::new(), Vec::new());
    for piece in pieces {
        input.extend_from_slice(piece);
        let taken = state.receive(&input);
        input.drain(..taken);
        if let Poll::Ready(Some((id, note))) = state.accept(waker) {
            let _ = serde_json::from_slice::<GuestConnection>(&note);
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
    let (limits, mut loan) = (&Limits::default(), Manifest::default());
    let Ok(known) = scan(root, |_| true, limits) else { return };
    let trees = [WritableTree { inside: root.into(), root: root.into(), writable: [(frozen.into(), false)].into() }];
    loan.add(trees[0].clone(), &known, limits);
    let attempt = Attempt {
        id: "fuzz",
        source: &Replay(stream),
        checkpoint: &|_| Ok(()),
        is_resumed: stream.len() % 2 == 1,
        conflicts_dir: aside,
        backup_dir: None,
        scratch_dir: root,
        limits,
    };
    let _ = attempt.run(loan).map(|conflicts| conflicts.to_string());
    remove_staging(attempt.id, &trees, root);
}

/// A guest that gives the same answer to everything.
struct Replay<'a>(&'a [u8]);

impl ChangeSource for Replay<'_> {
    fn changes(&self, _: &Path) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(io::Cursor::new(self.0.to_vec())))
    }

    fn directory(&self, tree: &Path, _: &Path) -> io::Result<Box<dyn Read>> {
        self.changes(tree)
    }
}

//! Entry points through which the fuzz targets reach the host's private parsers of guest input.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::task::{Poll, Waker};

use weir_limits::Limits;

use crate::channel::{ChannelState, Side};
use crate::connection::GuestConnection;
use crate::copy_back::{Attempt, ChangeSource, Manifest, WritableTree, remove_staging};
use crate::tree;

/// Feeds each chunk to the host's end of a channel (the streams on a VM's serial port), as if a
/// guest had sent it, and exercises the streams that result.
pub fn channel<'a>(chunks: impl Iterator<Item = &'a [u8]>, limits: &Limits) {
    let mut state = ChannelState::new(Side::Host, limits);
    let waker = Waker::noop();
    let mut input = Vec::new();
    let mut stream_ids = Vec::new();
    for chunk in chunks {
        input.extend_from_slice(chunk);
        let consumed = state.receive(&input);
        input.drain(..consumed);
        if let Poll::Ready(Some((id, header))) = state.accept(waker) {
            let _ = serde_json::from_slice::<GuestConnection>(&header);
            stream_ids.push(id);
        }

        // The chunk's length selects what the host does next.
        match (chunk.len() % 5, stream_ids.last().copied()) {
            (0, _) | (_, None) => {
                if let Poll::Ready(Ok(id)) = state.open(chunk, waker) {
                    stream_ids.push(id);
                }
            }
            (1, Some(id)) => {
                let _ = state.read(id, &mut [0; 512], waker);
            }
            (2, Some(id)) => {
                let _ = state.write(id, chunk, waker);
            }
            (3, Some(id)) => {
                stream_ids.pop();
                state.close(id);
            }
            (_, Some(_)) => {
                state.transmit();
            }
        }
    }
}

/// Copies `stream` back to the tree at `root`, as the changes of a guest that may not write under
/// `read_only`.
pub fn tree(root: &Path, read_only: &Path, conflicts_dir: PathBuf, stream: &[u8]) {
    let limits = Limits::default();
    let Ok(listing) = tree::scan(root, |_| true, &limits) else {
        return;
    };
    let tree = WritableTree {
        guest_path: root.into(),
        root: root.into(),
        writable: [(read_only.into(), false)].into(),
    };
    let mut manifest = Manifest::default();
    manifest.add_tree(tree.clone(), &listing, &limits);

    let attempt = Attempt {
        run_id: "fuzz",
        source: &FixedChanges(stream),
        checkpoint: &|_| Ok(()),
        // The input's length selects this, so that both cases are fuzzed.
        is_resumed: stream.len() % 2 == 1,
        conflicts_dir,
        backup_dir: None,
        scratch_dir: root,
        limits: &limits,
    };
    if let Ok(report) = attempt.run(manifest) {
        // The report holds names that the guest chose, so formatting it is fuzzed too.
        let _ = report.to_string();
    }
    remove_staging(attempt.run_id, &[tree], root);
}

/// A fake guest that answers every request with the same bytes.
pub(crate) struct FixedChanges<'a>(pub(crate) &'a [u8]);

impl ChangeSource for FixedChanges<'_> {
    fn changes(&self, _tree: &Path) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(io::Cursor::new(self.0.to_vec())))
    }

    fn directory(&self, tree: &Path, _directory: &Path) -> io::Result<Box<dyn Read>> {
        self.changes(tree)
    }
}

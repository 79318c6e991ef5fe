//! What the agent in a sandbox sends: its replies, and the output of `exec`.

use futures_util::FutureExt;
use weir_backend::{CapturedText, SandboxError, reply, wire};
use weir_proto::control::{Output, Reply, Terms};

use crate::within;

const FRAME: u8 = 200;
const TEXT: u8 = 16;
const ENTRIES: u8 = 3;

/// `input` is a run of frames. Each is read as the reply to every operation.
pub(crate) fn replies(input: &[u8]) {
    let terms = Terms { output_bytes: TEXT.into(), listing_entries: ENTRIES.into(), ..Terms::default() };
    let mut rest = input;
    loop {
        let (mut as_output, before) = (rest, rest.len());
        let sent = within(2 * usize::from(FRAME) + 512, || {
            drop(wire::receive::<Output>(&mut as_output, FRAME.into()).now_or_never().unwrap());
            wire::receive::<Reply>(&mut rest, FRAME.into()).now_or_never().unwrap()
        });
        assert!(before - rest.len() <= 4 + usize::from(FRAME) && as_output == rest);
        let Ok(sent) = sent else { return };
        let outcomes = [
            reply::parse_python(sent.clone(), &terms).map(|python| {
                [python.stdout, python.stderr].iter().chain(&python.value).chain(&python.traceback).for_each(bounded);
            }),
            reply::parse_bash(sent.clone(), &terms).map(|bash| [bash.stdout, bash.stderr].iter().for_each(bounded)),
            reply::parse_content(sent.clone(), TEXT.into()).map(|content| assert!(content.bytes.len() <= TEXT.into())),
            reply::parse_listing(sent.clone(), &terms).map(|listing| {
                assert!(listing.entries.len() <= ENTRIES.into());
                for name in listing.entries.iter().map(|entry| entry.name.as_str()) {
                    assert_eq!(std::path::Path::new(name).file_name(), Some(name.as_ref()));
                }
            }),
            reply::parse_done(sent),
        ];
        assert!(outcomes.iter().flatten().count() <= 1);
        for error in outcomes.into_iter().filter_map(Result::err) {
            // A sandbox can neither claim to be gone nor choose an error's words.
            assert!(matches!(error, SandboxError::Malformed | SandboxError::Failed(_)));
            assert!(!error.to_string().contains(char::is_control));
        }
    }
}

fn bounded(text: &CapturedText) {
    assert!(text.text.chars().count() <= TEXT.into());
}

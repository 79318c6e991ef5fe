//! This fuzz target covers what a sandbox's agent sends to the host: its replies, and the output of
//! `exec`.

use futures_util::FutureExt;
use weir_backend::{CapturedText, SandboxError, reply, wire};
use weir_proto::control::{Output, Reply, Terms};

use crate::within;

const MAX_FRAME_BYTES: u8 = 200;
const MAX_TEXT_BYTES: u8 = 16;
const MAX_ENTRIES: u8 = 3;

/// Reads `input` as a sequence of frames, and parses each one as the reply to every operation.
///
/// At most one operation may accept a frame, and what it accepts must be within the call's limits.
pub(crate) fn replies(input: &[u8]) {
    let terms = Terms {
        output_bytes: MAX_TEXT_BYTES.into(),
        listing_entries: MAX_ENTRIES.into(),
        ..Terms::default()
    };
    let mut rest = input;
    loop {
        let mut as_output = rest;
        let before = rest.len();
        let sent = within(2 * usize::from(MAX_FRAME_BYTES) + 512, || {
            drop(
                wire::receive::<Output>(&mut as_output, MAX_FRAME_BYTES.into())
                    .now_or_never()
                    .unwrap(),
            );
            wire::receive::<Reply>(&mut rest, MAX_FRAME_BYTES.into())
                .now_or_never()
                .unwrap()
        });
        assert!(before - rest.len() <= 4 + usize::from(MAX_FRAME_BYTES) && as_output == rest);
        let Ok(sent) = sent else { return };
        let outcomes = [
            reply::parse_python(sent.clone(), &terms).map(|python| {
                [python.stdout, python.stderr]
                    .iter()
                    .chain(&python.value)
                    .chain(&python.traceback)
                    .for_each(assert_within_limit);
            }),
            reply::parse_bash(sent.clone(), &terms).map(|bash| {
                [bash.stdout, bash.stderr]
                    .iter()
                    .for_each(assert_within_limit)
            }),
            reply::parse_content(sent.clone(), MAX_TEXT_BYTES.into())
                .map(|content| assert!(content.bytes.len() <= MAX_TEXT_BYTES.into())),
            reply::parse_listing(sent.clone(), &terms).map(|listing| {
                assert!(listing.entries.len() <= MAX_ENTRIES.into());
                for name in listing.entries.iter().map(|entry| entry.name.as_str()) {
                    assert_eq!(std::path::Path::new(name).file_name(), Some(name.as_ref()));
                }
            }),
            reply::parse_done(sent),
        ];
        assert!(outcomes.iter().flatten().count() <= 1);
        for error in outcomes.into_iter().filter_map(Result::err) {
            // A sandbox must not be able to claim that it is gone, or to choose an error's text.
            assert!(matches!(
                error,
                SandboxError::Malformed | SandboxError::Failed(_)
            ));
            assert!(!error.to_string().contains(char::is_control));
        }
    }
}

fn assert_within_limit(text: &CapturedText) {
    assert!(text.text.chars().count() <= MAX_TEXT_BYTES.into());
}

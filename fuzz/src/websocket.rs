//! Fuzz checks for WebSocket frames and permessage-deflate.

use weir_l7::websocket::{ClientDecoder, ClientEvent, FrameError, FrameTracker, TextAssembler};

use crate::support::{LIMITS, splits, within};

/// The outcome of relaying a client's frames.
#[derive(Debug, Default, PartialEq)]
struct Relayed {
    /// The bytes that are forwarded to the server.
    sent: Vec<u8>,
    /// The text messages that the policy would evaluate.
    evaluated: Vec<String>,
    error: Option<FrameError>,
}

/// Relays a client's frames in reads that end at `ends`, and records the output in `relayed`.
fn relay(
    input: &[u8],
    ends: &[usize],
    deflate: bool,
    relayed: &mut Relayed,
) -> Result<(), FrameError> {
    let mut decoder = ClientDecoder::new(deflate);
    let mut start = 0;
    let mut assembly = None;
    for end in ends {
        while let Some((event, used)) = decoder.decode(&input[start..*end], &LIMITS)? {
            start += used;
            match event {
                ClientEvent::Control(raw)
                | ClientEvent::Close(raw)
                | ClientEvent::BinaryStart(raw)
                | ClientEvent::Binary(raw) => {
                    relayed.sent.extend_from_slice(raw);
                }
                ClientEvent::TextStart(plan) => {
                    assert!(plan.max_len() <= 16 * 1024);
                    assembly = Some(within(
                        plan.max_len() + plan.scratch_bytes().unwrap_or(0),
                        || TextAssembler::new(plan),
                    ));
                }
                ClientEvent::Text(piece) => {
                    within(0, || assembly.as_mut().unwrap().push(&piece, &LIMITS))?
                }
                ClientEvent::TextEnd => {
                    let text = assembly.take().unwrap().finish(&LIMITS)?;
                    relayed.evaluated.push(text.as_str().to_owned());
                    let payload = text.encode(&mut relayed.sent);
                    relayed.sent.extend(payload);
                }
            }
        }
    }
    Ok(())
}

fn relayed(input: &[u8], ends: &[usize], deflate: bool) -> Relayed {
    let mut relayed = Relayed::default();
    relayed.error = relay(input, ends, deflate, &mut relayed).err();
    relayed
}

/// Checks that frames are relayed the same however they are split, and that relaying the output
/// again changes nothing.
pub(crate) fn client_frames(input: &[u8]) {
    for deflate in [false, true] {
        let [whole, split] = splits(input).map(|ends| relayed(input, &ends, deflate));
        assert_eq!(whole, split);
        assert_eq!(
            relayed(&whole.sent, &[whole.sent.len()], deflate),
            Relayed {
                error: None,
                ..whole
            }
        );
    }
    let [whole, split] = splits(input).map(|ends| as_server_frames(input, &ends));
    assert_eq!(whole, split);
}

/// Where a [`FrameTracker`] stands after it has been given a server's frames.
#[derive(Debug, PartialEq)]
struct TrackerPosition {
    consumed: usize,
    is_between_frames: bool,
    is_closed: bool,
}

fn as_server_frames(input: &[u8], ends: &[usize]) -> TrackerPosition {
    let mut tracker = FrameTracker::default();
    let mut consumed = 0;
    for end in ends {
        consumed += within(0, || tracker.advance(&input[consumed..*end]).unwrap_or(0));
    }
    TrackerPosition {
        consumed,
        is_between_frames: tracker.is_between_frames(),
        is_closed: tracker.is_closed(),
    }
}

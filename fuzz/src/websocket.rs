//! WebSocket frames and inflation.

use weir_l7::websocket::{ClientDecoder, ClientEvent, FrameError, FrameTracker, TextAssembler};

use crate::{LIMITS, splits, within};

#[derive(Debug, Default, PartialEq)]
struct Relayed {
    /// What the server is sent.
    sent: Vec<u8>,
    judged: Vec<String>,
    error: Option<FrameError>,
}

fn relay(input: &[u8], ends: &[usize], deflate: bool, relayed: &mut Relayed) -> Result<(), FrameError> {
    let (mut decoder, mut start, mut assembly) = (ClientDecoder::new(deflate), 0, None);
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
                    assembly =
                        Some(within(plan.max_len() + plan.scratch_bytes().unwrap_or(0), || TextAssembler::new(plan)));
                }
                ClientEvent::Text(piece) => within(0, || assembly.as_mut().unwrap().push(&piece, &LIMITS))?,
                ClientEvent::TextEnd => {
                    let text = assembly.take().unwrap().finish(&LIMITS)?;
                    relayed.judged.push(text.as_str().to_owned());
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

pub(crate) fn client_frames(input: &[u8]) {
    for deflate in [false, true] {
        let [whole, split] = splits(input).map(|ends| relayed(input, &ends, deflate));
        assert_eq!(whole, split);
        assert_eq!(relayed(&whole.sent, &[whole.sent.len()], deflate), Relayed { error: None, ..whole });
    }
    let [whole, split] = splits(input).map(|ends| as_server_frames(input, &ends));
    assert_eq!(whole, split);
}

fn as_server_frames(input: &[u8], ends: &[usize]) -> (usize, bool, bool) {
    let (mut boundaries, mut start) = (FrameTracker::default(), 0);
    for end in ends {
        start += within(0, || boundaries.advance(&input[start..*end]).unwrap_or(0));
    }
    (start, boundaries.is_between_frames(), boundaries.is_closed())
}

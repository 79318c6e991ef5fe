//! These tests run a client's frames through the decoder and the assembler, as the relay does, and
//! track a server's.

use flate2::{Compress, Compression, FlushCompress};
use weir_limits::websocket::{BINARY_FRAME_BYTES, FRAGMENTS, TEXT_BYTES};
use weir_limits::{Limit, Limits};

use super::*;

const MIB: usize = 1 << 20;
const MASK: [u8; 4] = [0x37, 0xfa, 0x21, 0x3d];

// These flags and opcodes make up a frame's first byte.
const FIN: u8 = 0x80;
const DEFLATED: u8 = 0x40;
const RSV2: u8 = 0x20;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = FIN | 8;
const PING: u8 = FIN | 9;
const RESERVED_DATA: u8 = 3;
const RESERVED_CONTROL: u8 = 11;

// A frame's second byte has the mask flag, and either a short length or the size of the length that
// follows.
const MASKED: u8 = 0x80;
const LENGTH_16: u8 = 126;
const LENGTH_64: u8 = 127;

// These say whether permessage-deflate was negotiated.
const WITH_DEFLATE: bool = true;
const WITHOUT_DEFLATE: bool = false;

/// A sender removes these bytes from the end of every compressed message.
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// The close code 1000, as it starts a close frame's payload.
const NORMAL_CLOSURE: &[u8] = &1000u16.to_be_bytes();

/// Returns a masked frame header. `first` is its first byte, which has the flags and the opcode.
fn header(first: u8, length: usize) -> Vec<u8> {
    let length = match (u8::try_from(length), u16::try_from(length)) {
        (Ok(short @ ..LENGTH_16), _) => vec![MASKED | short],
        (_, Ok(medium)) => [&[MASKED | LENGTH_16][..], &medium.to_be_bytes()].concat(),
        _ => [&[MASKED | LENGTH_64][..], &(length as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, &MASK].concat()
}

/// Returns a whole masked frame.
fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = header(first, payload.len());
    frame.extend(
        payload
            .iter()
            .zip(MASK.iter().cycle())
            .map(|(byte, mask)| byte ^ mask),
    );
    frame
}

/// Compresses `text` as a permessage-deflate sender does.
fn deflate(text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len() + 64);
    let zlib_header = false;
    Compress::new(Compression::best(), zlib_header)
        .compress_vec(text, &mut out, FlushCompress::Sync)
        .unwrap();
    out.strip_suffix(&DEFLATE_TAIL).unwrap().to_vec()
}

/// Returns what the relay would send upstream if `input` arrived in reads of `size` bytes.
fn relay_with_read_size(input: &[u8], size: usize) -> Result<Vec<u8>, FrameError> {
    let limits = Limits::default();
    let mut decoder = ClientDecoder::new(WITH_DEFLATE);
    let mut assembler = None;
    let mut sent = Vec::new();
    let mut start = 0;
    for end in (0..input.len()).step_by(size).skip(1).chain([input.len()]) {
        while let Some((event, consumed)) = decoder.decode(&input[start..end], &limits)? {
            start += consumed;
            match event {
                ClientEvent::Control(raw)
                | ClientEvent::Close(raw)
                | ClientEvent::BinaryStart(raw)
                | ClientEvent::Binary(raw) => {
                    sent.extend_from_slice(raw);
                }
                ClientEvent::TextStart(plan) => assembler = Some(TextAssembler::new(plan)),
                ClientEvent::Text(chunk) => assembler
                    .as_mut()
                    .unwrap()
                    .push_deferring(&chunk, &limits)?,
                ClientEvent::TextEnd => {
                    let mut payload = assembler
                        .take()
                        .unwrap()
                        .finish(&limits)?
                        .encode_incrementally(&mut sent);
                    while !payload.is_finished() {
                        sent.extend(payload.next_chunk(size));
                    }
                }
            }
        }
        if let Some(assembler) = &mut assembler
            && assembler.has_backlog()
        {
            assembler.inflate_backlog(&limits)?;
        }
    }
    Ok(sent)
}

/// Returns what the relay would send upstream, and asserts that the result is the same for several
/// read sizes.
fn relay(input: &[u8]) -> Result<Vec<u8>, FrameError> {
    let whole = relay_with_read_size(input, usize::MAX);
    // Small reads of a large input would be slow. The odd sizes keep reads from lining up with the
    // mask or a buffer.
    let sizes = if input.len() < MIB {
        &[1, 2, 3, 7, 4099][..]
    } else {
        &[65_537]
    };
    for &size in sizes {
        assert!(
            relay_with_read_size(input, size) == whole,
            "reads of {size} bytes differ"
        );
    }
    whole
}

fn exceeded_limit(input: &[u8]) -> Option<Limit> {
    match relay(input) {
        Err(FrameError::Limit(exceeded)) => Some(exceeded.limit()),
        _ => None,
    }
}

#[test]
fn text_is_forwarded_as_one_uncompressed_frame_and_the_rest_unchanged() {
    let text = "grüße, 世界".repeat(20);
    let text = text.as_bytes();
    let compressed = deflate(text);
    let ping = frame(PING, b"?");
    // The ping comes out first, because text is buffered until its last fragment.
    let expected = Ok([ping.clone(), frame(FIN | TEXT, text)].concat());
    for (first, payload) in [(TEXT, text), (TEXT | DEFLATED, &compressed)] {
        let parts = [
            frame(first, &payload[..3]),
            frame(CONTINUATION, b""),
            ping.clone(),
            frame(FIN | CONTINUATION, &payload[3..]),
        ];
        assert_eq!(relay(&parts.concat()), expected);
    }

    let close = frame(CLOSE, &[NORMAL_CLOSURE, b"bye"].concat());
    // A binary message is never inflated, so this one passes although it is not valid DEFLATE.
    let raw = [
        frame(BINARY | DEFLATED, &[0xff; 300]),
        ping,
        frame(FIN | CONTINUATION, b"end"),
        frame(FIN | TEXT, b""),
    ]
    .concat();
    assert_eq!(relay(&raw), Ok(raw));
    // A close frame discards the text message that it interrupts.
    assert_eq!(
        relay(&[frame(TEXT, b"never ends"), close.clone()].concat()),
        Ok(close)
    );
}

#[test]
fn every_form_of_a_compressed_hello_in_rfc_7692_inflates() {
    // These are the examples in section 7.2.3: one compressed block, a stored block, a final block,
    // and two blocks.
    for compressed in [
        &b"\xf2\x48\xcd\xc9\xc9\x07\x00"[..],
        b"\x00\x05\x00\xfa\xffHello\x00",
        b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00",
        b"\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00",
    ] {
        assert_eq!(
            relay(&frame(FIN | DEFLATED | TEXT, compressed)),
            Ok(frame(FIN | TEXT, b"Hello"))
        );
    }
}

#[test]
fn each_protocol_violation_has_its_error() {
    use FrameError::*;
    let unfinished = frame(TEXT, b"a");
    for (input, error) in [
        (frame(FIN | RESERVED_DATA, b""), Opcode),
        (frame(FIN | RESERVED_CONTROL, b""), Opcode),
        (vec![FIN | TEXT, 1, b'a'], Unmasked),
        (frame(FIN | RSV2 | TEXT, b""), ReservedBit),
        // Only the first frame of a data message may have the compression flag.
        (frame(PING | DEFLATED, b""), ReservedBit),
        (
            [unfinished.clone(), frame(DEFLATED | CONTINUATION, b"")].concat(),
            ReservedBit,
        ),
        // A length of 125 must not use the 16-bit form.
        (
            [[FIN | TEXT, MASKED | LENGTH_16, 0, 125], MASK].concat(),
            Length,
        ),
        // The top bit of a 64-bit length must be zero.
        (header(BINARY, 1 << 63), Length),
        // A control frame has at most 125 bytes of payload, and cannot be fragmented.
        (header(PING, 126), Control),
        (frame(PING & !FIN, b""), Control),
        (frame(FIN | CONTINUATION, b""), Sequence),
        ([unfinished, frame(FIN | BINARY, b"")].concat(), Sequence),
        // A close code has two bytes, and 1005 is reserved for "no code was sent".
        (frame(CLOSE, &NORMAL_CLOSURE[..1]), CloseCode),
        (frame(CLOSE, &1005u16.to_be_bytes()), CloseCode),
        (frame(CLOSE, &[NORMAL_CLOSURE, b"\xff"].concat()), Utf8),
        (
            [frame(CLOSE, b""), frame(FIN | TEXT, b"")].concat(),
            AfterClose,
        ),
        (frame(FIN | TEXT, b"cut \xe4\xb8"), Utf8),
        (frame(FIN | DEFLATED | TEXT, &deflate(b"\xff")), Utf8),
        // This block has the reserved type.
        (frame(FIN | DEFLATED | TEXT, b"\x07"), Deflate),
        // This message refers back to the previous one.
        (
            frame(FIN | DEFLATED | TEXT, b"\xf2\x00\x11\x00\x00"),
            Deflate,
        ),
        // This message hides bytes after its final block.
        (
            frame(
                FIN | DEFLATED | TEXT,
                b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00more",
            ),
            Deflate,
        ),
    ] {
        assert_eq!(relay(&input), Err(error), "{}", input.escape_ascii());
    }

    let not_negotiated = ClientDecoder::new(WITHOUT_DEFLATE)
        .decode(&header(DEFLATED | TEXT, 0), &Limits::default())
        .err();
    assert_eq!(not_negotiated, Some(ReservedBit));
}

#[test]
fn text_is_bounded_as_sent_and_as_inflated() {
    // This is one byte more than the default limit.
    let text = vec![b't'; 4 * MIB + 1];
    let largest = frame(FIN | TEXT, &text[1..]);
    assert!(relay(&largest).as_ref() == Ok(&largest));
    assert!(relay(&frame(FIN | DEFLATED | TEXT, &deflate(&text[1..]))) == Ok(largest));
    for input in [
        header(FIN | TEXT, text.len()),
        header(FIN | DEFLATED | TEXT, text.len()),
        [frame(TEXT, b"t"), header(CONTINUATION, 4 * MIB)].concat(),
        frame(FIN | DEFLATED | TEXT, &deflate(&text)),
        // This message never ends, which shows that the limit is enforced during inflation, and not
        // afterwards.
        frame(DEFLATED | TEXT, &deflate(&text.repeat(2))),
    ] {
        assert_eq!(exceeded_limit(&input), Some(TEXT_BYTES));
    }
}

#[test]
fn a_deferring_push_leaves_large_work_in_the_backlog() {
    let limits = Limits::default();
    // Empty stored blocks produce no text, but reading many of them is still work.
    let empty_blocks = [&b"\x00\x00\x00\xff\xff".repeat(4000)[..], b"\x00"].concat();
    // `push_deferring` stops once input and output together exceed `workers.inline_bytes`, which is
    // 8 KiB. It works in steps of 4 KiB, so it produces at most 12 KiB.
    for (compressed, length, has_backlog) in [
        (deflate(&[b't'; 4000]), 4000, false),
        (deflate(&vec![b't'; MIB]), MIB, true),
        (empty_blocks, 0, true),
    ] {
        let input = frame(FIN | DEFLATED | TEXT, &compressed);
        let mut decoder = ClientDecoder::new(WITH_DEFLATE);
        let Ok(Some((ClientEvent::TextStart(plan), consumed))) = decoder.decode(&input, &limits)
        else {
            panic!("no header")
        };
        let Ok(Some((ClientEvent::Text(chunk), _))) = decoder.decode(&input[consumed..], &limits)
        else {
            panic!("no payload")
        };

        let mut assembler = TextAssembler::new(plan);
        assembler.push_deferring(&chunk, &limits).unwrap();
        assert_eq!(assembler.has_backlog(), has_backlog);
        assert!(
            assembler.length() <= 12 * 1024,
            "only a few steps may run on the caller's thread"
        );
        assert_eq!(assembler.finish(&limits).unwrap().as_str().len(), length);
    }
}

#[test]
fn fragments_are_counted_for_each_message() {
    for opcode in [TEXT, BINARY] {
        let message = |count: usize| {
            [
                frame(opcode, b""),
                frame(CONTINUATION, b"").repeat(count - 2),
                frame(FIN, b""),
            ]
            .concat()
        };
        // The default limit is 4096 fragments.
        assert!(relay(&message(4096).repeat(2)).is_ok());
        assert_eq!(exceeded_limit(&message(4097)), Some(FRAGMENTS));
    }
}

#[test]
fn a_binary_frame_streams_up_to_its_bound() {
    // The default limit is 16 MiB. It is checked on the header, and the payload is then forwarded
    // as it arrives.
    let partial = [header(FIN | BINARY, 16 * MIB), b"the start".to_vec()].concat();
    assert_eq!(relay(&partial), Ok(partial));
    assert_eq!(
        exceeded_limit(&header(FIN | BINARY, 16 * MIB + 1)),
        Some(BINARY_FRAME_BYTES)
    );
}

#[test]
fn server_frames_are_tracked_across_any_split() {
    // The payloads of these three frames contain 0x88, which is also the first byte of a close
    // frame.
    let empty = [FIN | TEXT, 0];
    let short = [BINARY, 3, CLOSE, 0, CLOSE];
    let long = [&[FIN | CONTINUATION, LENGTH_16, 0, 128][..], &[CLOSE; 128]].concat();
    let frames = [&empty[..], &short, &long].concat();
    let boundaries = [0, empty.len(), empty.len() + short.len(), frames.len()];
    for split in 0..=frames.len() {
        let mut tracker = FrameTracker::default();
        // `advance` returns how many bytes can be relayed, which leaves out an incomplete header.
        let consumed = tracker.advance(&frames[..split]).unwrap();
        assert_eq!(
            tracker.is_between_frames(),
            boundaries.contains(&consumed),
            "{split}"
        );
        assert_eq!(
            tracker.advance(&frames[consumed..]),
            Ok(frames.len() - consumed)
        );
        assert!(tracker.is_between_frames() && !tracker.is_closed());

        // A close frame is followed by a frame with a reserved opcode.
        assert_eq!(tracker.advance(&[CLOSE, 0, FIN | RESERVED_DATA, 0]), Ok(2));
        assert!(tracker.is_closed());
        // The call above stopped in front of the invalid frame, and this one reports it.
        assert_eq!(
            tracker.advance(&[FIN | RESERVED_DATA, 0]),
            Err(FrameError::Opcode)
        );
    }
}

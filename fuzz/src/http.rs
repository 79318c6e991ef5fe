//! Fuzz checks for HTTP/1 heads and chunked bodies: what weir encodes must parse back to what it
//! decoded.

use std::fmt::Debug;
use std::sync::LazyLock;

use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, HttpError, Method, Request, RequestHead,
    Response, encode_chunk_size, encode_last_chunk,
};
use weir_limits::{Limits, Settings};

use crate::support::{LIMITS, splits, within};

/// The default limits, for parsing weir's own output, which can be a little longer than its input.
static DEFAULT_LIMITS: LazyLock<Limits> = LazyLock::new(|| Limits::new(&Settings::default()));

/// The memory allowed for parsing a head of 1 KiB, including httparse's slot for each field that it
/// could have.
const HEAD_MEMORY: usize = 24 * 1024;

type Parsed<T> = Result<Option<(T, usize)>, HttpError>;

/// Parses a head in one read and in many, asserts that the results agree, and returns the head if
/// it is valid.
///
/// Errors are not compared, because the split can change which of two errors is found first.
fn parse_head<T: PartialEq + Debug>(
    input: &[u8],
    parse: impl Fn(&mut HeadScanner, &[u8]) -> Parsed<T>,
) -> Option<T> {
    let [whole, split] = splits(input).map(|ends| {
        let mut scanner = HeadScanner::default();
        within(HEAD_MEMORY, || {
            ends.iter()
                .find_map(|end| parse(&mut scanner, &input[..*end]).transpose())
        })
        .map(Result::ok)
    });
    assert_eq!(whole, split);
    assert!(
        whole.is_some() || input.len() <= 8192,
        "an endless head is still awaited"
    );
    whole.flatten().map(|(head, _)| head)
}

/// Returns every field but `Content-Length`, which the encoder derives from the framing.
fn fields_without_length(fields: &Fields) -> Vec<(&str, &[u8])> {
    fields
        .iter()
        .filter(|(name, _)| !name.eq_ignore_ascii_case("content-length"))
        .collect()
}

/// Checks that a request head survives encoding and parsing again.
pub(crate) fn request_head(input: &[u8]) {
    let head = parse_head(input, |scanner, bytes| {
        RequestHead::parse(scanner, bytes, &LIMITS)
    });
    let Some(RequestHead::Request(mut evaluated)) = head else {
        return;
    };
    evaluated.fields.set("Host", b"a.test").unwrap();
    let mut sent = Vec::new();
    evaluated.encode(&mut sent);
    let Ok(Some((RequestHead::Request(read), length))) =
        RequestHead::parse(&mut HeadScanner::default(), &sent, &DEFAULT_LIMITS)
    else {
        panic!("what was sent does not parse: {}", sent.escape_ascii());
    };
    let meaning = |it: &Request| {
        (
            it.method.clone(),
            it.target.as_str().to_owned(),
            it.framing,
            it.websocket,
        )
    };
    assert_eq!(
        (meaning(&read), fields_without_length(&read.fields), length),
        (
            meaning(&evaluated),
            fields_without_length(&evaluated.fields),
            sent.len()
        )
    );
}

/// Checks that a response head survives encoding and parsing again, in reply to both GET and HEAD.
pub(crate) fn response_head(input: &[u8]) {
    for method in ["GET", "HEAD"].map(|name| Method::parse(name).unwrap()) {
        let Some(evaluated) = parse_head(input, |scanner, bytes| {
            Response::parse(scanner, bytes, &method, &LIMITS)
        }) else {
            continue;
        };
        let mut sent = Vec::new();
        evaluated.encode(evaluated.framing, evaluated.connection_close, &mut sent);
        let (read, length) =
            Response::parse(&mut HeadScanner::default(), &sent, &method, &DEFAULT_LIMITS)
                .unwrap()
                .unwrap();
        let meaning = |it: &Response| (it.status, it.framing, it.websocket);
        assert_eq!(
            (meaning(&read), fields_without_length(&read.fields), length),
            (
                meaning(&evaluated),
                fields_without_length(&evaluated.fields),
                sent.len()
            )
        );
    }
}

/// How the decoding of a chunked body ended.
#[derive(Debug, PartialEq)]
enum End {
    Incomplete,
    Rejected,
    /// The body ended after this many bytes of input, with these trailers.
    Complete(usize, Option<Fields>),
}

/// Decodes a chunked body in reads that end at `ends`, and returns its data and how it ended.
fn decode(input: &[u8], ends: &[usize]) -> (Vec<u8>, End) {
    let mut decoder = BodyDecoder::new(Framing::Chunked);
    let mut body = Vec::new();
    let mut start = 0;
    for end in ends {
        loop {
            // The decoder buffers nothing but trailers.
            match within(HEAD_MEMORY + 2 * input.len(), || {
                decoder.decode(&input[start..*end], &LIMITS)
            }) {
                Err(_) => return (body, End::Rejected),
                Ok(BodyEvent::End(used, trailers)) => {
                    return (body, End::Complete(start + used, trailers));
                }
                Ok(BodyEvent::NeedMore(used)) => {
                    start += used;
                    break;
                }
                Ok(BodyEvent::Data(range)) => {
                    body.extend_from_slice(&input[start..][range.clone()]);
                    start += range.end;
                }
            }
        }
    }
    (body, End::Incomplete)
}

/// Checks that a chunked body decodes the same however it is split, and survives being chunked
/// again.
pub(crate) fn chunks(input: &[u8]) {
    let [whole, split] = splits(input).map(|ends| decode(input, &ends));
    assert_eq!(whole, split);
    let (body, End::Complete(_, trailers)) = whole else {
        return;
    };
    let mut sent = Vec::new();
    for chunk in body.chunks(100) {
        encode_chunk_size(chunk.len(), &mut sent);
        sent.extend([chunk, b"\r\n"].concat());
    }
    encode_last_chunk(trailers.as_ref(), &mut sent);
    assert_eq!(
        decode(&sent, &[sent.len()]),
        (body, End::Complete(sent.len(), trailers))
    );
}

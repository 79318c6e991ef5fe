//! HTTP/1 heads and chunks.

use std::fmt::Debug;
use std::sync::LazyLock;

use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, HttpError, Method, Request, RequestHead, Response,
    encode_chunk_size, encode_last_chunk,
};
use weir_limits::{Limits, Settings};

use crate::{LIMITS, splits, within};

/// What we write can be a little longer than what we read.
static ROOMY: LazyLock<Limits> = LazyLock::new(|| Limits::new(&Settings::default()));

/// A head of 1 KiB, and httparse's slot for each field that it could have.
const HEAD_MEMORY: usize = 24 * 1024;

type Parsed<T> = Result<Option<(T, usize)>, HttpError>;

/// The head, however it arrives. Which of two faults is found first may differ.
fn head<T: PartialEq + Debug>(input: &[u8], parse: impl Fn(&mut HeadScanner, &[u8]) -> Parsed<T>) -> Option<T> {
    let [whole, split] = splits(input).map(|ends| {
        let mut scanner = HeadScanner::default();
        within(HEAD_MEMORY, || ends.iter().find_map(|end| parse(&mut scanner, &input[..*end]).transpose()))
            .map(Result::ok)
    });
    assert_eq!(whole, split);
    assert!(whole.is_some() || input.len() <= 8192, "an endless head is still awaited");
    whole.flatten().map(|(head, _)| head)
}

/// All but the field that is written from the framing.
fn content(fields: &Fields) -> Vec<(&str, &[u8])> {
    fields.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("content-length")).collect()
}

pub(crate) fn request_head(input: &[u8]) {
    let head = head(input, |scanner, bytes| RequestHead::parse(scanner, bytes, &LIMITS));
    let Some(RequestHead::Request(mut judged)) = head else { return };
    judged.fields.set("Host", b"a.test").unwrap();
    let mut sent = Vec::new();
    judged.encode(&mut sent);
    let Ok(Some((RequestHead::Request(read), length))) = RequestHead::parse(&mut HeadScanner::default(), &sent, &ROOMY)
    else {
        panic!("what was sent does not parse: {}", sent.escape_ascii());
    };
    let meaning = |it: &Request| (it.method.clone(), it.target.as_str().to_owned(), it.framing, it.websocket);
    assert_eq!(
        (meaning(&read), content(&read.fields), length),
        (meaning(&judged), content(&judged.fields), sent.len())
    );
}

pub(crate) fn response_head(input: &[u8]) {
    for method in ["GET", "HEAD"].map(|name| Method::parse(name).unwrap()) {
        let Some(judged) = head(input, |scanner, bytes| Response::parse(scanner, bytes, &method, &LIMITS)) else {
            continue;
        };
        let mut sent = Vec::new();
        judged.encode(judged.framing, judged.connection_close, &mut sent);
        let (read, length) = Response::parse(&mut HeadScanner::default(), &sent, &method, &ROOMY).unwrap().unwrap();
        let meaning = |it: &Response| (it.status, it.framing, it.websocket);
        assert_eq!(
            (meaning(&read), content(&read.fields), length),
            (meaning(&judged), content(&judged.fields), sent.len())
        );
    }
}

#[derive(Debug, PartialEq)]
enum End {
    Awaited,
    Refused,
    /// So many bytes, with these trailers.
    Complete(usize, Option<Fields>),
}

fn decode(input: &[u8], ends: &[usize]) -> (Vec<u8>, End) {
    let (mut decoder, mut body, mut start) = (BodyDecoder::new(Framing::Chunked), Vec::new(), 0);
    for end in ends {
        loop {
            // The decoder holds nothing but trailers.
            match within(HEAD_MEMORY + 2 * input.len(), || decoder.decode(&input[start..*end], &LIMITS)) {
                Err(_) => return (body, End::Refused),
                Ok(BodyEvent::End(used, trailers)) => return (body, End::Complete(start + used, trailers)),
                Ok(BodyEvent::NeedMore(used)) => break start += used,
                Ok(BodyEvent::Data(range)) => {
                    body.extend_from_slice(&input[start..][range.clone()]);
                    start += range.end;
                }
            }
        }
    }
    (body, End::Awaited)
}

pub(crate) fn chunks(input: &[u8]) {
    let [whole, split] = splits(input).map(|ends| decode(input, &ends));
    assert_eq!(whole, split);
    let (body, End::Complete(_, trailers)) = whole else { return };
    let mut sent = Vec::new();
    for chunk in body.chunks(100) {
        encode_chunk_size(chunk.len(), &mut sent);
        sent.extend([chunk, b"\r\n"].concat());
    }
    encode_last_chunk(trailers.as_ref(), &mut sent);
    assert_eq!(decode(&sent, &[sent.len()]), (body, End::Complete(sent.len(), trailers)));
}

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use weir_l7::http::{Framing, Method, Response};

use super::*;
use crate::{FrameRedactor, Redactor};

fn response(head: &str) -> Response {
    let head = format!("HTTP/1.1 {}\r\n\r\n", head.replace('\n', "\r\n"));
    let get = Method::parse("GET").unwrap();
    Response::parse(&mut HeadScanner::default(), head.as_bytes(), &get, &Limits::default()).unwrap().unwrap().0
}

fn begun(loan: &CredentialScope, head: &str) -> Redactor {
    let mut scrub = loan.redactor(false).unwrap();
    scrub.redact_head(&response(head)).unwrap();
    scrub
}

fn push(scrub: &mut Redactor, mut data: &[u8], limits: &Limits) -> Result<String, CredentialError> {
    let mut out = Vec::new();
    while scrub.redact_body(&mut data, 64, &mut out, limits)? {}
    Ok(String::from_utf8(out).unwrap())
}

fn whole(mut scrub: Redactor, body: &[u8], step: usize, limits: &Limits) -> Result<String, CredentialError> {
    let text: String = body.chunks(step).map(|piece| push(&mut scrub, piece, limits)).collect::<Result<_, _>>()?;
    let mut rest = Vec::new();
    scrub.finish(&mut rest)?;
    Ok(text + str::from_utf8(&rest).unwrap())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

async fn loan() -> CredentialScope {
    Start::with("").load().await.loan("a.test", &get("/", ""))
}

#[tokio::test]
async fn every_encoding_is_redacted_wherever_the_text_is_split() {
    let (loan, limits) = (loan().await, Limits::default());
    let (theirs, ours) = (STANDARD.encode(format!("me:{KEY}")), STANDARD.encode(format!("me:{SECRET}")));
    loan.inject_head(&get("/", &format!("Authorization: Basic {theirs}")), false).await.unwrap();
    let body =
        format!(r"{SECRET}{SECRET} s3s3cr3t+\/canary= s3cr3t%2B%2Fcanary%3D s3cr3t\u002B/canary= Basic {ours} s3cr");
    for step in 1..=body.len() {
        let scrubbed = whole(begun(&loan, "200 OK"), body.as_bytes(), step, &limits).unwrap();
        assert_eq!(scrubbed, format!("{KEY}{KEY} s3{KEY} {KEY} {KEY} Basic {theirs} s3cr"), "{step}");
    }
    for user in ["a", "ab", "abc", "abcd"] {
        let body = STANDARD.encode(format!("{user}:{SECRET}!"));
        let scrubbed = whole(begun(&loan, "200 OK"), body.as_bytes(), 3, &limits).unwrap();
        assert!(scrubbed.contains(KEY) && scrubbed.len() <= KEY.len() + 13, "{scrubbed}");
    }
}

#[tokio::test]
async fn only_a_possible_prefix_of_a_secret_is_buffered() {
    let (mut scrub, limits) = (begun(&loan().await, "200 OK\nContent-Type: text/event-stream"), Limits::default());
    for (piece, passed) in [("data: 1\n\n", "data: 1\n\n"), ("a s3c", "a "), ("ond\n", "s3cond\n"), (SECRET, KEY)] {
        assert_eq!(push(&mut scrub, piece.as_bytes(), &limits).unwrap(), passed);
    }
}

#[tokio::test]
async fn a_head_is_redacted_and_selects_the_body_mode() {
    let loan = loan().await;
    let head =
        loan.redactor(false).unwrap().redact_head(&response(&format!("403 {SECRET}\nLocation: /?k={SECRET}"))).unwrap();
    assert_eq!((head.reason(), head.fields.get("location")), ("Forbidden", Some(format!("/?k={KEY}").as_bytes())));
    let (kept, chunked) = (Framing::Length(9), Framing::Chunked);
    for (stored, head, expected) in [
        (false, "200 OK\nContent-Type: application/problem+json", Ok((true, chunked))),
        (false, "200 OK\nContent-Type: application/zip\nContent-Encoding: br", Ok((false, kept))),
        (false, "206 OK\nContent-Type: application/zip\nContent-Encoding: gzip", Ok((false, kept))),
        (false, "400 Bad\nContent-Type: application/zip\nContent-Encoding: gzip", Ok((true, chunked))),
        (false, "200 OK\nContent-Type: application/grpc+json", Ok((true, kept))),
        (false, "206 OK\nContent-Type: text/plain", Ok((true, kept))),
        (false, "200 OK\nContent-Type: text/plain\nContent-Encoding: br", Err(CredentialError::UnsupportedEncoding)),
        (false, "200 OK\nContent-Encoding: gzip, gzip", Err(CredentialError::UnsupportedEncoding)),
        (false, "206 OK\nContent-Encoding: gzip", Err(CredentialError::UnsupportedEncoding)),
        (true, "200 OK\nContent-Type: text/plain", Ok((true, kept))),
        (true, "200 OK\nContent-Type: text/plain\nContent-Encoding: gzip", Ok((false, kept))),
        (true, "403 No\nContent-Type: application/xml", Ok((true, chunked))),
    ] {
        let mut scrub = loan.redactor(stored).unwrap();
        let framing = scrub.redact_head(&response(&format!("{head}\nContent-Length: 9"))).map(|head| head.framing);
        assert_eq!(framing.map(|framing| (scrub.redacts_body(), framing)), expected, "{head}");
    }
    let range = whole(begun(&loan, "206 OK"), format!("<{SECRET}>").as_bytes(), 4, &Limits::default());
    assert_eq!(range, Ok(format!("<{}>", &KEY[..SECRET.len()])));
}

#[tokio::test]
async fn a_compressed_response_is_decoded_within_a_limit() {
    let (loan, mut settings) = (loan().await, Settings::default());
    settings.set(Layer::Operator, "credentials.decoded_bytes", "1KiB").unwrap();
    let decode =
        |body: &[u8], step| whole(begun(&loan, "200 OK\nContent-Encoding: GZIP"), body, step, &Limits::new(&settings));
    let members = [gzip(&SECRET[..5]), gzip(&SECRET[5..])].concat();
    for step in [1, 7, 1000] {
        assert_eq!(decode(&members, step).as_deref(), Ok(KEY));
        assert_eq!(decode(&gzip(&"x".repeat(1024)), step).unwrap().len(), 1024);
        assert!(matches!(decode(&gzip(&"x".repeat(1025)), step), Err(CredentialError::DecodedTooLarge(_))));
        assert_eq!(decode(&members[..members.len() - 1], step), Err(CredentialError::UnsupportedEncoding));
        assert_eq!(decode(SECRET.as_bytes(), step), Err(CredentialError::UnsupportedEncoding));
    }
}

#[tokio::test]
async fn server_messages_are_redacted_across_frames() {
    let frame =
        |first: u8, payload: &str| [&[first, u8::try_from(payload.len()).unwrap()], payload.as_bytes()].concat();
    let long = [&[0x82, 126, 1, 0][..], &[b'x'; 256]].concat();
    let (start, end) = (format!("a {}", &SECRET[..4]), &SECRET[4..]);
    let input = [
        frame(1, &start),
        frame(0x89, "ping"),
        frame(0x80, end),
        long.clone(),
        frame(0x81, ""),
        frame(0x88, &format!("\u{3}x{SECRET}")),
    ];
    let expected =
        [frame(1, "a "), frame(0x89, "ping"), frame(0x80, KEY), long, frame(0x81, ""), frame(0x88, "\u{3}x")];
    let (loan, mut scrub, mut out) = (loan().await, FrameRedactor::default(), Vec::new());
    loan.redact_frames(&mut scrub, &input.concat(), &mut out);
    assert_eq!(out, expected.concat());

    let masked = &KEY[..SECRET.len()];
    let input = [frame(2, &start), frame(0x8a, SECRET), frame(0x80, end)].concat();
    out.clear();
    loan.redact_frames(&mut scrub, &input, &mut out);
    assert_eq!(out, [frame(2, "a "), frame(0x8a, masked), frame(0x80, masked)].concat());

    out.clear();
    frame(0x82, SECRET).chunks(1).for_each(|byte| loan.redact_frames(&mut scrub, byte, &mut out));
    assert_eq!(out, frame(0x82, masked));
}

#[tokio::test]
async fn a_binary_body_is_redacted_at_the_same_length() {
    let (loan, limits) = (loan().await, Limits::default());
    let (body, expected) = (format!("\0s{SECRET}\0s3c"), format!("\0s{}\0s3c", &KEY[..SECRET.len()]));
    let head = format!("200 OK\nContent-Type: application/octet-stream\nContent-Length: {}", body.len());
    for step in 1..=body.len() {
        assert_eq!(whole(begun(&loan, &head), body.as_bytes(), step, &limits).unwrap(), expected);
    }
}

#[tokio::test]
async fn a_binary_stream_does_not_buffer_a_messages_last_bytes() {
    let (mut scrub, limits) = (begun(&loan().await, "200 OK\nContent-Type: application/grpc"), Limits::default());
    let masked = &KEY[..SECRET.len()];
    for (piece, passed) in [
        ("one s", "one s"),
        ("3c", "3c"),
        ("r", ""),
        ("ew", "rew"),
        (&SECRET[..2], &SECRET[..2]),
        (&SECRET[2..], &masked[2..]),
        (SECRET, masked),
    ] {
        assert_eq!(push(&mut scrub, piece.as_bytes(), &limits).unwrap(), passed);
    }
}

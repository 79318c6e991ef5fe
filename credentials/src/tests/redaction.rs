//! Tests of redacting secrets from response heads, streamed bodies and WebSocket frames.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use weir_l7::http::{Framing, HeadScanner, Method, Response};
use weir_limits::{Layer, Limits, Settings};

use super::harness::{NOT_SIGNED, PLACEHOLDER, SECRET, TestSetup, get};
use crate::{CredentialError, CredentialScope, FrameRedactor, Redactor};

// The opcodes of WebSocket frames, and the flag on the last frame of a message.
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const RESERVED: u8 = 3;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const FIN: u8 = 0x80;
/// In a frame's second byte, this says that a 16-bit length follows.
const LENGTH_16: u8 = 126;
/// The two bytes of the close code 888, which are also valid UTF-8.
const CLOSE_CODE: &str = "\u{3}x";

// These are the values of `redactor`'s parameter `is_object_store`.
const OBJECT_STORE: bool = true;
const API_SERVER: bool = false;

/// The most bytes that one call of `redact_body` may process. It is small, so that a body takes
/// several calls.
const STEP_BYTES: usize = 64;

/// Returns the scope of a request to the host that the secret is bound to.
async fn bound_scope() -> CredentialScope {
    TestSetup::default()
        .load()
        .await
        .scope("a.test", &get("/", ""))
}

/// Parses a response's head, which starts with the status and has bare newlines.
fn response(head: &str) -> Response {
    let head = format!("HTTP/1.1 {}\r\n\r\n", head.replace('\n', "\r\n"));
    let method = Method::parse("GET").unwrap();
    let parsed = Response::parse(
        &mut HeadScanner::default(),
        head.as_bytes(),
        &method,
        &Limits::default(),
    );
    let (response, _length) = parsed.unwrap().unwrap();
    response
}

/// Returns a redactor that has seen `head`, and is ready for the body.
fn after_head(scope: &CredentialScope, head: &str) -> Redactor {
    let mut redactor = scope.redactor(API_SERVER).unwrap();
    redactor.redact_head(&response(head)).unwrap();
    redactor
}

/// Passes one chunk of a body through `redactor`, and returns what is forwarded.
fn redact_chunk(
    redactor: &mut Redactor,
    mut chunk: &[u8],
    limits: &Limits,
) -> Result<String, CredentialError> {
    let mut out = Vec::new();
    while redactor.redact_body(&mut chunk, STEP_BYTES, &mut out, limits)? {}
    Ok(String::from_utf8(out).unwrap())
}

/// Passes a whole body through `redactor` in chunks of `chunk_size`, and returns what is forwarded.
fn redact_body(
    mut redactor: Redactor,
    body: &[u8],
    chunk_size: usize,
    limits: &Limits,
) -> Result<String, CredentialError> {
    let mut forwarded = String::new();
    for chunk in body.chunks(chunk_size) {
        forwarded += &redact_chunk(&mut redactor, chunk, limits)?;
    }
    let mut rest = Vec::new();
    redactor.finish(&mut rest)?;
    Ok(forwarded + str::from_utf8(&rest).unwrap())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Encodes an unmasked frame with a short payload.
fn frame(first_byte: u8, payload: &str) -> Vec<u8> {
    [
        &[first_byte, u8::try_from(payload.len()).unwrap()],
        payload.as_bytes(),
    ]
    .concat()
}

#[tokio::test]
async fn every_encoding_is_redacted_wherever_the_text_is_split() {
    let scope = bound_scope().await;
    let limits = Limits::default();
    let client_login = STANDARD.encode(format!("me:{PLACEHOLDER}"));
    let injected_login = STANDARD.encode(format!("me:{SECRET}"));
    scope
        .inject_head(
            &get("/", &format!("Authorization: Basic {client_login}")),
            NOT_SIGNED,
        )
        .await
        .unwrap();
    // The secret appears plain, after a false start, and in JSON, percent and base64 encodings. The
    // injected login becomes the one that the client sent. The final `s3cr` is only a prefix.
    let body = format!(
        "{SECRET}{SECRET} s3s3cr3t+\\/canary= s3cr3t%2B%2Fcanary%3D \
         s3cr3t\\u002B/canary= Basic {injected_login} s3cr"
    );
    for chunk_size in 1..=body.len() {
        let redacted = redact_body(
            after_head(&scope, "200 OK"),
            body.as_bytes(),
            chunk_size,
            &limits,
        )
        .unwrap();
        assert_eq!(
            redacted,
            format!(
                "{PLACEHOLDER}{PLACEHOLDER} s3{PLACEHOLDER} {PLACEHOLDER} \
                 {PLACEHOLDER} Basic {client_login} s3cr"
            ),
            "{chunk_size}"
        );
    }

    // These user names put the secret at each alignment in base64. At most 13 characters encode the
    // text around it.
    for user in ["a", "ab", "abc", "abcd"] {
        let body = STANDARD.encode(format!("{user}:{SECRET}!"));
        let redacted =
            redact_body(after_head(&scope, "200 OK"), body.as_bytes(), 3, &limits).unwrap();
        assert!(
            redacted.contains(PLACEHOLDER) && redacted.len() <= PLACEHOLDER.len() + 13,
            "{redacted}"
        );
    }
}

#[tokio::test]
async fn only_a_possible_prefix_of_a_secret_is_buffered() {
    let mut redactor = after_head(
        &bound_scope().await,
        "200 OK\nContent-Type: text/event-stream",
    );
    let limits = Limits::default();
    for (chunk, forwarded) in [
        ("data: 1\n\n", "data: 1\n\n"),
        ("a s3c", "a "),
        ("ond\n", "s3cond\n"),
        (SECRET, PLACEHOLDER),
    ] {
        assert_eq!(
            redact_chunk(&mut redactor, chunk.as_bytes(), &limits).unwrap(),
            forwarded
        );
    }
}

#[tokio::test]
async fn a_head_is_redacted_and_selects_the_body_mode() {
    let scope = bound_scope().await;
    let head = scope
        .redactor(API_SERVER)
        .unwrap()
        .redact_head(&response(&format!("403 {SECRET}\nLocation: /?k={SECRET}")))
        .unwrap();
    // A reason phrase that contains the secret is replaced with the status's standard one.
    assert_eq!(
        (head.reason(), head.fields.get("location")),
        ("Forbidden", Some(format!("/?k={PLACEHOLDER}").as_bytes()))
    );
    let unchanged = Framing::Length(9);
    let chunked = Framing::Chunked;

    // Each case expects whether the body is redacted, and the framing that the client gets.
    for (is_object_store, head, expected) in [
        // Text gets the whole placeholder, so its length may change and it is sent chunked.
        (
            API_SERVER,
            "200 OK\nContent-Type: application/problem+json",
            Ok((true, chunked)),
        ),
        // A successful response that is compressed and is not text is a file, and passes untouched.
        // An error response is decoded and redacted whatever its type.
        (
            API_SERVER,
            "200 OK\nContent-Type: application/zip\nContent-Encoding: br",
            Ok((false, unchanged)),
        ),
        (
            API_SERVER,
            "206 OK\nContent-Type: application/zip\nContent-Encoding: gzip",
            Ok((false, unchanged)),
        ),
        (
            API_SERVER,
            "400 Bad\nContent-Type: application/zip\nContent-Encoding: gzip",
            Ok((true, chunked)),
        ),
        // gRPC messages and ranges must keep their length, so they get a truncated placeholder.
        (
            API_SERVER,
            "200 OK\nContent-Type: application/grpc+json",
            Ok((true, unchanged)),
        ),
        (
            API_SERVER,
            "206 OK\nContent-Type: text/plain",
            Ok((true, unchanged)),
        ),
        // Text that weir cannot decode is rejected: an unknown coding, two codings, or a compressed
        // range. A body without a type counts as text.
        (
            API_SERVER,
            "200 OK\nContent-Type: text/plain\nContent-Encoding: br",
            Err(CredentialError::UnsupportedEncoding),
        ),
        (
            API_SERVER,
            "200 OK\nContent-Encoding: gzip, gzip",
            Err(CredentialError::UnsupportedEncoding),
        ),
        (
            API_SERVER,
            "206 OK\nContent-Encoding: gzip",
            Err(CredentialError::UnsupportedEncoding),
        ),
        // A stored object keeps its length and its encoding. An object store's error is ordinary
        // text.
        (
            OBJECT_STORE,
            "200 OK\nContent-Type: text/plain",
            Ok((true, unchanged)),
        ),
        (
            OBJECT_STORE,
            "200 OK\nContent-Type: text/plain\nContent-Encoding: gzip",
            Ok((false, unchanged)),
        ),
        (
            OBJECT_STORE,
            "403 No\nContent-Type: application/xml",
            Ok((true, chunked)),
        ),
    ] {
        let mut redactor = scope.redactor(is_object_store).unwrap();
        let framing = redactor
            .redact_head(&response(&format!("{head}\nContent-Length: 9")))
            .map(|head| head.framing);
        assert_eq!(
            framing.map(|framing| (redactor.redacts_body(), framing)),
            expected,
            "{head}"
        );
    }
    let range = redact_body(
        after_head(&scope, "206 OK"),
        format!("<{SECRET}>").as_bytes(),
        4,
        &Limits::default(),
    );
    assert_eq!(range, Ok(format!("<{}>", &PLACEHOLDER[..SECRET.len()])));
}

#[tokio::test]
async fn a_compressed_response_is_decoded_within_a_limit() {
    let scope = bound_scope().await;
    let mut settings = Settings::default();
    settings
        .set(Layer::Operator, "credentials.decoded_bytes", "1KiB")
        .unwrap();
    let decode = |body: &[u8], chunk_size| {
        redact_body(
            after_head(&scope, "200 OK\nContent-Encoding: GZIP"),
            body,
            chunk_size,
            &Limits::new(&settings),
        )
    };
    // A gzip stream may have several members, and here the secret spans two.
    let members = [gzip(&SECRET[..5]), gzip(&SECRET[5..])].concat();
    for chunk_size in [1, 7, 1000] {
        assert_eq!(decode(&members, chunk_size).as_deref(), Ok(PLACEHOLDER));
        assert_eq!(
            decode(&gzip(&"x".repeat(1024)), chunk_size).unwrap().len(),
            1024
        );
        assert!(matches!(
            decode(&gzip(&"x".repeat(1025)), chunk_size),
            Err(CredentialError::DecodedTooLarge(_))
        ));
        // A stream that is cut short, or is not gzip at all, is rejected.
        assert_eq!(
            decode(&members[..members.len() - 1], chunk_size),
            Err(CredentialError::UnsupportedEncoding)
        );
        assert_eq!(
            decode(SECRET.as_bytes(), chunk_size),
            Err(CredentialError::UnsupportedEncoding)
        );
    }
}

#[tokio::test]
async fn server_messages_are_redacted_across_frames() {
    let scope = bound_scope().await;
    let mut redactor = FrameRedactor::default();
    let first_half = format!("a {}", &SECRET[..4]);
    let second_half = &SECRET[4..];

    let long_frame = [
        &[FIN | BINARY, LENGTH_16][..],
        &256u16.to_be_bytes(),
        &[b'x'; 256],
    ]
    .concat();
    let input = [
        frame(TEXT, &first_half),
        frame(FIN | PING, "ping"),
        frame(FIN | CONTINUATION, second_half),
        long_frame.clone(),
        frame(FIN | TEXT, ""),
        frame(FIN | CLOSE, &format!("{CLOSE_CODE}{SECRET}")),
    ];
    // The start of the secret is buffered until the next fragment, while the ping passes it. A
    // close frame whose reason contains the secret keeps only its code.
    let expected = [
        frame(TEXT, "a "),
        frame(FIN | PING, "ping"),
        frame(FIN | CONTINUATION, PLACEHOLDER),
        long_frame,
        frame(FIN | TEXT, ""),
        frame(FIN | CLOSE, CLOSE_CODE),
    ];
    let mut out = Vec::new();
    scope.redact_frames(&mut redactor, &input.concat(), &mut out);
    assert_eq!(out, expected.concat());

    // Binary messages and control frames keep their length.
    let truncated = &PLACEHOLDER[..SECRET.len()];
    let input = [
        frame(BINARY, &first_half),
        frame(FIN | PONG, SECRET),
        frame(FIN | CONTINUATION, second_half),
    ];
    let expected = [
        frame(BINARY, "a "),
        frame(FIN | PONG, truncated),
        frame(FIN | CONTINUATION, truncated),
    ];
    out.clear();
    scope.redact_frames(&mut redactor, &input.concat(), &mut out);
    assert_eq!(out, expected.concat());

    // A frame may arrive one byte at a time.
    out.clear();
    for byte in frame(FIN | BINARY, SECRET).chunks(1) {
        scope.redact_frames(&mut redactor, byte, &mut out);
    }
    assert_eq!(out, frame(FIN | BINARY, truncated));
}

#[tokio::test]
async fn an_invalid_frame_is_forwarded_and_later_frames_are_still_redacted() {
    let scope = bound_scope().await;
    let invalid = [
        frame(FIN | RESERVED, "reserved"),
        frame(FIN | CONTINUATION, "without a start"),
    ]
    .concat();
    let input = [invalid.clone(), frame(FIN | TEXT, SECRET)].concat();
    for chunk_size in 1..=input.len() {
        let mut redactor = FrameRedactor::default();
        let mut out = Vec::new();
        for chunk in input.chunks(chunk_size) {
            scope.redact_frames(&mut redactor, chunk, &mut out);
        }
        assert_eq!(
            out,
            [invalid.clone(), frame(FIN | TEXT, PLACEHOLDER)].concat(),
            "{chunk_size}"
        );
    }
}

#[tokio::test]
async fn a_binary_body_is_redacted_at_the_same_length() {
    let scope = bound_scope().await;
    let limits = Limits::default();
    let body = format!("\0s{SECRET}\0s3c");
    let expected = format!("\0s{}\0s3c", &PLACEHOLDER[..SECRET.len()]);
    let head = format!(
        "200 OK\nContent-Type: application/octet-stream\nContent-Length: {}",
        body.len()
    );
    for chunk_size in 1..=body.len() {
        assert_eq!(
            redact_body(
                after_head(&scope, &head),
                body.as_bytes(),
                chunk_size,
                &limits
            )
            .unwrap(),
            expected
        );
    }
}

#[tokio::test]
async fn a_binary_stream_does_not_buffer_a_messages_last_bytes() {
    let mut redactor = after_head(
        &bound_scope().await,
        "200 OK\nContent-Type: application/grpc",
    );
    let limits = Limits::default();
    let truncated = &PLACEHOLDER[..SECRET.len()];
    // Up to three bytes that could start the secret (`s3c`) are forwarded at once. The fourth is
    // buffered.
    for (chunk, forwarded) in [
        ("one s", "one s"),
        ("3c", "3c"),
        ("r", ""),
        ("ew", "rew"),
        (&SECRET[..2], &SECRET[..2]),
        (&SECRET[2..], &truncated[2..]),
        (SECRET, truncated),
    ] {
        assert_eq!(
            redact_chunk(&mut redactor, chunk.as_bytes(), &limits).unwrap(),
            forwarded
        );
    }
}

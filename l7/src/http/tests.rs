//! These tests check the HTTP/1 codec: its limits, the ambiguous messages that it rejects, and what
//! it forwards.
//!
//! Each test of a limit uses the limit's default value, which must pass, and one more, which must
//! fail.

use weir_limits::http::*;
use weir_limits::{Limit, Limits};

use super::*;

/// Parses a request head, and asserts that the result is the same if it arrives one byte at a time.
fn parse_head(input: &[u8]) -> Result<Option<RequestHead>, HttpError> {
    let limits = Limits::default();
    let whole = RequestHead::parse(&mut HeadScanner::default(), input, &limits);
    let mut scanner = HeadScanner::default();
    let mut bytewise =
        (1..=input.len()).map(|end| RequestHead::parse(&mut scanner, &input[..end], &limits));
    assert_eq!(
        bytewise
            .find(|outcome| *outcome != Ok(None))
            .unwrap_or(Ok(None)),
        whole
    );
    Ok(whole?.map(|(head, _length)| head))
}

fn request(text: &str) -> Request {
    let Ok(Some(RequestHead::Request(request))) = parse_head(text.as_bytes()) else {
        panic!("{text:?} is not a request")
    };
    request
}

fn response(method: &str, text: &str) -> Result<Response, HttpError> {
    let method = Method::parse(method).unwrap();
    let parsed = Response::parse(
        &mut HeadScanner::default(),
        text.as_bytes(),
        &method,
        &Limits::default(),
    )?;
    let (response, _length) = parsed.unwrap();
    Ok(response)
}

/// Returns the head that is sent upstream for the request `text`.
fn forwarded(text: &str) -> String {
    let mut out = Vec::new();
    request(text).encode(&mut out);
    String::from_utf8(out).unwrap()
}

/// Decodes a chunked body that arrives `read_size` bytes at a time, and returns its data and
/// trailers.
fn decode_chunked(input: &[u8], read_size: usize) -> Result<(Vec<u8>, Option<Fields>), HttpError> {
    let limits = Limits::default();
    let mut decoder = BodyDecoder::new(Framing::Chunked);
    let mut body = Vec::new();
    let mut start = 0;
    let mut end = 0;
    loop {
        match decoder.decode(&input[start..end], &limits)? {
            BodyEvent::Data(range) => {
                body.extend_from_slice(&input[start..][range.clone()]);
                start += range.end;
            }
            BodyEvent::End(_, trailers) => return Ok((body, trailers)),
            BodyEvent::NeedMore(_) if end == input.len() => decoder.on_eof()?,
            BodyEvent::NeedMore(consumed) => {
                start += consumed;
                end = input.len().min(end + read_size);
            }
        }
    }
}

fn exceeded_limit<T>(outcome: Result<T, HttpError>) -> Option<Limit> {
    match outcome {
        Ok(_) => None,
        Err(HttpError::Limit(exceeded)) => Some(exceeded.limit()),
        Err(other) => panic!("rejected for another reason: {other}"),
    }
}

/// Returns a header block of exactly `size` bytes, made of `start` and one padding field.
fn padded(start: &str, size: usize) -> String {
    let padding = "p".repeat(size - start.len() - "X: \r\n\r\n".len());
    format!("{start}X: {padding}\r\n\r\n")
}

#[test]
fn heads_are_bounded() {
    for (start, size, limit) in [
        ("CONNECT a:1 HTTP/1.1\r\n", 8192, CONNECT_HEAD_BYTES),
        ("GET / HTTP/1.0\r\n", 16_384, REQUEST_HEAD_BYTES),
    ] {
        assert!(
            parse_head(padded(start, size).as_bytes())
                .unwrap()
                .is_some()
        );
        assert_eq!(
            exceeded_limit(parse_head(padded(start, size + 1).as_bytes())),
            Some(limit)
        );
        let without_its_end = &padded(start, 2 * size)[..=size];
        assert_eq!(
            exceeded_limit(parse_head(without_its_end.as_bytes())),
            Some(limit),
            "an incomplete head is rejected as soon as it exceeds the limit"
        );
    }
    assert_eq!(
        exceeded_limit(response("GET", &padded("HTTP/1.1 200 OK\r\n", 32_768))),
        None
    );
    assert_eq!(
        exceeded_limit(response("GET", &padded("HTTP/1.1 200 OK\r\n", 32_769))),
        Some(RESPONSE_HEAD_BYTES)
    );
}

#[test]
fn fields_are_counted() {
    for (count, expected) in [(256, None), (257, Some(HEAD_FIELDS))] {
        let fields = "a: b\r\n".repeat(count);
        assert_eq!(
            exceeded_limit(parse_head(
                format!("GET / HTTP/1.0\r\n{fields}\r\n").as_bytes()
            )),
            expected
        );
        assert_eq!(
            exceeded_limit(response("GET", &format!("HTTP/1.1 200 OK\r\n{fields}\r\n"))),
            expected
        );
    }
}

#[test]
fn ambiguous_requests_are_rejected() {
    for (fields, expected) in [
        (
            "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n",
            HttpError::LengthAndTransferEncoding,
        ),
        (
            "Content-Length: 5\r\nContent-Length: 4\r\n",
            HttpError::ContentLength,
        ),
        ("Content-Length: +5\r\n", HttpError::ContentLength),
        ("Content-Length:\r\n", HttpError::ContentLength),
        // This is 2^64, which overflows.
        (
            "Content-Length: 18446744073709551616\r\n",
            HttpError::ContentLength,
        ),
        (
            "Transfer-Encoding: gzip, chunked\r\n",
            HttpError::TransferEncoding,
        ),
        (
            "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n",
            HttpError::TransferEncoding,
        ),
        ("Transfer-Encoding : chunked\r\n", HttpError::Field),
        // A line that starts with a space is the obsolete way to continue a field.
        ("A: b\r\n c\r\n", HttpError::Field),
        ("A: b\0\r\n", HttpError::Field),
        ("A: b\nB: c\r\n", HttpError::BareLineFeed),
        // A proxy removes the fields that Connection names, which here would change where the body
        // ends.
        (
            "Connection: Content-Length\r\n",
            HttpError::ConnectionOption,
        ),
        ("Host: b\r\n", HttpError::HostCount),
    ] {
        assert_eq!(
            parse_head(format!("POST / HTTP/1.1\r\nHost: a\r\n{fields}\r\n").as_bytes()),
            Err(expected),
            "{fields:?}"
        );
    }
    assert_eq!(
        parse_head(b"GET / HTTP/1.1\r\n\r\n"),
        Err(HttpError::HostCount)
    );
    assert_eq!(
        parse_head(b"GET / HTTP/1.2\r\nHost: a\r\n\r\n"),
        Err(HttpError::StartLine)
    );
    // HTTP/1.0 has no chunked encoding.
    assert_eq!(
        parse_head(b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n"),
        Err(HttpError::TransferEncoding)
    );
    let tls_client_hello = b"\x16\x03\x01";
    assert_eq!(parse_head(tls_client_hello), Err(HttpError::StartLine));
}

#[test]
fn order_and_case_survive_and_hop_by_hop_fields_do_not() {
    // X-Hop is hop-by-hop because Connection names it. The method is put in upper case, the URL is
    // reduced to its path and query, and the two equal lengths become one field.
    assert_eq!(
        forwarded(
            "put http://a/x?y HTTP/1.1\r\n\
             A: 1\r\n\
             hOst: a\r\n\
             Connection: x-hop\r\n\
             X-Hop: 1\r\n\
             content-length: 02\r\n\
             Proxy-Authorization: s\r\n\
             Expect: 100-continue\r\n\
             b: 2\r\n\
             A: 3\r\n\
             Content-Length: 2\r\n\r\n"
        ),
        "PUT /x?y HTTP/1.1\r\n\
         A: 1\r\n\
         hOst: a\r\n\
         content-length: 2\r\n\
         b: 2\r\n\
         A: 3\r\n\r\n"
    );
}

#[test]
fn a_websocket_upgrade_is_forwarded_and_h2c_is_not() {
    let offer = |protocol| {
        format!("GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n")
    };
    assert_eq!(forwarded(&offer("websocket")), offer("websocket"));
    // After an upgrade to h2c, requests would pass as HTTP/2 frames that no rule has seen.
    assert_eq!(
        forwarded(&offer("h2c")),
        "GET / HTTP/1.1\r\nHost: a\r\n\r\n"
    );
}

#[test]
fn header_injection_is_rejected() {
    let mut fields = Fields::default();
    assert_eq!(
        fields.append("a", b"b\r\nInjected: 1"),
        Err(HttpError::Field)
    );
    assert_eq!(fields.set("a: b", b"c"), Err(HttpError::Field));
    assert_eq!(fields.iter().count(), 0);
}

#[test]
fn a_response_is_framed_by_method_status_and_fields() {
    for (method, text, framing) in [
        ("HEAD", "200 OK\r\nContent-Length: 9", Framing::None),
        (
            "GET",
            "304 Not Modified\r\nContent-Length: 9",
            Framing::None,
        ),
        ("GET", "204 No Content", Framing::None),
        ("GET", "200 OK\r\nContent-Length: 9", Framing::Length(9)),
        (
            "GET",
            "200 OK\r\nTransfer-Encoding: Chunked",
            Framing::Chunked,
        ),
        ("GET", "200", Framing::UntilClose),
    ] {
        assert_eq!(
            response(method, &format!("HTTP/1.1 {text}\r\n\r\n"))
                .unwrap()
                .framing,
            framing,
            "{text}"
        );
    }
}

#[test]
fn chunks_decode_the_same_at_any_read_size() {
    for read_size in [1, 2, 7, 1000] {
        let input = b"5;a=b\r\nhello\r\n00A \r\n, chunked!\r\n\
                      0\r\nX-Sum: 1\r\nContent-Length: 3\r\n\r\n";
        let (body, trailers) = decode_chunked(input, read_size).unwrap();
        assert_eq!(body, b"hello, chunked!");
        // Content-Length is removed from trailers, where it could be mistaken for the message's
        // framing.
        assert_eq!(
            trailers.unwrap().iter().collect::<Vec<_>>(),
            [("X-Sum", &b"1"[..])]
        );
        // In order, these have no size, a negative size, two bare line feeds, a size beyond 64
        // bits, more data than announced, and a space inside the size.
        for bad in [
            "\r\n",
            "-5\r\n",
            "5\n",
            "5;a\nb\r\n",
            "10000000000000005\r\n",
            "1\r\nab\r\n",
            "1 1\r\n",
        ] {
            assert_eq!(
                decode_chunked(bad.as_bytes(), read_size),
                Err(HttpError::Chunk),
                "{bad:?}"
            );
        }
        assert_eq!(
            decode_chunked(b"5\r\nhello\r\n", read_size),
            Err(HttpError::Truncated)
        );
    }
}

#[test]
fn a_chunk_size_line_is_bounded() {
    for (size, expected) in [(16_384, None), (16_385, Some(CHUNK_LINE_BYTES))] {
        let width = size - "\r\n".len();
        let long_extension = format!("{:e<width$}", "1;x=");
        let leading_zeros = format!("{:0>width$}", 1);
        for line in [long_extension, leading_zeros] {
            // The limit applies to each line, and not to their sum.
            let twice = format!("{line}\r\na\r\n").repeat(2) + "0\r\n\r\n";
            assert_eq!(
                exceeded_limit(decode_chunked(twice.as_bytes(), 1000)),
                expected
            );
        }
    }
}

#[test]
fn trailers_are_bounded() {
    for (block, expected) in [
        (padded("", 16_384), None),
        (padded("", 16_385), Some(TRAILER_BYTES)),
        ("a: b\r\n".repeat(128) + "\r\n", None),
        ("a: b\r\n".repeat(129) + "\r\n", Some(TRAILER_FIELDS)),
    ] {
        assert_eq!(
            exceeded_limit(decode_chunked(format!("0\r\n{block}").as_bytes(), 1000)),
            expected
        );
    }
}

#[test]
fn protocols_are_sniffed_from_their_first_bytes() {
    for (input, expected) in [
        // `None` means that more bytes are needed to decide.
        (&b""[..], None),
        (b"GE", None),
        (b"GET ht", None),
        (b"GET /", Some(SniffedProtocol::Http1)),
        (b"GET http://a/", Some(SniffedProtocol::Http1)),
        // Redis and memcached have a GET command too, but no path follows it.
        (b"GET key\r\n", Some(SniffedProtocol::Other)),
        (b"\x16\x03\x01", Some(SniffedProtocol::Tls)),
        (b"PRI * HTTP/2.0\r\n", Some(SniffedProtocol::Http2)),
        (b"SSH-2.0", Some(SniffedProtocol::Other)),
    ] {
        assert_eq!(SniffedProtocol::sniff(input), expected, "{input:?}");
    }
}

//! A differential fuzz check against request smuggling: a server built on hyper must read the
//! request that weir forwards.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;

use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, RequestHead, encode_chunk_size,
    encode_last_chunk,
};

use crate::support::{LIMITS, block_on};

/// A second request on the same connection. It arrives intact only if weir and hyper agree on where
/// the first one ends.
const NEXT: &[u8] = b"GET /next HTTP/1.1\r\nHost: a.test\r\n\r\n";

/// The header fields that describe the connection or the framing, which the comparison ignores.
const HOP_BY_HOP: [&str; 5] = [
    "connection",
    "content-length",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The values of each field, in their order, by its name in lower case.
type FieldMap = BTreeMap<String, Vec<Vec<u8>>>;

/// A request in a form in which weir's and hyper's readings can be compared.
#[derive(Debug, PartialEq)]
struct Message {
    method: String,
    target: String,
    fields: FieldMap,
    body: Vec<u8>,
    trailers: FieldMap,
}

/// Checks that hyper reads weir's output as exactly the request that weir evaluated.
pub(crate) fn request(input: &[u8]) {
    let Some((evaluated, sent)) = forward(input) else {
        return;
    };
    let read = read_with_hyper(&[&sent, NEXT].concat());
    if read.is_empty() && evaluated.target.parse::<http::Uri>().is_err() {
        // hyper accepts fewer characters in a target than other servers do. It rejects the request
        // and reads no more.
        return;
    }
    assert_eq!(read.first(), Some(&evaluated), "{}", sent.escape_ascii());
    let later: Vec<_> = read[1..]
        .iter()
        .map(|message| message.target.as_str())
        .collect();
    assert_eq!(later, ["/next"], "{}", sent.escape_ascii());

    // If hyper also accepts the client's original bytes, weir must not have changed their meaning.
    if let Some(direct) = read_with_hyper(input).first() {
        assert_eq!(
            (direct.method.to_ascii_uppercase(), &direct.body),
            (evaluated.method, &evaluated.body)
        );
        assert!(
            !direct.target.starts_with('/') || direct.target == evaluated.target,
            "{}",
            direct.target
        );
    }
}

/// Parses one complete request as weir does, and returns it with the bytes that weir would forward.
fn forward(input: &[u8]) -> Option<(Message, Vec<u8>)> {
    let (RequestHead::Request(mut request), mut start) =
        RequestHead::parse(&mut HeadScanner::default(), input, &LIMITS).ok()??
    else {
        return None;
    };
    request.fields.set("Host", b"a.test").unwrap();

    let mut decoder = BodyDecoder::new(request.framing);
    let mut sent = Vec::new();
    let mut body = Vec::new();
    let chunked = request.framing == Framing::Chunked;
    request.encode(&mut sent);
    let trailers = loop {
        match decoder.decode(&input[start..], &LIMITS).ok()? {
            BodyEvent::NeedMore(_) => return None,
            BodyEvent::End(_, trailers) => break trailers,
            BodyEvent::Data(range) => {
                let data = &input[start..][range.clone()];
                if chunked {
                    encode_chunk_size(data.len(), &mut sent);
                    sent.extend([data, b"\r\n"].concat());
                } else {
                    sent.extend(data);
                }
                body.extend(data);
                start += range.end;
            }
        }
    };
    if chunked {
        encode_last_chunk(trailers.as_ref(), &mut sent);
    }

    let message = Message {
        method: request.method.as_str().into(),
        target: request.target.as_str().into(),
        fields: field_map(request.fields.iter()),
        body,
        trailers: field_map(trailers.iter().flat_map(Fields::iter)),
    };
    Some((message, sent))
}

/// Returns the complete requests that hyper's server reads from the bytes of a connection.
fn read_with_hyper(connection: &[u8]) -> Vec<Message> {
    let messages = RefCell::new(Vec::new());
    let service = hyper::service::service_fn(|request| async {
        let message = collect_request(request).await?;
        messages.borrow_mut().push(message);
        hyper::Result::Ok(http::Response::new(String::new()))
    });
    let io = TokioIo::new(tokio::io::join(connection, tokio::io::sink()));
    let mut server = hyper::server::conn::http1::Builder::new();
    let _ = block_on(
        server
            .half_close(true)
            .max_headers(2048)
            .serve_connection(io, service),
    );
    messages.into_inner()
}

async fn collect_request(request: http::Request<Incoming>) -> hyper::Result<Message> {
    let headers = |map: &http::HeaderMap| {
        field_map(
            map.iter()
                .map(|(name, value)| (name.as_str(), value.as_bytes())),
        )
    };
    let (head, mut incoming) = request.into_parts();
    let mut body = Vec::new();
    let mut trailers = FieldMap::new();
    while let Some(frame) = poll_fn(|context| Pin::new(&mut incoming).poll_frame(context))
        .await
        .transpose()?
    {
        body.extend(frame.data_ref().into_iter().flatten());
        trailers.extend(frame.trailers_ref().map(headers).unwrap_or_default());
    }
    Ok(Message {
        method: head.method.to_string(),
        target: head.uri.to_string(),
        fields: headers(&head.headers),
        body,
        trailers,
    })
}

fn field_map<'a>(fields: impl Iterator<Item = (&'a str, &'a [u8])>) -> FieldMap {
    let mut map = FieldMap::new();
    for (name, value) in fields {
        map.entry(name.to_ascii_lowercase())
            .or_default()
            .push(value.into());
    }
    map.retain(|name, _| !HOP_BY_HOP.contains(&name.as_str()));
    map
}

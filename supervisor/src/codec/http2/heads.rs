//! This module converts between the `http` crate's heads, which h2 uses, and the pipeline's
//! `Request` and `Response`.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, COOKIE, HOST, TE};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use weir_l7::http::{Fields, Framing, HttpError, Method, Request, Response, UrlOrigin};
use weir_l7::{Authority, Target, UrlError, default_port};
use weir_limits::Limits;
use weir_limits::http::HEAD_FIELDS;
use weir_limits::http2::HEADER_LIST;

use crate::error::ErrorKind;

/// HTTP/2 adds this many bytes to the size of each field (RFC 9113, section 6.5.2).
const FIELD_OVERHEAD_BYTES: usize = 32;

/// Validates and converts a client's request head. `end_of_stream` means that no body follows.
///
/// h2 has already rejected connection-specific fields, and it enforces the body's declared length.
pub(crate) fn decode_request(
    head: http::request::Parts,
    end_of_stream: bool,
    tls: bool,
    limits: &Limits,
) -> Result<Request, ErrorKind> {
    let method = Method::parse(head.method.as_str()).map_err(ErrorKind::client)?;
    if method.as_str() == "CONNECT" {
        return Err(ErrorKind::NotHttp);
    }
    build_request(method, &head, end_of_stream, tls, limits).map_err(ErrorKind::client)
}

fn build_request(
    method: Method,
    head: &http::request::Parts,
    end_of_stream: bool,
    tls: bool,
    limits: &Limits,
) -> Result<Request, HttpError> {
    limits.check(HEADER_LIST, header_list_size(head))?;

    let mut fields = decode_fields(&head.headers, limits)?;
    let authority = head.uri.authority();
    let host_count = fields.get_all("host").count();
    if host_count > 1 || (host_count == 0 && authority.is_none()) {
        return Err(HttpError::HostCount);
    }
    // HTTP/2 splits the Cookie header so that it compresses better, but HTTP/1 allows only one.
    if fields.get_all(COOKIE.as_str()).count() > 1 {
        let cookies = fields
            .get_all(COOKIE.as_str())
            .collect::<Vec<_>>()
            .join(&b"; "[..]);
        fields.set(COOKIE.as_str(), &cookies)?;
    }

    let framing = match fields.content_length()? {
        Some(length) => Framing::Length(length),
        None if !end_of_stream => Framing::Chunked,
        None if matches!(method.as_str(), "POST" | "PUT" | "PATCH") => Framing::Length(0),
        None => Framing::None,
    };
    let path = Bytes::copy_from_slice(path_and_query(head).as_bytes());
    let target = Target::parse(path, limits).map_err(UrlError::from)?;

    let mut request = Request::new(method, target, fields, framing);
    request.http2 = true;
    request.accepts_trailers = head.headers.contains_key(TE);
    if let Some(authority) = authority {
        let authority = Authority::parse(authority.as_str(), Some(default_port(tls)))
            .map_err(UrlError::from)?;
        request.absolute = Some(UrlOrigin { authority, tls });
    }
    Ok(request)
}

fn path_and_query(head: &http::request::Parts) -> &str {
    head.uri.path_and_query().map_or("", |path| path.as_str())
}

/// Returns the size of a head as `SETTINGS_MAX_HEADER_LIST_SIZE` counts it, which includes the
/// pseudo-headers.
fn header_list_size(head: &http::request::Parts) -> usize {
    let pseudo_headers = [
        (":method", Some(head.method.as_str())),
        (":scheme", head.uri.scheme_str()),
        (
            ":authority",
            head.uri.authority().map(|authority| authority.as_str()),
        ),
        (":path", Some(path_and_query(head))),
    ];
    let pseudo_sizes = pseudo_headers
        .into_iter()
        .filter_map(|(name, value)| Some(name.len() + value?.len()));
    let field_sizes = head
        .headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len());
    pseudo_sizes
        .chain(field_sizes)
        .map(|size| size + FIELD_OVERHEAD_BYTES)
        .sum()
}

/// Converts a request for sending to an upstream. Its Host header becomes the `:authority`.
pub(crate) fn encode_request(request: &Request, tls: bool) -> Result<http::Request<()>, HttpError> {
    let uri = Uri::builder()
        .scheme(if tls { "https" } else { "http" })
        .authority(request.fields.get("host").unwrap_or_default())
        .path_and_query(request.target.as_str());

    let mut head = http::Request::new(());
    *head.uri_mut() = uri.build().map_err(|_| HttpError::NotForHttp2)?;
    *head.method_mut() = request
        .method
        .as_str()
        .parse()
        .map_err(|_| HttpError::NotForHttp2)?;
    *head.headers_mut() = encode_fields(&request.fields, request.framing)?;
    head.headers_mut().remove(HOST);
    if request.accepts_trailers {
        head.headers_mut()
            .insert(TE, HeaderValue::from_static("trailers"));
    }
    Ok(head)
}

/// Validates and converts an upstream's response to a request with this `method`.
pub(crate) fn decode_response(
    head: &http::response::Parts,
    end_of_stream: bool,
    method: &Method,
    limits: &Limits,
) -> Result<Response, HttpError> {
    let status = head.status.as_u16();
    let fields = decode_fields(&head.headers, limits)?;
    let framing = match fields.content_length()? {
        _ if Response::is_bodiless(status, method) => Framing::None,
        Some(length) => Framing::Length(length),
        None if end_of_stream => Framing::Length(0),
        None => Framing::Chunked,
    };
    Ok(Response::new(status, fields, framing))
}

/// Converts a response for sending to a client.
pub(super) fn encode_response(response: &Response) -> Result<http::Response<()>, HttpError> {
    let mut head = http::Response::new(());
    *head.status_mut() = response
        .status
        .try_into()
        .map_err(|_| HttpError::NotForHttp2)?;
    *head.headers_mut() = encode_fields(&response.fields, response.framing)?;
    Ok(head)
}

/// Converts received headers or trailers, and removes the hop-by-hop fields.
pub(super) fn decode_fields(map: &HeaderMap, limits: &Limits) -> Result<Fields, HttpError> {
    limits.check(HEAD_FIELDS, map.len())?;
    let mut fields = Fields::default();
    for (name, value) in map {
        fields.append(name.as_str(), value.as_bytes())?;
    }
    fields.remove_hop_by_hop();
    Ok(fields)
}

/// Converts headers or trailers for sending. The length that `framing` gives replaces any
/// `Content-Length`.
pub(super) fn encode_fields(fields: &Fields, framing: Framing) -> Result<HeaderMap, HttpError> {
    let mut map = HeaderMap::new();
    for (name, value) in fields.iter() {
        let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| HttpError::NotForHttp2)?;
        let value = HeaderValue::from_bytes(value).map_err(|_| HttpError::NotForHttp2)?;
        map.try_append(name, value)
            .map_err(|_| HttpError::NotForHttp2)?;
    }
    match framing {
        Framing::None => {}
        Framing::Length(0) if !map.contains_key(CONTENT_LENGTH) => {}
        Framing::Length(length) => {
            map.insert(CONTENT_LENGTH, length.into());
        }
        Framing::Chunked | Framing::UntilClose => {
            map.remove(CONTENT_LENGTH);
        }
    }
    Ok(map)
}

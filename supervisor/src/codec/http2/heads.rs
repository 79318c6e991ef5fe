//! Between HTTP/2's heads and the pipeline's.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, COOKIE, HOST, TE};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use weir_l7::http::{Fields, Framing, HttpError, Method, Request, Response};
use weir_l7::{Authority, Target, UrlError, default_port};
use weir_limits::Limits;
use weir_limits::http::HEAD_FIELDS;
use weir_limits::http2::HEADER_LIST;

use crate::refusal::ErrorKind;

/// What HTTP/2 adds to the size of each field (RFC 9113, section 6.5.2).
const FIELD_OVERHEAD: usize = 32;

/// A client's request. h2 has already refused connection-specific fields, and holds the body to its declared length.
pub(crate) fn request_from(
    head: http::request::Parts,
    ended: bool,
    tls: bool,
    limits: &Limits,
) -> Result<Request, ErrorKind> {
    let method = Method::parse(head.method.as_str()).map_err(|error| ErrorKind::Client(error.into()))?;
    if method.as_str() == "CONNECT" {
        return Err(ErrorKind::NotHttp);
    }
    checked_request(method, &head, ended, tls, limits).map_err(|error| ErrorKind::Client(error.into()))
}

fn checked_request(
    method: Method,
    head: &http::request::Parts,
    ended: bool,
    tls: bool,
    limits: &Limits,
) -> Result<Request, HttpError> {
    let (authority, path) = (head.uri.authority().map(|named| named.as_str()), head.uri.path_and_query());
    let path = path.map_or("", |path| path.as_str());
    let pseudo = [
        (":method", Some(method.as_str())),
        (":scheme", head.uri.scheme_str()),
        (":authority", authority),
        (":path", Some(path)),
    ];
    let sizes = pseudo.iter().filter_map(|(name, value)| Some(name.len() + (*value)?.len()));
    let sizes = sizes.chain(head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()));
    limits.check(HEADER_LIST, sizes.map(|size| size + FIELD_OVERHEAD).sum())?;

    let mut fields = fields_from(&head.headers, limits)?;
    if !matches!((fields.get_all("host").count(), authority), (1, _) | (0, Some(_))) {
        return Err(HttpError::HostCount);
    }
    // HTTP/2 splits this field so that it packs better, and HTTP/1 may not have it twice.
    if fields.get_all(COOKIE.as_str()).count() > 1 {
        let cookies = fields.get_all(COOKIE.as_str()).collect::<Vec<_>>().join(&b"; "[..]);
        fields.set(COOKIE.as_str(), &cookies)?;
    }
    let framing = match fields.content_length()? {
        Some(length) => Framing::Length(length),
        None if !ended => Framing::Chunked,
        None if matches!(method.as_str(), "POST" | "PUT" | "PATCH") => Framing::Length(0),
        None => Framing::None,
    };
    let target = Target::parse(Bytes::copy_from_slice(path.as_bytes()), limits).map_err(UrlError::from)?;
    let authority = authority.map(|text| Authority::parse(text, Some(default_port(tls))));
    Ok(Request {
        absolute: authority.transpose().map_err(UrlError::from)?.map(|authority| (authority, tls)),
        accepts_trailers: head.headers.contains_key(TE),
        http2: true,
        ..Request::new(method, target, fields, framing)
    })
}

/// A checked request, for an upstream. Its Host becomes the authority.
pub(crate) fn request_into(request: &Request, tls: bool) -> Result<http::Request<()>, HttpError> {
    let uri = Uri::builder()
        .scheme(if tls { "https" } else { "http" })
        .authority(request.fields.get("host").unwrap_or_default())
        .path_and_query(request.target.as_str());
    let mut head = http::Request::new(());
    *head.uri_mut() = uri.build().map_err(|_| HttpError::NotForHttp2)?;
    *head.method_mut() = request.method.as_str().parse().map_err(|_| HttpError::NotForHttp2)?;
    *head.headers_mut() = fields_into(&request.fields, request.framing)?;
    head.headers_mut().remove(HOST);
    if request.accepts_trailers {
        head.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
    }
    Ok(head)
}

pub(crate) fn response_from(
    head: &http::response::Parts,
    ended: bool,
    method: &Method,
    limits: &Limits,
) -> Result<Response, HttpError> {
    let (status, fields) = (head.status.as_u16(), fields_from(&head.headers, limits)?);
    let framing = match fields.content_length()? {
        _ if Response::is_bodiless(status, method) => Framing::None,
        Some(length) => Framing::Length(length),
        None if ended => Framing::Length(0),
        None => Framing::Chunked,
    };
    Ok(Response::new(status, fields, framing))
}

pub(crate) fn response_into(response: &Response) -> Result<http::Response<()>, HttpError> {
    let mut head = http::Response::new(());
    *head.status_mut() = response.status.try_into().map_err(|_| HttpError::NotForHttp2)?;
    *head.headers_mut() = fields_into(&response.fields, response.framing)?;
    Ok(head)
}

pub(crate) fn fields_from(map: &HeaderMap, limits: &Limits) -> Result<Fields, HttpError> {
    limits.check(HEAD_FIELDS, map.len())?;
    let mut fields = Fields::default();
    map.iter().try_for_each(|(name, value)| fields.append(name.as_str(), value.as_bytes()))?;
    fields.remove_hop_by_hop();
    Ok(fields)
}

/// With the length that `framing` gives, in place of any that was sent.
pub(crate) fn fields_into(fields: &Fields, framing: Framing) -> Result<HeaderMap, HttpError> {
    let mut map = HeaderMap::new();
    for (name, value) in fields.iter() {
        let field = HeaderName::from_bytes(name.as_bytes()).ok().zip(HeaderValue::from_bytes(value).ok());
        let (name, value) = field.ok_or(HttpError::NotForHttp2)?;
        map.try_append(name, value).map_err(|_| HttpError::NotForHttp2)?;
    }
    match framing {
        Framing::None => {}
        Framing::Length(0) if !map.contains_key(CONTENT_LENGTH) => {}
        Framing::Length(length) => drop(map.insert(CONTENT_LENGTH, length.into())),
        Framing::Chunked | Framing::UntilClose => drop(map.remove(CONTENT_LENGTH)),
    }
    Ok(map)
}

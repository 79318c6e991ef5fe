//! One form sent to a token endpoint, on a connection of its own. A redirect is a failure.

use serde::Deserialize;
use serde_json::value::RawValue;
use weir_l7::Url;
use weir_l7::http::{BodyDecoder, Fields, Framing, HttpError, Method, Request, Response, Scanner, Step};
use weir_limits::Limits;
use weir_limits::credentials::{SECRET_BYTES, TOKEN_REPLY_BYTES};
use weir_net::{Network, Offer, Reader, WireError};

use super::TokenError;
use crate::escape;
use crate::secret::Secret;

pub(super) struct Issued {
    /// A reply that is of no use may still have rotated the refresh token.
    pub(super) access: Result<Secret, TokenError>,
    pub(super) refresh: Option<Secret>,
    pub(super) expires_in: Option<u64>,
}

#[derive(Deserialize)]
struct Document<'a> {
    access_token: Option<String>,
    refresh_token: Option<String>,
    /// Some issuers write the number as a string.
    #[serde(borrow)]
    expires_in: Option<&'a RawValue>,
}

/// The caller supplies the deadline.
pub(super) async fn post(
    network: &Network,
    url: &Url,
    form: &str,
    direct: bool,
    limits: &Limits,
) -> Result<Issued, TokenError> {
    let to = network.check_service(&url.authority).await?;
    if !url.tls && to.is_public() {
        return Err(TokenError::Cleartext);
    }
    let mut upstream = if direct { network.dial_direct(&to).await? } else { network.dial(&to).await? };
    if url.tls {
        upstream = network.secure(upstream, Offer::Http1).await?;
    }
    let (mut fields, host) = (Fields::default(), crate::inference::host_field(url));
    for (name, value) in [
        ("Host", host.as_str()),
        ("User-Agent", "weir"),
        ("Accept", "application/json"),
        ("Content-Type", "application/x-www-form-urlencoded"),
    ] {
        fields.append(name, value.as_bytes())?;
    }
    let request = Request::new(Method::parse("POST")?, url.target.clone(), fields, Framing::Length(form.len() as u64));
    let wire = &mut upstream.wire;
    request.encode(wire.writer.staged());
    wire.writer.write(form.as_bytes(), &[]).await?;
    wire.writer.flush().await?;

    let response = head(&mut wire.reader, &request.method, limits).await?;
    if !(200..300).contains(&response.status) {
        return Err(TokenError::Status(response.status));
    }
    parse(&body(&mut wire.reader, response.framing, limits).await?, limits)
}

async fn head(reader: &mut Reader, method: &Method, limits: &Limits) -> Result<Response, TokenError> {
    let mut scanner = Scanner::default();
    loop {
        if let Some((response, length)) = Response::parse(&mut scanner, reader.bytes(), method, limits)? {
            reader.consume(length);
            return Ok(response);
        }
        reader.fill().await?.then_some(()).ok_or(TokenError::Malformed)?;
    }
}

async fn body(reader: &mut Reader, framing: Framing, limits: &Limits) -> Result<Vec<u8>, TokenError> {
    let (mut decoder, mut body) = (BodyDecoder::new(framing), Vec::new());
    loop {
        match decoder.step(reader.bytes(), limits)? {
            Step::Data(range) => {
                limits.check(TOKEN_REPLY_BYTES, body.len() + range.len())?;
                body.extend_from_slice(&reader.bytes()[range.clone()]);
                reader.consume(range.end);
            }
            Step::More(used) => {
                reader.consume(used);
                if !reader.fill().await? {
                    decoder.closed()?;
                }
            }
            Step::End(..) => return Ok(body),
        }
    }
}

fn parse(body: &[u8], limits: &Limits) -> Result<Issued, TokenError> {
    let document: Document<'_> = serde_json::from_slice(body).map_err(|_| TokenError::Malformed)?;
    let access = document.access_token.filter(|token| is_token68(token)).ok_or(TokenError::Malformed);
    let seconds = |number: &RawValue| number.get().trim_matches('"').split('.').next()?.parse().ok();
    Ok(Issued {
        access: access.and_then(|token| Ok(limits.check(SECRET_BYTES, token.len()).map(|()| Secret::new(token))?)),
        refresh: document.refresh_token.filter(|token| !token.is_empty()).map(Secret::new),
        expires_in: document.expires_in.and_then(seconds).filter(|seconds| *seconds > 0),
    })
}

pub(super) fn is_token68(token: &str) -> bool {
    let unpadded = token.trim_end_matches('=');
    !unpadded.is_empty() && unpadded.bytes().all(|byte| escape::is_unreserved(byte) || b"+/".contains(&byte))
}

impl From<HttpError> for TokenError {
    fn from(error: HttpError) -> Self {
        if let HttpError::Limit(exceeded) = error { exceeded.into() } else { Self::Malformed }
    }
}

impl From<WireError> for TokenError {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Limit(exceeded) => exceeded.into(),
            WireError::Io(kind) => weir_net::DialError::Io(kind).into(),
            WireError::Tls(error) => weir_net::DialError::Tls(error).into(),
        }
    }
}

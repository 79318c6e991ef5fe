//! One form sent to a token endpoint, on a connection of its own. A redirect is a failure.

use serde::Deserialize;
use serde_json::value::RawValue;
use weir_l7::Url;
use weir_l7::http::{BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, HttpError, Method, Request, Response};
use weir_limits::Limits;
use weir_limits::credentials::{SECRET_BYTES, TOKEN_REPLY_BYTES};
use weir_net::{AlpnOffer, BufferedReader, Network, TransportError};
use zeroize::Zeroizing;

use super::TokenError;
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

/// What is sent to a token endpoint.
pub(super) struct TokenRequest<'a> {
    pub(super) url: &'a Url,
    pub(super) form: Zeroizing<String>,
    /// The value of `Authorization`, if the client's secret is not in the form.
    pub(super) authorization: Option<Zeroizing<String>>,
    /// Whether to go round the corporate proxy.
    pub(super) direct: bool,
}

/// What a token endpoint answered.
pub(super) enum Answer {
    Issued(Issued),
    Refused {
        status: u16,
        /// Whether the cause may be the way in which the client proved itself.
        may_be_authentication: bool,
    },
}

/// The caller supplies the deadline.
pub(super) async fn post(network: &Network, request: TokenRequest<'_>, limits: &Limits) -> Result<Answer, TokenError> {
    let TokenRequest { url, form, authorization, direct } = request;
    let to = network.check_service(&url.authority).await?;
    if !url.tls && to.is_public() {
        return Err(TokenError::Cleartext);
    }
    let mut upstream = if direct { network.dial_direct(&to).await? } else { network.dial(&to).await? };
    if url.tls {
        upstream = network.start_tls(upstream, AlpnOffer::Http1).await?;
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
    if let Some(value) = &authorization {
        fields.append("Authorization", value.as_bytes())?;
    }
    let request = Request::new(Method::parse("POST")?, url.target.clone(), fields, Framing::Length(form.len() as u64));
    let wire = &mut upstream.stream;
    request.encode(wire.writer.staged());
    wire.writer.write(form.as_bytes(), &[]).await?;
    wire.writer.flush().await?;

    let response = head(&mut wire.reader, &request.method, limits).await?;
    let status = response.status;
    if (200..300).contains(&status) {
        return parse(&body(&mut wire.reader, response.framing, limits).await?, limits).map(Answer::Issued);
    }
    let mut may_be_authentication = matches!(status, 400 | 401 | 403);
    if may_be_authentication && let Ok(body) = body(&mut wire.reader, response.framing, limits).await {
        // A refresh token that has been refused must not be shown again: some issuers take that for theft.
        let error = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        may_be_authentication = error["error"] != "invalid_grant";
    }
    Ok(Answer::Refused { status, may_be_authentication })
}

async fn head(reader: &mut BufferedReader, method: &Method, limits: &Limits) -> Result<Response, TokenError> {
    let mut scanner = HeadScanner::default();
    loop {
        if let Some((response, length)) = Response::parse(&mut scanner, reader.bytes(), method, limits)? {
            reader.consume(length);
            return Ok(response);
        }
        reader.fill().await?.then_some(()).ok_or(TokenError::Malformed)?;
    }
}

async fn body(
    reader: &mut BufferedReader,
    framing: Framing,
    limits: &Limits,
) -> Result<Zeroizing<Vec<u8>>, TokenError> {
    let (mut decoder, mut body) = (BodyDecoder::new(framing), Zeroizing::new(Vec::new()));
    loop {
        match decoder.decode(reader.bytes(), limits)? {
            BodyEvent::Data(range) => {
                limits.check(TOKEN_REPLY_BYTES, body.len() + range.len())?;
                body.extend_from_slice(&reader.bytes()[range.clone()]);
                reader.consume(range.end);
            }
            BodyEvent::NeedMore(used) => {
                reader.consume(used);
                if !reader.fill().await? {
                    decoder.on_eof()?;
                }
            }
            BodyEvent::End(..) => return Ok(body),
        }
    }
}

fn parse(body: &[u8], limits: &Limits) -> Result<Issued, TokenError> {
    let document: Document<'_> = serde_json::from_slice(body).map_err(|_| TokenError::Malformed)?;
    let access = document.access_token.filter(|token| is_access_token(token)).ok_or(TokenError::Malformed);
    let seconds = |number: &RawValue| number.get().trim_matches('"').split('.').next()?.parse().ok();
    Ok(Issued {
        access: access.and_then(|token| Ok(limits.check(SECRET_BYTES, token.len()).map(|()| Secret::new(token))?)),
        refresh: document.refresh_token.filter(|token| !token.is_empty()).map(Secret::new),
        expires_in: document.expires_in.and_then(seconds).filter(|seconds| *seconds > 0),
    })
}

/// RFC 6749 allows any printable ASCII, and Salesforce's tokens hold `!`.
pub(super) fn is_access_token(token: &str) -> bool {
    !token.is_empty() && token.trim() == token && token.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

impl From<HttpError> for TokenError {
    fn from(error: HttpError) -> Self {
        if let HttpError::Limit(exceeded) = error { exceeded.into() } else { Self::Malformed }
    }
}

impl From<TransportError> for TokenError {
    fn from(error: TransportError) -> Self {
        match error {
            TransportError::Limit(exceeded) => exceeded.into(),
            TransportError::AsyncTransport(kind) => weir_net::DialError::Io(kind).into(),
            TransportError::Tls(error) => weir_net::DialError::Tls(error).into(),
        }
    }
}

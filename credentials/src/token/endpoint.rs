//! A minimal HTTP/1.1 client for OAuth token endpoints. Each form is posted on a new connection,
//! and a redirect is a failure.

use serde::Deserialize;
use serde_json::value::RawValue;
use weir_l7::Url;
use weir_l7::http::{
    BodyDecoder, BodyEvent, Fields, Framing, HeadScanner, Method, Request, Response,
};
use weir_limits::Limits;
use weir_limits::credentials::{SECRET_BYTES, TOKEN_REPLY_BYTES};
use weir_net::{AlpnOffer, BufferedReader, Network, Upstream};
use zeroize::Zeroizing;

use crate::error::TokenError;
use crate::host_header::host_header;
use crate::secret::Secret;

/// A form to post to a token endpoint.
pub(super) struct FormPost<'a> {
    pub(super) url: &'a Url,
    pub(super) form: Zeroizing<String>,
    /// The value of `Authorization`, if the client secret is not in the form.
    pub(super) authorization: Option<Zeroizing<String>>,
    /// Whether to connect directly even if a corporate proxy is configured.
    pub(super) bypass_proxy: bool,
}

/// A token endpoint's response.
pub(super) enum TokenResponse {
    /// The status was 2xx.
    Issued(IssuedTokens),
    /// The status was anything else.
    Rejected {
        status: u16,
        /// Whether the cause may be the way in which the client authenticated, so that another way
        /// is worth trying.
        may_be_client_authentication: bool,
    },
}

/// The contents of a successful response.
pub(super) struct IssuedTokens {
    /// The access token, or why it is unusable. Such a response may still have rotated the refresh
    /// token.
    pub(super) access_token: Result<Secret, TokenError>,
    pub(super) refresh_token: Option<Secret>,
    /// The access token's lifetime in seconds.
    pub(super) expires_in: Option<u64>,
}

/// The JSON body of a successful response, as in RFC 6749, section 5.1.
#[derive(Deserialize)]
struct TokenResponseBody<'a> {
    access_token: Option<String>,
    refresh_token: Option<String>,
    /// This is left unparsed, because some issuers write the number as a string.
    #[serde(borrow)]
    expires_in: Option<&'a RawValue>,
}

/// Posts a form and reads the response. The caller applies the deadline.
pub(super) async fn post(
    network: &Network,
    post: FormPost<'_>,
    limits: &Limits,
) -> Result<TokenResponse, TokenError> {
    let mut upstream = connect(network, &post).await?;
    let stream = &mut upstream.stream;
    let request = request_head(&post)?;
    request.encode(stream.writer.staged());
    stream.writer.write(post.form.as_bytes(), &[]).await?;
    stream.writer.flush().await?;

    let Response {
        status, framing, ..
    } = read_head(&mut stream.reader, &request.method, limits).await?;
    if (200..300).contains(&status) {
        let body = read_body(&mut stream.reader, framing, limits).await?;
        return parse_tokens(&body, limits).map(TokenResponse::Issued);
    }

    let mut may_be_client_authentication = matches!(status, 400 | 401 | 403);
    if may_be_client_authentication
        && let Ok(body) = read_body(&mut stream.reader, framing, limits).await
    {
        // A refresh token that has been rejected must not be sent again, because some issuers take
        // that for theft.
        let error = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        may_be_client_authentication = error["error"] != "invalid_grant";
    }
    Ok(TokenResponse::Rejected {
        status,
        may_be_client_authentication,
    })
}

async fn connect(network: &Network, post: &FormPost<'_>) -> Result<Upstream, TokenError> {
    let destination = network.check_service(&post.url.authority).await?;
    if !post.url.tls && destination.is_public() {
        return Err(TokenError::Cleartext);
    }
    let upstream = if post.bypass_proxy {
        network.dial_direct(&destination).await?
    } else {
        network.dial(&destination).await?
    };
    if post.url.tls {
        Ok(network.start_tls(upstream, AlpnOffer::Http1).await?)
    } else {
        Ok(upstream)
    }
}

fn request_head(post: &FormPost<'_>) -> Result<Request, TokenError> {
    let mut fields = Fields::default();
    fields.append("Host", host_header(post.url).as_bytes())?;
    fields.append("User-Agent", b"weir")?;
    fields.append("Accept", b"application/json")?;
    fields.append("Content-Type", b"application/x-www-form-urlencoded")?;
    if let Some(value) = &post.authorization {
        fields.append("Authorization", value.as_bytes())?;
    }
    let framing = Framing::Length(post.form.len() as u64);
    Ok(Request::new(
        Method::parse("POST")?,
        post.url.target.clone(),
        fields,
        framing,
    ))
}

async fn read_head(
    reader: &mut BufferedReader,
    method: &Method,
    limits: &Limits,
) -> Result<Response, TokenError> {
    let mut scanner = HeadScanner::default();
    loop {
        if let Some((response, length)) =
            Response::parse(&mut scanner, reader.bytes(), method, limits)?
        {
            reader.consume(length);
            return Ok(response);
        }
        if !reader.fill().await? {
            return Err(TokenError::Malformed);
        }
    }
}

async fn read_body(
    reader: &mut BufferedReader,
    framing: Framing,
    limits: &Limits,
) -> Result<Zeroizing<Vec<u8>>, TokenError> {
    let mut decoder = BodyDecoder::new(framing);
    let mut body = Zeroizing::new(Vec::new());
    loop {
        match decoder.decode(reader.bytes(), limits)? {
            BodyEvent::Data(range) => {
                limits.check(TOKEN_REPLY_BYTES, body.len() + range.len())?;
                body.extend_from_slice(&reader.bytes()[range.clone()]);
                reader.consume(range.end);
            }
            BodyEvent::NeedMore(consumed) => {
                reader.consume(consumed);
                if !reader.fill().await? {
                    decoder.on_eof()?;
                }
            }
            BodyEvent::End(..) => return Ok(body),
        }
    }
}

fn parse_tokens(body: &[u8], limits: &Limits) -> Result<IssuedTokens, TokenError> {
    // The parser's error is not kept, since it may quote the body.
    let parsed: TokenResponseBody<'_> =
        serde_json::from_slice(body).map_err(|_| TokenError::Malformed)?;
    Ok(IssuedTokens {
        access_token: validate_access_token(parsed.access_token.unwrap_or_default(), limits),
        refresh_token: parsed
            .refresh_token
            .filter(|token| !token.is_empty())
            .map(Secret::new),
        expires_in: parsed.expires_in.and_then(parse_seconds),
    })
}

fn validate_access_token(token: String, limits: &Limits) -> Result<Secret, TokenError> {
    if !is_valid_access_token(&token) {
        return Err(TokenError::Malformed);
    }
    limits.check(SECRET_BYTES, token.len())?;
    Ok(Secret::new(token))
}

/// Returns whether `token` can be sent in a header. RFC 6749 allows any printable ASCII, and
/// Salesforce's tokens contain `!`.
pub(super) fn is_valid_access_token(token: &str) -> bool {
    !token.is_empty()
        && token.trim() == token
        && token.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

/// Parses a positive number of seconds, which may be quoted or have a fraction.
fn parse_seconds(number: &RawValue) -> Option<u64> {
    let whole_part = number.get().trim_matches('"').split('.').next()?;
    whole_part.parse().ok().filter(|seconds| *seconds > 0)
}

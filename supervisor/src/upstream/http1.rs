//! This module runs one request and its response on an HTTP/1 connection to an upstream.

use weir_l7::http::{Fields, Request, Response};
use weir_limits::http::INTERIM_RESPONSES;
use weir_net::{BufferedReader, BufferedStream, TransportError};

use super::transfer::Transfer;
use crate::body::{RequestBody, ResponseWriter};
use crate::codec::http1::{Http1Body, Http1Writer, read_head};
use crate::error::{ErrorKind, StreamError};
use crate::response::filter::FilterChain;

/// Says what can be done with the connection after an exchange.
pub(super) enum Disposition {
    /// Any client may reuse the connection.
    Reusable,
    /// Only this client may reuse the connection, because it is, or is about to be, authenticated
    /// as this client.
    Exclusive,
    /// The connection cannot carry another request.
    Close,
    /// A 101 response has switched the connection to another protocol.
    Upgraded,
}

/// Sends `request` on `stream`, and relays the response.
pub(super) async fn exchange(
    stream: &mut BufferedStream,
    request: &Request,
    body: &mut impl RequestBody,
    response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    transfer: &Transfer<'_>,
) -> Result<Disposition, ErrorKind> {
    request.encode(stream.writer.staged());
    let mut body_writer = Http1Writer::for_request_body(&mut stream.writer, request.framing);
    tokio::select! {
        biased;
        error = transfer.send_request(body, &mut body_writer) => Err(error),
        result = receive_response(&mut stream.reader, request, response, transfer) => result,
    }
}

async fn receive_response(
    reader: &mut BufferedReader,
    request: &Request,
    response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    transfer: &Transfer<'_>,
) -> Result<Disposition, ErrorKind> {
    let head = read_final_head(reader, request, response, transfer).await?;
    let is_upgrade = head.status == 101;
    let upgrade_was_requested = (head.websocket && request.websocket)
        || (head.upgrade.is_some() && request.upgrade.is_some() && transfer.is_request_sent());
    if is_upgrade && !upgrade_was_requested {
        return Err(ErrorKind::UnexpectedUpgrade);
    }

    let upstream_closes = head.connection_close;
    let is_authenticated = has_connection_auth(&request.fields, "authorization")
        || (head.status == 401 && has_connection_auth(&head.fields, "www-authenticate"));
    let mut body = Http1Body::new(reader, head.framing);
    transfer.relay_response(head, &mut body, response).await?;

    let is_reusable = body.finish() && !upstream_closes && transfer.is_request_sent();
    Ok(if is_upgrade {
        Disposition::Upgraded
    } else if !is_reusable {
        Disposition::Close
    } else if is_authenticated {
        Disposition::Exclusive
    } else {
        Disposition::Reusable
    })
}

/// Relays interim responses until the final head or a 101 arrives, and returns that head.
async fn read_final_head(
    reader: &mut BufferedReader,
    request: &Request,
    response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    transfer: &Transfer<'_>,
) -> Result<Response, ErrorKind> {
    let limits = transfer.limits;
    let mut interim_count = 0;
    loop {
        if reader.bytes().is_empty() {
            match transfer.wait_for_response(reader.fill(), response).await? {
                Ok(true) => {}
                Ok(false) | Err(TransportError::Io(_)) => {
                    return Err(ErrorKind::Upstream(StreamError::NoResponse));
                }
                Err(error) => return Err(ErrorKind::upstream(error)),
            }
        }
        let head = read_head(reader, |scanner, bytes| {
            Response::parse(scanner, bytes, &request.method, limits)
        })
        .await;
        let head = head.map_err(ErrorKind::Upstream)?;
        if head.status >= 200 || head.status == 101 {
            return Ok(head);
        }

        interim_count += 1;
        limits
            .check(INTERIM_RESPONSES, interim_count)
            .map_err(ErrorKind::upstream)?;
        // The supervisor has already sent the client its own `100 Continue`.
        if head.status != 100 {
            response.interim(&head).await?;
        }
    }
}

/// Returns whether the header `name` uses NTLM or Negotiate, which authenticate the connection and
/// not the request.
fn has_connection_auth(fields: &Fields, name: &str) -> bool {
    let mut schemes = fields
        .list(name)
        .filter_map(|challenge| challenge.split(|byte| *byte == b' ').next());
    schemes.any(|scheme| {
        scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
    })
}

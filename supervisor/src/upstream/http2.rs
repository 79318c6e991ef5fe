//! This module runs one request and its response as a stream on an HTTP/2 connection to an
//! upstream.

use std::pin::pin;

use h2::client::ResponseFuture;
use weir_l7::http::Request;

use super::multiplexed::MultiplexedConnection;
use super::transfer::Transfer;
use crate::body::{RequestBody, ResponseWriter};
use crate::codec::http2::heads::{decode_response, encode_request};
use crate::codec::http2::recv::{Http2Body, RecvHalf};
use crate::codec::http2::send::{Http2Writer, SendHalf};
use crate::error::{ErrorKind, StreamError};
use crate::response::filter::FilterChain;

/// Sends `request` on a new stream of `connection`, and relays the response.
pub(super) async fn exchange(
    connection: &MultiplexedConnection,
    request: &Request,
    tls: bool,
    body: &mut impl RequestBody,
    response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    transfer: &Transfer<'_>,
) -> Result<(), ErrorKind> {
    let head = encode_request(request, tls).map_err(ErrorKind::client)?;
    let end_of_stream = request.framing.is_empty();
    let (response_future, stream) = connection
        .sender()
        .send_request(head, end_of_stream)
        .map_err(|error| {
            tracing::debug!(error = %StreamError::from(error), "could not open an upstream stream");
            ErrorKind::Upstream(StreamError::NoResponse)
        })?;

    // Dropping a stream that is still open cancels it.
    let send = SendHalf::after_head(stream, end_of_stream);
    let mut body_writer = Http2Writer::new(&send, None, transfer.limits);
    let result = tokio::select! {
        biased;
        error = transfer.send_request(body, &mut body_writer) => Err(error),
        result = receive_response(response_future, request, response, transfer) => result,
    };

    // h2 reports a timeout of the connection as a plain I/O error, so the limit is restored here.
    match (result, connection.expired_timeout()) {
        (Err(ErrorKind::Upstream(_)), Some(timeout)) => Err(ErrorKind::upstream(timeout)),
        _ => result,
    }
}

async fn receive_response(
    response_future: ResponseFuture,
    request: &Request,
    response: &mut FilterChain<'_, '_, impl ResponseWriter>,
    transfer: &Transfer<'_>,
) -> Result<(), ErrorKind> {
    let received = transfer
        .wait_for_response(response_future, response)
        .await?;
    let (parts, stream) = received.map_err(error_before_response)?.into_parts();
    let head = decode_response(
        &parts,
        stream.is_end_stream(),
        &request.method,
        transfer.limits,
    );
    let head = head.map_err(ErrorKind::upstream)?;
    drop(parts);

    let recv = RecvHalf::new(stream);
    let mut body = Http2Body::new(&recv, transfer.limits);
    recv.coalesce_during(pin!(transfer.relay_response(head, &mut body, response)))
        .await
}

/// Treats any failure before the response head, other than a protocol error, as a missing response
/// that may be retried.
fn error_before_response(error: h2::Error) -> ErrorKind {
    match StreamError::from(error) {
        StreamError::Http2 => ErrorKind::Upstream(StreamError::Http2),
        _ => ErrorKind::Upstream(StreamError::NoResponse),
    }
}

//! This pipeline step serves policy.local, the API through which a sandbox reads its denials and
//! proposes rules.
//!
//! The `weir_advisor` crate implements the API. This module reads the request for it, and sends its
//! response.

use weir_advisor::{LocalResponse, POLICY_LOCAL_HOST};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::Deadline;
use weir_limits::advisor::{BODIES, LOCAL_BODY_BYTES, LOCAL_READ};
use weir_policy::RuleSource;

use super::exchange::Exchange;
use crate::body::{BodyLimit, BufferedBody, Pacer, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, StreamError};

/// Serves one request to policy.local.
pub(super) async fn serve(
    exchange: &mut Exchange<'_>,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<(), ErrorKind> {
    let session = exchange.session;
    let _permit = session
        .advisor()
        .acquire_local_permit(&exchange.request.target)
        .map_err(ErrorKind::Overloaded)?;

    let is_plain_http = !exchange.tls
        && exchange
            .authority
            .as_ref()
            .is_none_or(|authority| authority.port == 80);
    let response = if is_plain_http {
        call_advisor(exchange, body, writer).await?
    } else {
        LocalResponse::wrong_scheme()
    };

    exchange.allowed_by = Some(RuleSource::named(POLICY_LOCAL_HOST));
    exchange.status = Some(response.status);
    let is_bodiless = Response::is_bodiless(response.status, &exchange.request.method);
    let sent = Deadline::total(session.limits(), LOCAL_READ)
        .run(send(&response, is_bodiless, writer))
        .await;
    sent.map_err(ErrorKind::client)?.map_err(ErrorKind::Client)
}

/// Reads the request's body, and gets the advisor's response to it.
async fn call_advisor(
    exchange: &mut Exchange<'_>,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<LocalResponse, ErrorKind> {
    let session = exchange.session;
    let limit = BodyLimit::new(LOCAL_BODY_BYTES, session.limits());
    let read = BufferedBody::read_request(
        session.resources(),
        BODIES,
        limit,
        &mut exchange.request,
        body,
        writer,
    );
    let buffered = Deadline::total(session.limits(), LOCAL_READ)
        .run(read)
        .await
        .map_err(ErrorKind::client)??;

    let method = exchange.request.method.as_str();
    let target = &exchange.request.target;
    // A client that has half-closed still gets its response. A long poll is the exception, and is
    // cancelled.
    let is_long_poll = target.path().ends_with("/wait");
    let serve =
        session
            .advisor()
            .serve_local(method, target, &buffered.bytes, session.caller_path());
    tokio::select! {
        biased;
        response = serve => Ok(response),
        _ = body.client_closed(), if is_long_poll => Err(ErrorKind::Cancelled),
    }
}

async fn send(
    response: &LocalResponse,
    is_bodiless: bool,
    writer: &mut impl ResponseWriter,
) -> Result<(), StreamError> {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json")?;
    if is_bodiless {
        writer.start(&Response::new(response.status, fields, Framing::None))?;
        return writer.finish(None).await;
    }

    // The body is generated twice, first for its length and then to send it, so that it is never in
    // memory as a whole.
    let mut pacer = Pacer::default();
    let mut length = 0;
    for chunk in response.body_chunks() {
        length += chunk.len() as u64;
        pacer.spend(chunk.len()).await;
    }
    writer.start(&Response::new(
        response.status,
        fields,
        Framing::Length(length),
    ))?;
    for chunk in response.body_chunks() {
        writer.write(chunk.as_bytes()).await?;
        pacer.spend(chunk.len()).await;
    }
    writer.finish(None).await
}

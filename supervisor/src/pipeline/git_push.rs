//! This pipeline step enforces `git.push` rules.
//!
//! A push starts with its ref updates, which are buffered and evaluated. The pack that follows them
//! is streamed.

use weir_l7::git::{PushRequest, PushScanner, RefUpdate};
use weir_l7::http::{Fields, Framing, Request, Response};
use weir_limits::bodies::{BODY_FORWARD, BODY_IDLE, BODY_TOTAL, INSPECTED};
use weir_limits::http::REQUEST_HEAD_BYTES;
use weir_limits::process::RELAY_BUFFER;
use weir_limits::rpc::PUSH_COMMANDS;
use weir_limits::{Deadline, Limits};
use weir_policy::{DenyReason, PushRules, Verdict};

use super::exchange::Exchange;
use crate::body::{BodyFrame, BodyPrefix, RequestBody, ResponseWriter, continue_response};
use crate::error::{ErrorKind, ProxyError, StreamError};
use crate::resources::Resources;
use crate::routing::route::Route;

/// Says whether a client was told of a denied push in git's own format.
enum ReportOutcome {
    Sent,
    /// The client did not ask for a status report, so nothing was sent.
    NotRequested,
}

/// Returns the `git.push` rules that apply to a request whose head has been allowed, if any do.
pub(super) fn rules_for(exchange: &Exchange<'_>, route: &Route) -> Option<PushRules> {
    if exchange.request.framing.is_empty() {
        return None;
    }
    route
        .grant
        .push_rules(&exchange.request.target, exchange.allowed_by.as_ref()?)
}

/// Reads and evaluates the ref updates of a push. If they are allowed, this returns the bytes that
/// it has read.
pub(super) async fn authorize(
    exchange: &mut Exchange<'_>,
    rules: &PushRules,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<Box<BodyPrefix>, ProxyError> {
    let resources = exchange.session.resources();
    exchange.inspected_by = Some("l7-git");
    let prefix = read_ref_updates(resources, &mut exchange.request, body, writer).await;
    let prefix = prefix.map_err(|kind| exchange.attribute(kind))?;
    let Err(error) = evaluate_refs(exchange, rules, &prefix.bytes) else {
        return Ok(Box::new(prefix));
    };

    if matches!(
        error.kind,
        ErrorKind::Policy(DenyReason::RefNotListed | DenyReason::RefDeletion)
    ) {
        // The request is recorded as denied even if the client leaves before it has the report.
        exchange.error = Some(error.clone());
        match send_rejection_report(&prefix.bytes, rules, body, writer, &resources.limits).await {
            Ok(ReportOutcome::NotRequested) => {}
            Ok(ReportOutcome::Sent) => {
                exchange.status = Some(200);
                exchange.error_was_sent = true;
            }
            Err(error) => {
                tracing::debug!(%error, "could not send the report for a denied push");
                exchange.status = Some(200);
            }
        }
    }
    Err(error)
}

/// Evaluates the ref updates at the start of `body`.
pub(super) fn evaluate_refs(
    exchange: &mut Exchange<'_>,
    rules: &PushRules,
    body: &[u8],
) -> Result<(), ProxyError> {
    match rules.evaluate(&exchange.request.fields, body, exchange.session.limits()) {
        Some((verdict, rule)) => exchange.apply_verdict(verdict, rule),
        None => Ok(()),
    }
}

/// Reads until the ref updates are complete, or until it is clear that they are malformed or too
/// large.
async fn read_ref_updates(
    resources: &Resources,
    request: &mut Request,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
) -> Result<BodyPrefix, ErrorKind> {
    let limits = &resources.limits;
    // The read that completes the ref updates also brings some of the pack.
    let max_read_bytes = limits
        .size(RELAY_BUFFER)
        .max(2 * limits.size(REQUEST_HEAD_BYTES));
    let size = limits.size(PUSH_COMMANDS) + max_read_bytes;
    let mut reservation = resources
        .pools
        .body(INSPECTED, size)
        .await
        .map_err(ErrorKind::Overloaded)?;
    if std::mem::take(&mut request.expects_continue) {
        writer
            .send_interim(&continue_response())
            .await
            .map_err(ErrorKind::Client)?;
    }

    let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
    let mut scanner = PushScanner::default();
    let mut bytes = Vec::with_capacity(size);
    let mut is_whole_body = false;
    let mut trailers = None;
    while !is_whole_body && scanner.is_complete(&bytes, limits) == Ok(false) {
        match body.try_next().map_err(ErrorKind::Client)? {
            Some(BodyFrame::Data(data)) => bytes.extend_from_slice(data),
            Some(BodyFrame::End(fields)) => {
                is_whole_body = true;
                trailers = fields;
            }
            None => deadline
                .run(body.readable())
                .await
                .map_err(ErrorKind::client)?
                .map_err(ErrorKind::Client)?,
        }
    }

    bytes.shrink_to_fit();
    reservation.shrink_to(bytes.len());
    Ok(BodyPrefix {
        bytes,
        is_whole_body,
        trailers,
        _reservation: reservation,
    })
}

/// Responds as a git server that rejects every ref, because git shows nothing of a 403 but its
/// number.
async fn send_rejection_report(
    ref_updates: &[u8],
    rules: &PushRules,
    body: &mut impl RequestBody,
    writer: &mut impl ResponseWriter,
    limits: &Limits,
) -> Result<ReportOutcome, StreamError> {
    let reason_for = |update: RefUpdate<'_>| match rules.evaluate_ref(update) {
        Some((Verdict::Deny(reason), _)) => format!("weir: {reason}"),
        _ => "weir: another ref of this push is refused".to_owned(),
    };
    let Ok(push) = PushRequest::parse(ref_updates, limits) else {
        return Ok(ReportOutcome::NotRequested);
    };
    let Some(report) = push.rejection_report(reason_for) else {
        return Ok(ReportOutcome::NotRequested);
    };

    // git reads no response until it has sent the whole pack.
    let discarded = discard_rest(body, limits).await;
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/x-git-receive-pack-result")?;
    let mut response = Response::new(200, fields, Framing::Chunked);
    response.connection_close = discarded.is_err();
    writer.start(&response)?;

    let send_report = async {
        for packet in report {
            writer.write(&packet).await?;
        }
        writer.finish(None).await
    };
    Deadline::total(limits, BODY_FORWARD)
        .run(send_report)
        .await??;
    Ok(ReportOutcome::Sent)
}

async fn discard_rest(body: &mut impl RequestBody, limits: &Limits) -> Result<(), StreamError> {
    let deadline = Deadline::new(limits, BODY_IDLE, BODY_TOTAL);
    loop {
        match body.try_next()? {
            Some(BodyFrame::Data(_)) => {}
            Some(BodyFrame::End(_)) => return Ok(()),
            None => deadline.run(body.readable()).await??,
        }
    }
}

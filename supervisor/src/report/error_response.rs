//! A refusal in words: the response that the client gets.

use serde_json::{Value, json};
use weir_audit::Outcome;
use weir_l7::ContentError;
use weir_l7::http::{Fields, Framing, Response};
use weir_l7::jsonrpc::RequestIds;
use weir_policy::DenyReason;

use crate::Shared;
use crate::attempt::AuditContext;
use crate::body::ResponseWriter;
use crate::hint::{ADD_ROUTE, NO_ROUTES, hint};
use crate::refusal::{ErrorKind, ProxyError, StreamError};

/// JSON-RPC leaves this code to the server, and MCP gives it no meaning.
pub(crate) const DENIED: i32 = -32003;
/// MCP's `HeaderMismatch`, which goes with status 400.
const HEADER_MISMATCH: i32 = -32020;

/// Answers a request with its refusal, and gives the status that was sent.
pub(crate) async fn send(
    attempt: &AuditContext<'_>,
    refusal: &ProxyError,
    reply: &mut impl ResponseWriter,
) -> Result<u16, StreamError> {
    let (response, body) = grpc(attempt, refusal).unwrap_or_else(|| json(attempt, refusal));
    reply.head(&response)?;
    if response.framing != Framing::None {
        reply.data(&body).await?;
    }
    reply.end(None).await?;
    Ok(response.status)
}

/// A gRPC client shows only a status and its message, which here are all that the response holds.
fn grpc(attempt: &AuditContext<'_>, refusal: &ProxyError) -> Option<(Response, Vec<u8>)> {
    let media_type = attempt.request.filter(|request| request.http2)?.fields.media_type();
    media_type.strip_prefix(b"application/grpc").filter(|rest| matches!(rest, [] | [b'+', ..]))?;
    let status = match refusal.cause.class().status {
        403 => "7",                                     // PERMISSION_DENIED
        502 | 504 => "14",                              // UNAVAILABLE
        _ if refusal.cause.exceeded().is_some() => "8", // RESOURCE_EXHAUSTED
        _ => "3",                                       // INVALID_ARGUMENT
    };
    // Clients refuse metadata of more than a few KiB, and a path may be that long.
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let message: String = message(attempt, refusal).bytes().take(1024).map(escape).collect();
    let mut fields = Fields::default();
    for (name, value) in [("content-type", "application/grpc"), ("grpc-status", status), ("grpc-message", &message)] {
        fields.append(name, value.as_bytes()).ok()?;
    }
    Some((Response::new(200, fields, Framing::None), Vec::new()))
}

/// Answers each call with a JSON-RPC error, which a client can show. Some would end their session on a 4xx.
pub(crate) async fn send_errors(
    shared: &Shared,
    attempt: &AuditContext<'_>,
    refusal: &ProxyError,
    awaited: &RequestIds,
    reply: &mut impl ResponseWriter,
) -> Result<u16, StreamError> {
    let mismatch = refusal.cause == ErrorKind::Policy(DenyReason::InvalidContent(ContentError::HeaderMismatch));
    let (status, code) = if mismatch { (400, HEADER_MISMATCH) } else { (200, DENIED) };
    let (fields, data) = summary(refusal);
    let error = json!({ "code": code, "message": message(attempt, refusal), "data": data });
    let start = format!(r#"{{"jsonrpc":"2.0","error":{error},"id":"#);
    if let Some((to, request)) = attempt.to.zip(attempt.request) {
        let errors = awaited.ids().map(|id| format!("{start}{id}}}"));
        shared.mailboxes.send(to, &request.target, errors, &shared.buffers);
    }
    let (open, close) = if awaited.is_batch { ("[", "]\n") } else { ("", "\n") };
    // A batch's answer is far longer than the batch, so it is never put together.
    let length = awaited.ids().map(|id| start.len() + id.len() + "},".len()).sum::<usize>() - ",".len();
    reply.head(&Response::new(status, fields, Framing::Length((open.len() + length + close.len()) as u64)))?;
    for (place, id) in awaited.ids().enumerate() {
        for part in [if place == 0 { open } else { "," }, &start, id, "}"] {
            reply.data(part.as_bytes()).await?;
        }
    }
    reply.data(close.as_bytes()).await?;
    reply.end(None).await.map(|()| status)
}

/// The keys are OpenShell's, with `message`, which agents print, and `limit`.
pub(crate) fn json(attempt: &AuditContext<'_>, refusal: &ProxyError) -> (Response, Vec<u8>) {
    let class = refusal.cause.class();
    let (fields, mut document) = summary(refusal);
    document["message"] = message(attempt, refusal).into();
    describe(attempt, &mut document);
    if let Some(request) = attempt.request.filter(|_| class.engine == "l7") {
        document["protocol"] = "rest".into();
        document["rule"] = format!("{} {}", request.method.as_str(), request.target.path()).into();
        document["rule_missing"] = json!({ "type": "rest_allow" });
        describe(attempt, &mut document["rule_missing"]);
        document["next_steps"] = json!([]);
    }
    if attempt.may_propose && matches!(refusal.cause, ErrorKind::Policy(reason) if reason.is_missing_rule()) {
        weir_advisor::denial_guidance().into_iter().for_each(|(key, value)| document[key] = value);
    }

    // A call that was not read has no id to answer, but in this form a client can still show why.
    if class.status == 413 && matches!(attempt.inspected_by, Some("l7-mcp" | "l7-jsonrpc")) {
        let error = json!({ "code": DENIED, "message": document["message"], "data": summary(refusal).1 });
        (document["jsonrpc"], document["id"], document["error"]) = ("2.0".into(), Value::Null, error);
    }

    let body = format!("{document:#}\n").into_bytes();
    let bodiless = attempt.request.is_some_and(|request| Response::is_bodiless(class.status, &request.method));
    let framing = if bodiless { Framing::None } else { Framing::Length(body.len() as u64) };
    let mut response = Response::new(class.status, fields, framing);
    response.connection_close = true;
    (response, body)
}

fn summary(refusal: &ProxyError) -> (Fields, Value) {
    let mut document = json!({ "error": refusal.cause.class().code });
    let mut fields = Fields::default();
    let _ = fields.append("Content-Type", b"application/json");
    document["detail"] = refusal.cause.to_string().into();
    if let ErrorKind::Policy(reason) = refusal.cause {
        document["reason"] = reason.code().into();
    }
    if let Some(exceeded) = refusal.cause.exceeded() {
        document["limit"] = exceeded.limit().id().into();
    }
    if let Some(stop) = &refusal.stop {
        stop.entry.iter().for_each(|entry| document["middleware"] = (**entry).into());
        stop.reason_code.iter().for_each(|code| document["reason_code"] = (**code).into());
    }
    match refusal.cause {
        NO_ROUTES => document["hint"] = ADD_ROUTE.into(),
        ErrorKind::NoClientToken => drop(fields.append("Proxy-Authenticate", b"Basic realm=\"weir\"")),
        _ => {}
    }
    if let Some(source) = &refusal.source {
        document["policy"] = (*source.entry).into();
        // A key that can't stand in a header is still in the body.
        let _ = fields.append("X-OpenShell-Policy", source.entry.as_bytes());
    }
    (fields, document)
}

fn message(attempt: &AuditContext<'_>, refusal: &ProxyError) -> String {
    let verb = if refusal.cause.class().outcome == Outcome::Failed { "could not carry" } else { "denied" };
    let next_step = hint(attempt, refusal).map(|hint| format!(" The user can allow it: {hint}"));
    let next_step = attempt.said.map(|said| format!(" Their reason: {said}")).or(next_step);
    format!("weir {verb} {attempt}: {}.{}", refusal.explained(), next_step.unwrap_or_default())
}

fn describe(attempt: &AuditContext<'_>, document: &mut Value) {
    if let Some(to) = attempt.to {
        (document["host"], document["port"]) = (to.host.as_str().into(), to.port.into());
    }
    if let Some(program) = attempt.programs.first() {
        document["binary"] = program.path.to_string_lossy().into();
    }
    if let Some(request) = attempt.request {
        document["layer"] = "l7".into();
        (document["method"], document["path"]) = (request.method.as_str().into(), request.target.path().into());
    }
}

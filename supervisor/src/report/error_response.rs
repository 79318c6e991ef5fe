//! This module builds the response that a client gets for an error, as JSON, as a gRPC status or as
//! JSON-RPC errors.

use serde_json::{Value, json};
use weir_audit::Outcome;
use weir_l7::ContentError;
use weir_l7::http::{Fields, Framing, Response};
use weir_l7::jsonrpc::RequestIds;
use weir_policy::DenyReason;

use super::context::AuditContext;
use super::hint::{ADD_INFERENCE_ROUTE, NO_INFERENCE_ROUTES, hint_for};
use crate::body::ResponseWriter;
use crate::error::{ErrorKind, ProxyError, StreamError};

/// The JSON-RPC error code for a denial. JSON-RPC leaves this code to the server, and MCP gives it
/// no meaning.
pub(crate) const RPC_DENIED: i32 = -32003;
/// MCP's `HeaderMismatch` error code, which is sent with status 400.
const RPC_HEADER_MISMATCH: i32 = -32020;

const GRPC_INVALID_ARGUMENT: &str = "3";
const GRPC_PERMISSION_DENIED: &str = "7";
const GRPC_RESOURCE_EXHAUSTED: &str = "8";
const GRPC_UNAVAILABLE: &str = "14";
/// gRPC clients reject metadata of more than a few KiB, and the path in a message may be that long.
const MAX_GRPC_MESSAGE_BYTES: usize = 1024;

/// A complete response that reports an error.
pub(crate) struct ErrorResponse {
    pub(crate) head: Response,
    pub(crate) body: Vec<u8>,
}

/// Sends the error response for a request, and returns its status.
pub(crate) async fn send_error(
    context: &AuditContext<'_>,
    error: &ProxyError,
    writer: &mut impl ResponseWriter,
) -> Result<u16, StreamError> {
    let response =
        ErrorResponse::grpc(context, error).unwrap_or_else(|| ErrorResponse::json(context, error));
    writer.start(&response.head)?;
    if response.head.framing != Framing::None {
        writer.write(&response.body).await?;
    }
    writer.finish(None).await?;
    Ok(response.head.status)
}

impl ErrorResponse {
    /// Builds a JSON response. It has the keys of OpenShell, whose formats weir is compatible with,
    /// and adds `limit` and `message`, which AI agents print.
    pub(crate) fn json(context: &AuditContext<'_>, error: &ProxyError) -> Self {
        let class = error.class();
        let mut document = error_details(error);
        document["message"] = error_message(context, error).into();
        describe_traffic(context, &mut document);

        if let Some(request) = context.request
            && class.engine == "l7"
        {
            document["protocol"] = "rest".into();
            document["rule"] =
                format!("{} {}", request.method.as_str(), request.target.path()).into();
            document["rule_missing"] = json!({ "type": "rest_allow" });
            describe_traffic(context, &mut document["rule_missing"]);
            document["next_steps"] = json!([]);
        }
        if context.may_propose
            && matches!(error.kind, ErrorKind::Policy(reason) if reason.is_missing_rule())
        {
            for (key, value) in weir_advisor::denial_guidance() {
                document[key] = value;
            }
        }

        // An oversized call was not read, so its id is unknown. In this form a JSON-RPC client can
        // still show why.
        if class.status == 413 && matches!(context.inspected_by, Some("l7-mcp" | "l7-jsonrpc")) {
            let rpc_error = json!({ "code": RPC_DENIED, "message": document["message"], "data": error_details(error) });
            document["jsonrpc"] = "2.0".into();
            document["id"] = Value::Null;
            document["error"] = rpc_error;
        }

        let body = format!("{document:#}\n").into_bytes();
        let is_bodiless = context
            .request
            .is_some_and(|request| Response::is_bodiless(class.status, &request.method));
        let framing = if is_bodiless {
            Framing::None
        } else {
            Framing::Length(body.len() as u64)
        };
        let mut head = Response::new(class.status, error_headers(error), framing);
        head.connection_close = true;
        Self { head, body }
    }

    /// Builds a response that has only a gRPC status and message, which are all that a gRPC client
    /// shows.
    ///
    /// Returns `None` if the request is not a gRPC call.
    fn grpc(context: &AuditContext<'_>, error: &ProxyError) -> Option<Self> {
        let request = context.request?;
        let subtype = request
            .fields
            .media_type()
            .strip_prefix(b"application/grpc")?;
        if !request.http2 || !matches!(subtype, [] | [b'+', ..]) {
            return None;
        }

        let status = match error.class().status {
            403 => GRPC_PERMISSION_DENIED,
            502 | 504 => GRPC_UNAVAILABLE,
            _ if error.kind.exceeded().is_some() => GRPC_RESOURCE_EXHAUSTED,
            _ => GRPC_INVALID_ARGUMENT,
        };
        let percent_encode = |byte: u8| match byte {
            b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let message = error_message(context, error);
        let message: String = message
            .bytes()
            .take(MAX_GRPC_MESSAGE_BYTES)
            .map(percent_encode)
            .collect();

        let mut fields = Fields::default();
        fields.append("content-type", b"application/grpc").ok()?;
        fields.append("grpc-status", status.as_bytes()).ok()?;
        fields.append("grpc-message", message.as_bytes()).ok()?;
        Some(Self {
            head: Response::new(200, fields, Framing::None),
            body: Vec::new(),
        })
    }
}

/// A response that answers each call in a denied JSON-RPC body with an error.
///
/// A client can show such an error, whereas some clients would end their whole session on a 4xx
/// status.
pub(crate) struct RpcErrorResponse<'a> {
    ids: &'a RequestIds,
    status: u16,
    headers: Fields,
    /// The text of each error message up to its id.
    message_prefix: String,
}

impl<'a> RpcErrorResponse<'a> {
    pub(crate) fn new(context: &AuditContext<'_>, error: &ProxyError, ids: &'a RequestIds) -> Self {
        let (status, code) = match error.kind {
            ErrorKind::Policy(DenyReason::InvalidContent(ContentError::HeaderMismatch)) => {
                (400, RPC_HEADER_MISMATCH)
            }
            _ => (200, RPC_DENIED),
        };
        let rpc_error = json!({ "code": code, "message": error_message(context, error), "data": error_details(error) });
        let message_prefix = format!(r#"{{"jsonrpc":"2.0","error":{rpc_error},"id":"#);
        Self {
            ids,
            status,
            headers: error_headers(error),
            message_prefix,
        }
    }

    /// Returns one JSON-RPC error message for each call.
    pub(crate) fn messages(&self) -> impl Iterator<Item = String> {
        self.ids
            .ids()
            .map(|id| format!("{}{id}}}", self.message_prefix))
    }

    /// Sends the response, and returns its status.
    pub(crate) async fn send(self, writer: &mut impl ResponseWriter) -> Result<u16, StreamError> {
        let Self {
            ids,
            status,
            headers,
            message_prefix,
        } = self;
        let (open, close) = if ids.is_batch {
            ("[", "]\n")
        } else {
            ("", "\n")
        };

        // The response to a batch is far longer than the batch, so it is streamed and never
        // assembled in memory.
        let with_separators: usize = ids
            .ids()
            .map(|id| message_prefix.len() + id.len() + "},".len())
            .sum();
        let length = open.len() + with_separators - ",".len() + close.len();
        writer.start(&Response::new(
            status,
            headers,
            Framing::Length(length as u64),
        ))?;
        for (index, id) in ids.ids().enumerate() {
            let separator = if index == 0 { open } else { "," };
            for part in [separator, &message_prefix, id, "}"] {
                writer.write(part.as_bytes()).await?;
            }
        }
        writer.write(close.as_bytes()).await?;
        writer.finish(None).await?;
        Ok(status)
    }
}

fn error_headers(error: &ProxyError) -> Fields {
    // Appending fails only for an invalid value, which the two constant values are not.
    let mut fields = Fields::default();
    let _ = fields.append("Content-Type", b"application/json");
    if error.kind == ErrorKind::NoClientToken {
        let _ = fields.append("Proxy-Authenticate", b"Basic realm=\"weir\"");
    }
    if let Some(rule) = &error.rule {
        // An entry name that is not a valid header value is left out here, and is still in the
        // body.
        let _ = fields.append("X-OpenShell-Policy", rule.entry.as_bytes());
    }
    fields
}

/// Returns the machine-readable keys that describe an error.
fn error_details(error: &ProxyError) -> Value {
    let mut details = json!({ "error": error.class().code, "detail": error.kind.to_string() });
    if let ErrorKind::Policy(reason) = error.kind {
        details["reason"] = reason.code().into();
    }
    if let Some(exceeded) = error.kind.exceeded() {
        details["limit"] = exceeded.limit().id().into();
    }
    if let Some(chain_error) = &error.middleware {
        if let Some(entry) = chain_error.entry.as_deref() {
            details["middleware"] = entry.into();
        }
        if let Some(reason_code) = chain_error.reason_code.as_deref() {
            details["reason_code"] = reason_code.into();
        }
    }
    if error.kind == NO_INFERENCE_ROUTES {
        details["hint"] = ADD_INFERENCE_ROUTE.into();
    }
    if let Some(rule) = &error.rule {
        details["policy"] = (*rule.entry).into();
    }
    details
}

/// Returns the sentences that tell a person or an agent what was stopped, why, and what can be done
/// about it.
fn error_message(context: &AuditContext<'_>, error: &ProxyError) -> String {
    let verb = if error.class().outcome == Outcome::Failed {
        "could not carry"
    } else {
        "denied"
    };
    let message = format!("weir {verb} {context}: {}.", error.description());
    if let Some(reason) = context.user_reason {
        format!("{message} Their reason: {reason}")
    } else if let Some(hint) = hint_for(context, error) {
        format!("{message} The user can allow it: {hint}")
    } else {
        message
    }
}

/// Adds the destination, the caller and the request to a JSON object, as far as they are known.
fn describe_traffic(context: &AuditContext<'_>, document: &mut Value) {
    if let Some(authority) = context.authority {
        document["host"] = authority.host.as_str().into();
        document["port"] = authority.port.into();
    }
    if let Some(program) = context.programs.first() {
        document["binary"] = program.path.to_string_lossy().into();
    }
    if let Some(request) = context.request {
        document["layer"] = "l7".into();
        document["method"] = request.method.as_str().into();
        document["path"] = request.target.path().into();
    }
}

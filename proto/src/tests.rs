//! Compares each middleware message with bytes written by hand, so that a wrong field number or
//! type in middleware.proto fails a test.
//!
//! A field starts with the byte `number << 3 | type`, where the type is 0 for an integer and 2 for
//! a length-delimited value. A length-delimited value follows its length. So `\x0a\x01n` is field 1
//! with the one-byte string `n`, and `\x10\x01` is field 2 with the integer 1. An integer is a
//! varint, with seven bits in each byte and the lowest first: `\xac\x02` is 300, and
//! `\x80\x80\x80\x80\x10` is 2^32.

use prost::Message;
use prost_types::{Struct, Value};

use crate::middleware::*;

/// Asserts that `message` encodes to the concatenation of `wire`, and decodes from it.
#[track_caller]
fn assert_encoding<M: Message + Default + PartialEq + std::fmt::Debug>(message: M, wire: &[&[u8]]) {
    assert_eq!(message.encode_to_vec(), wire.concat());
    assert_eq!(M::decode(&wire.concat()[..]).unwrap(), message);
}

fn config() -> Option<Struct> {
    Some(Struct {
        fields: [("k".to_owned(), Value::from(true))].into(),
    })
}

/// The encoding of [`config`], with its length in front.
const CONFIG_WIRE: &[u8] = b"\x09\x0a\x07\x0a\x01k\x12\x02\x20\x01";

fn context() -> Option<RequestContext> {
    Some(RequestContext {
        request_id: "r".into(),
        ..Default::default()
    })
}

fn target() -> Option<HttpRequestTarget> {
    Some(HttpRequestTarget {
        host: "h".into(),
        ..Default::default()
    })
}

fn findings() -> Vec<Finding> {
    vec![Finding {
        count: 7,
        ..Default::default()
    }]
}

#[test]
fn manifest_and_validation_messages_match_the_wire_format() {
    let binding = MiddlewareBinding {
        operation: 2,
        phase: 1,
        max_payload_bytes: 1 << 32,
        timeout: "1s".into(),
    };
    let binding_wire = b"\x08\x02\x10\x01\x18\x80\x80\x80\x80\x10\x22\x021s";
    assert_encoding(binding.clone(), &[binding_wire]);
    assert_encoding(
        MiddlewareManifest {
            name: "n".into(),
            service_version: "v".into(),
            bindings: vec![binding],
            expected_audience: "a".into(),
        },
        &[b"\x0a\x01n\x12\x01v\x1a\x0e", binding_wire, b"\x22\x01a"],
    );
    assert_encoding(
        ValidateConfigRequest {
            config: config(),
            middleware_name: "m".into(),
        },
        &[b"\x0a", CONFIG_WIRE, b"\x12\x01m"],
    );
    assert_encoding(
        ValidateConfigResponse {
            valid: true,
            reason: "r".into(),
        },
        &[b"\x08\x01\x12\x01r"],
    );
}

#[test]
fn request_messages_match_the_wire_format() {
    let process = Process {
        binary: "b".into(),
        pid: 300,
        ancestors: vec!["x".into(), "y".into()],
    };
    let process_wire = b"\x0a\x01b\x10\xac\x02\x1a\x01x\x1a\x01y";
    assert_encoding(process.clone(), &[process_wire]);
    assert_encoding(
        RequestContext {
            request_id: "r".into(),
            sandbox_id: "i".into(),
            originating_process: Some(process),
            sandbox_name: "n".into(),
            workspace: "w".into(),
        },
        &[
            b"\x0a\x01r\x12\x01i\x1a\x0c",
            process_wire,
            b"\x22\x01n\x2a\x01w",
        ],
    );
    assert_encoding(
        HttpRequestTarget {
            scheme: "s".into(),
            host: "h".into(),
            port: 443,
            method: "m".into(),
            path: "p".into(),
            query: "q".into(),
        },
        &[b"\x0a\x01s\x12\x01h\x18\xbb\x03\x22\x01m\x2a\x01p\x32\x01q"],
    );
    assert_encoding(
        HttpHeader {
            name: "n".into(),
            value: "v".into(),
        },
        &[b"\x0a\x01n\x12\x01v"],
    );
    assert_encoding(
        HttpRequestEvaluation {
            phase: 1,
            context: context(),
            config: config(),
            target: target(),
            headers: vec![HttpHeader {
                name: "n".into(),
                value: String::new(),
            }],
            body: vec![0xff].into(),
            middleware_name: "m".into(),
        },
        &[
            b"\x08\x01\x12\x03\x0a\x01r\x1a",
            CONFIG_WIRE,
            b"\x22\x03\x12\x01h\x2a\x03\x0a\x01n\x32\x01\xff\x3a\x01m",
        ],
    );
}

#[test]
fn result_messages_match_the_wire_format() {
    use header_mutation::Operation;
    let write = WriteHeader {
        name: "n".into(),
        value: "v".into(),
        on_existing: 3,
    };
    assert_encoding(write.clone(), &[b"\x0a\x01n\x12\x01v\x18\x03"]);
    assert_encoding(
        HeaderMutation {
            operation: Some(Operation::Write(write)),
        },
        &[b"\x0a\x08\x0a\x01n\x12\x01v\x18\x03"],
    );
    assert_encoding(RemoveHeader { name: "n".into() }, &[b"\x0a\x01n"]);
    let remove = HeaderMutation {
        operation: Some(Operation::Remove(RemoveHeader { name: "n".into() })),
    };
    assert_encoding(remove.clone(), &[b"\x12\x03\x0a\x01n"]);
    assert_encoding(
        Finding {
            r#type: "t".into(),
            label: "l".into(),
            count: 2,
            confidence: "c".into(),
            severity: "s".into(),
        },
        &[b"\x0a\x01t\x12\x01l\x18\x02\x22\x01c\x2a\x01s"],
    );
    assert_encoding(
        HttpRequestResult {
            decision: 2,
            reason: "r".into(),
            body: vec![0xff].into(),
            has_body: true,
            header_mutations: vec![remove],
            findings: findings(),
            metadata: [("k".into(), "v".into())].into(),
            reason_code: "c".into(),
        },
        &[
            b"\x08\x02\x12\x01r\x1a\x01\xff\x20\x01\x2a\x05\x12\x03\x0a\x01n",
            b"\x32\x02\x18\x07\x3a\x06\x0a\x01k\x12\x01v\x42\x01c",
        ],
    );
}

#[test]
fn websocket_events_match_the_wire_format() {
    use web_socket_message::Payload;
    use web_socket_session_event::Event;
    assert_encoding(
        WebSocketPreflight {
            session_id: "s".into(),
            phase: 1,
            context: context(),
            target: target(),
            requested_subprotocols: vec!["x".into(), "y".into()],
            middleware_name: "m".into(),
            config: config(),
        },
        &[
            b"\x0a\x01s\x10\x01\x1a\x03\x0a\x01r\x22\x03\x12\x01h\x2a\x01x\x2a\x01y\x32\x01m\x3a",
            CONFIG_WIRE,
        ],
    );
    let message = |payload| {
        Event::Message(WebSocketMessage {
            sequence: 1 << 32,
            payload: Some(payload),
        })
    };
    for (event, wire) in [
        (
            Event::Preflight(WebSocketPreflight::default()),
            &b"\x0a\x00"[..],
        ),
        (
            Event::SessionStart(WebSocketSessionStart {
                selected_subprotocol: "p".into(),
            }),
            b"\x12\x03\x0a\x01p",
        ),
        (
            message(Payload::Text("t".into())),
            b"\x1a\x09\x08\x80\x80\x80\x80\x10\x12\x01t",
        ),
        (
            message(Payload::Binary(vec![0xff].into())),
            b"\x1a\x09\x08\x80\x80\x80\x80\x10\x1a\x01\xff",
        ),
        (
            Event::SessionEnd(WebSocketSessionEnd { reason: 10 }),
            b"\x22\x02\x08\x0a",
        ),
    ] {
        assert_encoding(WebSocketSessionEvent { event: Some(event) }, &[wire]);
    }
}

#[test]
fn websocket_results_match_the_wire_format() {
    use web_socket_message_result::Replacement;
    use web_socket_session_event_result::Result;
    let decision = WebSocketPreflightDecision {
        action: 3,
        reason: "r".into(),
        reason_code: "c".into(),
        findings: findings(),
        metadata: [("k".into(), "v".into())].into(),
    };
    assert_encoding(
        WebSocketSessionEventResult {
            result: Some(Result::PreflightDecision(decision)),
        },
        &[b"\x0a\x14\x08\x03\x12\x01r\x1a\x01c\x22\x02\x18\x07\x2a\x06\x0a\x01k\x12\x01v"],
    );
    for (replacement, wire) in [
        (Replacement::Text("t".into()), b"\x1a\x01t"),
        (Replacement::Binary(vec![0xff].into()), b"\x22\x01\xff"),
    ] {
        let result = WebSocketMessageResult {
            sequence: 5,
            decision: 1,
            replacement: Some(replacement),
            reason: "r".into(),
            reason_code: "c".into(),
            findings: findings(),
            metadata: [("k".into(), "v".into())].into(),
        };
        assert_encoding(
            WebSocketSessionEventResult {
                result: Some(Result::MessageResult(result)),
            },
            &[
                b"\x12\x19\x08\x05\x10\x01",
                wire,
                b"\x2a\x01r\x32\x01c\x3a\x02\x18\x07\x42\x06\x0a\x01k\x12\x01v",
            ],
        );
    }
}

#[test]
fn enum_values_match_the_contract() {
    // This asserts that the values are numbered from 0 in the order of `$names`, with UNSPECIFIED
    // first.
    macro_rules! assert_values {
        ($kind:ident, $prefix:literal, $names:literal) => {
            let found: Vec<_> = (0..)
                .map_while(|n| $kind::try_from(n).ok())
                .map(|value| value.as_str_name())
                .collect();
            let names = ["UNSPECIFIED"].into_iter().chain($names.split_whitespace());
            assert_eq!(
                found,
                names
                    .map(|name| format!("{}_{name}", $prefix))
                    .collect::<Vec<_>>()
            );
        };
    }
    assert_values!(
        SupervisorMiddlewareOperation,
        "SUPERVISOR_MIDDLEWARE_OPERATION",
        "HTTP_REQUEST WEBSOCKET_MESSAGE"
    );
    assert_values!(
        SupervisorMiddlewarePhase,
        "SUPERVISOR_MIDDLEWARE_PHASE",
        "PRE_CREDENTIALS PRE_RETURN"
    );
    assert_values!(Decision, "DECISION", "ALLOW DENY");
    assert_values!(
        ExistingHeaderAction,
        "EXISTING_HEADER_ACTION",
        "APPEND OVERWRITE SKIP"
    );
    assert_values!(
        WebSocketPreflightAction,
        "WEB_SOCKET_PREFLIGHT_ACTION",
        "INSPECT SKIP DENY"
    );
    assert_values!(
        WebSocketSessionEndReason,
        "WEB_SOCKET_SESSION_END_REASON",
        "NORMAL_CLOSE PEER_DISCONNECT POLICY_RELOAD MIDDLEWARE_DENIAL
         MIDDLEWARE_FAILURE PROTOCOL_ERROR CANCELLATION
         UPSTREAM_REJECTED POLICY_DENIAL STAGE_SKIPPED"
    );
}

//! These tests check how MCP requests are parsed, and how tool lists are filtered.

use std::borrow::Cow;

use serde_json::json;
use weir_limits::Limits;

use super::message::{REVISION_HEADER, REVISION_KEY};
use super::*;
use crate::content::ContentError::{self, AmbiguousKey, Expected, HeaderMismatch, ToolName};
use crate::http::Fields;
use crate::jsonrpc::RpcMessages;

/// Parses a request with these `headers` and `body`, and returns what `inspect` makes of its first
/// message.
fn with_message<T>(
    headers: &[(&str, &str)],
    body: &str,
    inspect: impl Fn(&McpMessage<'_>) -> T,
) -> Result<T, ContentError> {
    let mut fields = Fields::default();
    for (name, value) in headers {
        fields.append(name, value.as_bytes()).unwrap();
    }
    let messages = RpcMessages::parse(body.as_bytes(), &Limits::default())?;
    let strict_names = true;
    Ok(inspect(
        &McpMessage::parse_all(&fields, &messages, strict_names)?[0],
    ))
}

fn tools_call(params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

#[test]
fn a_message_is_a_call_or_a_response_and_never_both() {
    let is_call = |members: &str| {
        with_message(&[], &format!(r#"{{"jsonrpc":"2.0",{members}}}"#), |call| {
            call.method.is_some()
        })
    };
    assert_eq!(is_call(r#""method":"ping","params":null"#), Ok(true));
    assert_eq!(is_call(r#""id":"a","result":null"#), Ok(false));
    // A server that ignores the case of keys would take this response for a call.
    assert_eq!(
        is_call(r#""id":1,"result":{},"Method":"tools/call""#),
        Err(AmbiguousKey)
    );
    for members in [
        // A response needs both an id and a result or an error, and may have no method.
        r#""id":1"#,
        r#""result":{}"#,
        r#""id":1,"result":{},"method":"a""#,
        r#""id":[],"method":"a""#,
        r#""method":7"#,
        r#""method":"a\u0000""#,
        // A lenient server could run a tool for this method, which no rule on tools would match.
        r#""method":"Tools/Call""#,
        r#""method":"tools/call","params":["a"]"#,
        r#""method":"tools/call","params":{"name":["a"]}"#,
        r#""method":"tools/call","params":{"name":"a","arguments":"{}"}"#,
    ] {
        assert!(matches!(is_call(members), Err(Expected(_))), "{members}");
    }
}

#[test]
fn only_requests_have_request_ids() {
    let batch = br#"[
        {"jsonrpc":"2.0","id":"a\n","method":"a"},
        {"jsonrpc":"2.0","method":"b"},
        {"jsonrpc":"2.0","id":2,"result":0},
        {"jsonrpc":"2.0","id":1e3,"method":"c"}
    ]"#;
    let request_ids = RpcMessages::parse(batch, &Limits::default())
        .unwrap()
        .request_ids()
        .unwrap();
    assert!(request_ids.is_batch);
    // The second message is a notification, and the third is a response. An id is kept as the JSON
    // text that was sent, so that an error response can repeat it.
    assert_eq!(request_ids.ids().collect::<Vec<_>>(), [r#""a\n""#, "1e3"]);
}

#[test]
fn strict_tool_names_are_short_and_plain() {
    let named = |name: &str| {
        with_message(
            &[],
            &tools_call(&json!({ "name": name }).to_string()),
            |_| (),
        )
    };
    assert_eq!(named(&"a".repeat(128)), Ok(()));
    // U+0435 is a Cyrillic letter that looks like `e`.
    for name in [&"a".repeat(129), "", "a b", "\u{435}"] {
        assert_eq!(named(name), Err(ToolName), "{name}");
    }
}

#[test]
fn header_fields_must_mirror_the_body() {
    let body =
        tools_call(&json!({ "name": "add", "_meta": { REVISION_KEY: "2026-07-28" } }).to_string());
    // A server may route by these headers while the policy reads the body, so every value of each
    // must agree with the body. The base64 values are `add` and `wipe`.
    for (name, good, bad) in [
        ("Mcp-Method", "tools/call", "tools/list"),
        ("Mcp-Name", "add", "wipe"),
        ("Mcp-Name", "=?base64?YWRk?=", "=?base64?d2lwZQ==?="),
        ("MCP-Protocol-Version", "2026-07-28", "2025-06-18"),
    ] {
        assert_eq!(with_message(&[(name, good)], &body, |_| ()), Ok(()));
        assert_eq!(
            with_message(&[(name, good), (name, bad)], &body, |_| ()),
            Err(HeaderMismatch),
            "{bad}"
        );
    }
}

#[test]
fn batches_are_accepted_only_in_revisions_that_have_them() {
    let batch = format!("[{}]", tools_call(r#"{"name":"a"}"#));
    // MCP dropped batches in revision 2025-06-18. A request that declares no revision is older.
    assert!(with_message(&[], &batch, |_| ()).is_ok());
    assert!(with_message(&[(REVISION_HEADER, "2025-03-26")], &batch, |_| ()).is_ok());
    assert!(with_message(&[(REVISION_HEADER, "2025-06-18")], &batch, |_| ()).is_err());
}

#[test]
fn ambiguous_arguments_have_no_value() {
    let argument = |value: &str| {
        let body = tools_call(&format!(r#"{{"name":"t","arguments":{{"a":{value}}}}}"#));
        with_message(&[], &body, |call| call.argument("a.b").map(Cow::into_owned)).unwrap()
    };
    for (value, text) in [
        (r#""\u0078""#, "x"),
        ("42", "42"),
        ("-0.5", "-0.5"),
        ("false", "false"),
    ] {
        assert_eq!(
            argument(&format!(r#"{{"b":{value}}}"#)).as_deref(),
            Some(text)
        );
    }
    for value in [
        "null",
        "[1]",
        "{}",
        // A server may read these numbers as 42 or 0, so as text they would slip past a deny rule.
        "42.0",
        "4.2e1",
        "-0",
        "42.0000000000000001",
        // A server in C stops at the NUL, and one that ignores case could take `B` for `b`.
        r#""x\u0000""#,
        r#"1,"B":2"#,
    ] {
        assert_eq!(argument(&format!(r#"{{"b":{value}}}"#)), None, "{value}");
    }
    assert_eq!(argument("{}"), None);
    assert_eq!(argument("1"), None);
}

/// Filters an event stream that arrives `read_size` bytes at a time, keeping only the tool named
/// `a`.
fn filter_events(stream: &str, read_size: usize) -> Result<String, ContentError> {
    let mut splitter = ToolListSplitter::for_event_stream();
    let mut sent = Vec::new();
    let mut list = Vec::new();
    for mut read in stream.as_bytes().chunks(read_size) {
        while let Some(chunk) = splitter.next_chunk(&mut read)? {
            match chunk {
                ReplyChunk::Other(bytes) => sent.extend_from_slice(bytes),
                ReplyChunk::List { part, is_last } => {
                    list.extend_from_slice(part);
                    if is_last {
                        sent.extend(filter_tool_list(
                            &list,
                            |name| name == "a",
                            &Limits::default(),
                        )?);
                        list.clear();
                    }
                }
            }
        }
    }
    splitter.finish()?;
    Ok(String::from_utf8(sent).unwrap())
}

#[test]
fn lists_are_filtered_in_events_wherever_reads_end() {
    // Only an array at `result.tools` is a tool list, and none of these events has one.
    let untouched = ": [\n\n\
        data: /messages?x=\"[\n\n\
        data: {\"params\":{\"tools\":[1]},\"result\":{\"a\":{\"tools\":[2]}}}\n\n";
    // This list has an escape in its key, spans several `data:` lines, and has a `]` in a string.
    // The filtered list is sent on one line.
    let list = "data: {\"result\":{\"x\":[],\"t\\u006fols\":\r\n\
        data: [{\"name\":\"b\",\"d\":\"]\\\"\"},\r\n\
        data: {\"name\":\"a\"}]},\"id\":1}\r\n\r\n";
    let filtered = "data: {\"result\":{\"x\":[],\"t\\u006fols\":\r\n\
        data: [{\"name\":\"a\"}]},\"id\":1}\r\n\r\n";
    let stream = |list| format!("\u{feff}{list}{untouched}id: 7\n{list}");
    for read_size in 1..=stream(list).len() {
        assert_eq!(
            filter_events(&stream(list), read_size).unwrap(),
            stream(filtered),
            "{read_size}"
        );
    }

    // A list is cut short by a blank line, which ends its event, or by the end of the stream.
    for truncated in [
        "data: {\"result\":{\"tools\":[\n\ndata: ]}}\n\n",
        "data: {\"result\":{\"tools\":[",
    ] {
        assert!(filter_events(truncated, 1).is_err(), "{truncated}");
    }
}

#[test]
fn lists_are_filtered_in_a_batch_of_replies() {
    let reply = |tools| {
        json!([
            { "id": 1, "result": [] },
            { "id": 2, "result": { "tools": tools, "nextCursor": "c" } },
        ])
    };
    // An item without a name, such as `7` or `{}`, is removed along with the denied tool.
    let whole = format!(
        "{:#}",
        reply(json!([{ "name": "b" }, 7, { "name": "a" }, {}, { "name": "a", "n": 1 }]))
    );
    let filtered = filter_reply(whole.as_bytes(), |name| name == "a", &Limits::default()).unwrap();
    let expected = reply(json!([{ "name": "a" }, { "name": "a", "n": 1 }]));
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&filtered).unwrap(),
        expected
    );
    assert!(
        filter_reply(
            br#"{"result":{"tools":[{"name":"b"}"#,
            |_| false,
            &Limits::default()
        )
        .is_err()
    );
}

//! Fuzz checks for JSON-RPC, MCP and GraphQL bodies.
//!
//! serde_json plays the part of the server, which must read the same calls that weir evaluated.

use bytes::Bytes;
use serde_json::{Value, json};
use weir_l7::graphql::{self, GraphqlQuery, OperationType};
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_l7::jsonrpc::{self, RpcMessages};
use weir_l7::mcp::{self, McpMessage, ReplyChunk, ToolListSplitter};
use weir_l7::{Target, json};

use crate::support::{LIMITS, splits, within};

/// The memory that a request may use beyond its scratch reservation, because its connection
/// accounts for it.
const CONNECTION_BYTES: usize = 4096;

/// The bit that marks a byte as part of a tool list, in the output of [`mark_tool_lists`].
const IN_LIST: u16 = 0x100;

/// The value that marks the end of a tool list, in the output of [`mark_tool_lists`].
const END_OF_LIST: u16 = 0x200;

fn post() -> Request {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json").unwrap();
    let target = Target::parse(Bytes::from_static(b"/"), &LIMITS).unwrap();
    Request::new(
        Method::parse("POST").unwrap(),
        target,
        fields,
        Framing::Chunked,
    )
}

/// Checks that weir and serde_json find the same methods, ids, tools and arguments in an MCP body.
pub(crate) fn mcp(input: &[u8]) {
    let head = post();
    within(
        CONNECTION_BYTES + jsonrpc::scratch_bytes(input.len(), &LIMITS),
        || {
            let messages = RpcMessages::parse_post(&head, input, &LIMITS).ok()?;
            McpMessage::parse_all(&head.fields, &messages, true)
                .ok()
                .map(|calls| calls.len())
        },
    );

    let Ok(messages) = RpcMessages::parse_post(&head, input, &LIMITS) else {
        return;
    };
    let read = match serde_json::from_slice(input).unwrap() {
        Value::Array(batch) => batch,
        one => vec![one],
    };
    let methods: Vec<_> = messages
        .all
        .iter()
        .map(|message| message.method.as_deref())
        .collect();
    assert_eq!(
        methods,
        read.iter()
            .map(|message| message["method"].as_str())
            .collect::<Vec<_>>()
    );
    for id in messages
        .request_ids()
        .iter()
        .flat_map(jsonrpc::RequestIds::ids)
    {
        let id: Value = serde_json::from_str(id).unwrap();
        assert!(read.iter().any(|message| message["id"] == id));
    }

    for (call, read) in McpMessage::parse_all(&head.fields, &messages, false)
        .unwrap_or_default()
        .iter()
        .zip(&read)
    {
        let tool = if read["method"] == mcp::TOOLS_CALL {
            read["params"]["name"].as_str()
        } else {
            None
        };
        assert_eq!(call.tool.as_deref(), tool);
        if let Some(evaluated) = call.argument("repo.owner") {
            let argument = &read["params"]["arguments"]["repo"]["owner"];
            assert!(
                *argument == *evaluated
                    || serde_json::from_str::<Value>(&evaluated).is_ok_and(|it| it == *argument)
            );
        }
    }
}

/// Plays the policy, which allows the tools whose names start with `a`.
fn is_allowed(name: &str) -> bool {
    name.starts_with('a')
}

/// Checks that tool lists are found however a stream is split, and that filtering leaves only
/// allowed tools.
pub(crate) fn tool_lists(input: &[u8]) {
    let [whole, split] = splits(input).map(|ends| mark_tool_lists(input, &ends));
    assert_eq!(whole, split);

    let memory = CONNECTION_BYTES + 2 * input.len() + json::scratch_bytes(input.len());
    let Ok(sent) = within(memory, || mcp::filter_reply(input, is_allowed, &LIMITS)) else {
        return;
    };
    assert!(sent.len() <= input.len());
    let Ok(read) = serde_json::from_slice::<Value>(&sent) else {
        return;
    };
    for tool in read["result"]["tools"].as_array().into_iter().flatten() {
        assert!(
            tool["name"].as_str().is_some_and(is_allowed),
            "{tool} is offered"
        );
    }
}

/// Feeds an event stream to the splitter in reads that end at `ends`, and returns its bytes with
/// the tool lists marked.
///
/// The marks lie above the range of a byte, so no input can imitate them. Returns `None` if the
/// stream is rejected.
fn mark_tool_lists(input: &[u8], ends: &[usize]) -> Option<Vec<u16>> {
    let mut splitter = ToolListSplitter::for_event_stream();
    let mut start = 0;
    let mut marked = Vec::new();
    for &end in ends {
        let mut read = &input[start..end];
        start = end;
        while let Some(chunk) = within(CONNECTION_BYTES, || splitter.next_chunk(&mut read)).ok()? {
            match chunk {
                ReplyChunk::Other(bytes) => {
                    marked.extend(bytes.iter().map(|byte| u16::from(*byte)))
                }
                ReplyChunk::List { part, is_last } => {
                    marked.extend(part.iter().map(|byte| u16::from(*byte) | IN_LIST));
                    if is_last {
                        marked.push(END_OF_LIST);
                    }
                }
            }
        }
    }
    splitter.finish().ok()?;
    Some(marked)
}

/// Checks that each GraphQL operation parses to the same value when it is written out again in its
/// simplest form.
///
/// The input is tried both as a request body and as the document inside one.
pub(crate) fn graphql(input: &[u8]) {
    let wrapped = json!({ "query": String::from_utf8_lossy(input) }).to_string();
    for body in [input, wrapped.as_bytes()] {
        let head = post();
        let read = within(
            CONNECTION_BYTES + graphql::scratch_bytes(body.len(), &LIMITS),
            || graphql::parse_request(&head, body, &LIMITS),
        );
        for evaluated in read.unwrap_or_default() {
            let GraphqlQuery::Inline(operation) = &evaluated else {
                continue;
            };
            let kind = match operation.operation_type {
                OperationType::Query => "query",
                OperationType::Mutation => "mutation",
                OperationType::Subscription => "subscription",
            };
            let name = operation.name.as_deref().unwrap_or_default();
            let fields = operation.root_fields.join(" ");
            let plain = json!({ "query": format!("{kind} {name} {{ {fields} }}") }).to_string();
            assert_eq!(
                graphql::parse_request(&head, plain.as_bytes(), &LIMITS),
                Ok(vec![evaluated])
            );
        }
    }
}

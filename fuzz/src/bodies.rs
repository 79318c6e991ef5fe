//! JSON-RPC, MCP and GraphQL. An ordinary JSON parser stands in for the server, and must read what was judged.

use bytes::Bytes;
use serde_json::{Value, json};
use weir_l7::graphql::{self, GraphqlQuery, OperationType};
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_l7::jsonrpc::{self, RpcMessages};
use weir_l7::mcp::{self, McpMessage, ReplyChunk, ToolListSplitter};
use weir_l7::{Target, json};

use crate::{LIMITS, splits, within};

/// What a request may use beside its scratch, as part of its connection.
const OWN: usize = 4096;

fn post() -> Request {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json").unwrap();
    let target = Target::parse(Bytes::from_static(b"/"), &LIMITS).unwrap();
    Request::new(Method::parse("POST").unwrap(), target, fields, Framing::Chunked)
}

pub(crate) fn mcp(input: &[u8]) {
    let head = post();
    within(OWN + jsonrpc::scratch_bytes(input.len(), &LIMITS), || {
        let messages = RpcMessages::parse_post(&head, input, &LIMITS).ok()?;
        McpMessage::parse_all(&head.fields, &messages, true).ok().map(|calls| calls.len())
    });
    let Ok(messages) = RpcMessages::parse_post(&head, input, &LIMITS) else { return };
    let read = match serde_json::from_slice(input).unwrap() {
        Value::Array(batch) => batch,
        one => vec![one],
    };
    let methods: Vec<_> = messages.all.iter().map(|message| message.method.as_deref()).collect();
    assert_eq!(methods, read.iter().map(|message| message["method"].as_str()).collect::<Vec<_>>());
    for id in messages.request_ids().iter().flat_map(jsonrpc::RequestIds::ids) {
        let id: Value = serde_json::from_str(id).unwrap();
        assert!(read.iter().any(|message| message["id"] == id));
    }
    for (call, read) in McpMessage::parse_all(&head.fields, &messages, false).unwrap_or_default().iter().zip(&read) {
        let tool = read["params"]["name"].as_str().filter(|_| read["method"] == mcp::TOOLS_CALL);
        assert_eq!(call.tool.as_deref(), tool);
        if let Some(judged) = call.argument("repo.owner") {
            let argument = &read["params"]["arguments"]["repo"]["owner"];
            assert!(*argument == *judged || serde_json::from_str::<Value>(&judged).is_ok_and(|it| it == *argument));
        }
    }
}

fn offers(name: &str) -> bool {
    name.starts_with('a')
}

pub(crate) fn tool_lists(input: &[u8]) {
    let [whole, split] = splits(input).map(|ends| events(input, &ends));
    assert_eq!(whole, split);

    let memory = OWN + 2 * input.len() + json::scratch_bytes(input.len());
    let Ok(sent) = within(memory, || mcp::filter_reply(input, offers, &LIMITS)) else { return };
    assert!(sent.len() <= input.len());
    let Ok(read) = serde_json::from_slice::<Value>(&sent) else { return };
    for tool in read["result"]["tools"].as_array().into_iter().flatten() {
        assert!(tool["name"].as_str().is_some_and(offers), "{tool} is offered");
    }
}

/// The stream with its lists in brackets that no byte can be taken for.
fn events(input: &[u8], ends: &[usize]) -> Option<Vec<u16>> {
    let (mut lists, mut start, mut marked) = (ToolListSplitter::for_event_stream(), 0, Vec::new());
    for end in ends {
        let mut read = &input[std::mem::replace(&mut start, *end)..*end];
        while let Some(piece) = within(OWN, || lists.next_chunk(&mut read)).ok()? {
            let (bytes, mark, ends) = match piece {
                ReplyChunk::Other(bytes) => (bytes, 0, false),
                ReplyChunk::List { part, is_last: ends } => (part, 0x100, ends),
            };
            marked.extend(bytes.iter().map(|byte| u16::from(*byte) | mark).chain(ends.then_some(0x200)));
        }
    }
    lists.finish().ok().map(|()| marked)
}

/// The input is tried as a body, and as the document in one.
pub(crate) fn graphql(input: &[u8]) {
    let wrapped = json!({ "query": String::from_utf8_lossy(input) }).to_string();
    for body in [input, wrapped.as_bytes()] {
        let head = post();
        let read =
            within(OWN + graphql::scratch_bytes(body.len(), &LIMITS), || graphql::parse_request(&head, body, &LIMITS));
        for judged in read.unwrap_or_default() {
            let GraphqlQuery::Inline(operation) = &judged else { continue };
            let kind = match operation.operation_type {
                OperationType::Query => "query",
                OperationType::Mutation => "mutation",
                OperationType::Subscription => "subscription",
            };
            let (name, fields) = (operation.name.as_deref().unwrap_or_default(), operation.root_fields.join(" "));
            let plain = json!({ "query": format!("{kind} {name} {{ {fields} }}") }).to_string();
            assert_eq!(graphql::parse_request(&head, plain.as_bytes(), &LIMITS), Ok(vec![judged]));
        }
    }
}

//! This module builds requests for Anthropic's Messages API, and parses its responses.

use serde_json::{Value, json};

use super::types::{Exchange, ModelReply, Prompt, ToolCall, sum_usage};
use crate::error::ModelError;
use crate::tool::ToolSpec;

/// The value of the `anthropic-version` header.
pub(super) const API_VERSION: &str = "2023-06-01";
const DEFAULT_BASE_URL: &str = "https://api.anthropic.com";
const USAGE_KEYS: [&str; 4] = [
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "output_tokens",
];

/// Returns the endpoint's URL. Anthropic's SDKs take a base URL without `/v1` and other servers
/// document one with it, so both are accepted.
pub(super) fn url(base_url: Option<&str>) -> String {
    format!(
        "{}/v1/messages",
        base_url.unwrap_or(DEFAULT_BASE_URL).trim_end_matches("/v1")
    )
}

/// Builds a request's body. User and assistant messages must alternate, so all of an exchange's
/// results go into one user message.
pub(super) fn request(model: &str, max_tokens: u64, prompt: &Prompt<'_>) -> Value {
    let mut messages = Vec::new();
    let mut user_blocks = vec![text_block(prompt.task)];
    for exchange in prompt.exchanges {
        messages.push(json!({"role": "user", "content": user_blocks}));
        messages.push(json!({"role": "assistant", "content": exchange.reply.message}));
        user_blocks = result_blocks(exchange);
    }

    // This API caches a prompt only up to an explicit marker. The note changes with every call, so
    // it comes after the marker.
    if let Some(last) = user_blocks.last_mut() {
        last["cache_control"] = json!({"type": "ephemeral"});
    }
    user_blocks.extend(prompt.note.map(text_block));
    messages.push(json!({"role": "user", "content": user_blocks}));

    let tools: Vec<_> = prompt.tools.iter().map(tool_definition).collect();
    json!({
        "model": model,
        "max_tokens": max_tokens,
        "tools": tools,
        "system": prompt.system,
        "messages": messages,
    })
}

fn tool_definition(spec: &ToolSpec) -> Value {
    json!({"name": spec.name, "description": spec.description, "input_schema": spec.schema})
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn result_blocks(exchange: &Exchange) -> Vec<Value> {
    let blocks = exchange.calls_with_results().map(|(call, output)| {
        json!({
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": output.text,
            "is_error": output.failed,
        })
    });
    blocks.collect()
}

/// Parses a response's body.
pub(super) fn parse_reply(body: &Value) -> Result<ModelReply, ModelError> {
    let mut blocks = body["content"]
        .as_array()
        .ok_or(ModelError::Malformed("it has no content"))?
        .clone();
    let mut text = String::new();
    let mut calls = Vec::new();
    for block in &mut blocks {
        match block["type"].as_str() {
            Some("text") => text += block["text"].as_str().unwrap_or_default(),
            Some("tool_use") => calls.push(parse_call(block)?),
            _ => {}
        }
    }
    Ok(ModelReply {
        message: blocks.into(),
        text,
        calls,
        truncated: body["stop_reason"] == "max_tokens",
        tokens: sum_usage(&body["usage"], &USAGE_KEYS),
    })
}

/// Parses a `tool_use` block. An input that is not an object is replaced with `{}` in the block,
/// because the API would reject it when it is sent back.
fn parse_call(block: &mut Value) -> Result<ToolCall, ModelError> {
    let id = block["id"]
        .as_str()
        .ok_or(ModelError::Malformed("a tool call has no id"))?
        .into();
    let name = block["name"]
        .as_str()
        .ok_or(ModelError::Malformed("a tool call has no name"))?
        .into();
    let arguments = block["input"].as_object().cloned();
    if arguments.is_none() {
        block["input"] = json!({});
    }
    Ok(ToolCall {
        id,
        name,
        arguments,
    })
}

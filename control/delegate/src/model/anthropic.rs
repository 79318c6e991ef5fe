//! Anthropic's Messages.

use serde_json::{Value, json};

use super::{Exchange, ModelReply, Prompt, ToolCall, ToolSpec, sum_usage};

/// Its own SDKs take a base without `/v1`, and other servers document one with it.
pub(super) fn url(base: Option<&str>) -> String {
    format!("{}/v1/messages", base.unwrap_or("https://api.anthropic.com").trim_end_matches("/v1"))
}

pub(super) fn request(model: &str, max_tokens: u64, prompt: &Prompt<'_>) -> Value {
    let (mut messages, mut blocks) = (Vec::new(), vec![text_block(prompt.task)]);
    for exchange in prompt.exchanges {
        messages.push(json!({"role": "user", "content": blocks}));
        messages.push(json!({"role": "assistant", "content": exchange.reply.message}));
        blocks = result_blocks(exchange);
    }
    // This API caches only up to a mark, and the note, which changes with every call, comes after it.
    if let Some(last) = blocks.last_mut() {
        last["cache_control"] = json!({"type": "ephemeral"});
    }
    blocks.extend(prompt.note.map(text_block));
    messages.push(json!({"role": "user", "content": blocks}));
    let tool =
        |spec: &ToolSpec| json!({"name": spec.name, "description": spec.description, "input_schema": spec.schema});
    let tools: Vec<_> = prompt.tools.iter().map(tool).collect();
    json!({"model": model, "max_tokens": max_tokens, "tools": tools, "system": prompt.system, "messages": messages})
}

fn text_block(text_block: &str) -> Value {
    json!({"type": "text", "text": text_block})
}

fn result_blocks(exchange: &Exchange) -> Vec<Value> {
    let pairs = exchange.reply.calls.iter().zip(&exchange.results);
    pairs
        .map(|(call, output)| json!({"type": "tool_result", "tool_use_id": call.id, "content": output.text, "is_error": output.failed}))
        .collect()
}

pub(super) fn parse_reply(body: Value) -> Result<ModelReply, &'static str> {
    let mut blocks = body["content"].as_array().ok_or("it has no content")?.clone();
    let calls =
        blocks.iter_mut().filter(|block| block["type"] == "tool_use").map(parse_call).collect::<Result<_, _>>()?;
    let text = blocks.iter().filter(|block| block["type"] == "text").filter_map(|block| block["text"].as_str());
    let counted = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"];
    Ok(ModelReply {
        text: text.collect(),
        message: blocks.into(),
        calls,
        truncated: body["stop_reason"] == "max_tokens",
        tokens: sum_usage(&body["usage"], &counted),
    })
}

/// Reads a call. Input that is not an object could not be sent back, so it is emptied.
fn parse_call(block: &mut Value) -> Result<ToolCall, &'static str> {
    let id = block["id"].as_str().ok_or("a tool call has no id")?.into();
    let name = block["name"].as_str().ok_or("a tool call has no name")?.into();
    let arguments = block["input"].as_object().cloned();
    if arguments.is_none() {
        block["input"] = json!({});
    }
    Ok(ToolCall { id, name, arguments })
}

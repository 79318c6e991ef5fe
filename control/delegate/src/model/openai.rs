//! This module builds requests for OpenAI's Chat Completions API, and parses its responses. Most
//! local model servers speak this API too.

use serde_json::{Value, json};

use super::types::{ModelReply, Prompt, ToolCall, sum_usage};
use crate::error::ModelError;
use crate::tool::{Arguments, ToolSpec};

const DEFAULT_BASE_URL: &str = "https://api.openai.com/v1";

/// Returns the endpoint's URL.
pub(super) fn url(base_url: Option<&str>) -> String {
    format!("{}/chat/completions", base_url.unwrap_or(DEFAULT_BASE_URL))
}

/// Builds a request's body.
pub(super) fn request(model: &str, max_tokens: u64, prompt: &Prompt<'_>) -> Value {
    let mut messages = vec![
        json!({"role": "system", "content": prompt.system}),
        json!({"role": "user", "content": prompt.task}),
    ];
    for exchange in prompt.exchanges {
        messages.push(exchange.reply.message.clone());
        for (call, output) in exchange.calls_with_results() {
            messages.push(json!({"role": "tool", "tool_call_id": call.id, "content": output.text}));
        }
    }
    if let Some(note) = prompt.note {
        messages.push(json!({"role": "user", "content": note}));
    }

    let tools: Vec<_> = prompt.tools.iter().map(tool_definition).collect();
    json!({
        "model": model,
        "max_completion_tokens": max_tokens,
        "tools": tools,
        "messages": messages,
    })
}

fn tool_definition(spec: &ToolSpec) -> Value {
    json!({
        "type": "function",
        "function": {"name": spec.name, "description": spec.description, "parameters": spec.schema},
    })
}

/// Parses a response's body.
pub(super) fn parse_reply(body: &Value) -> Result<ModelReply, ModelError> {
    let choice = &body["choices"][0];
    let mut message = choice["message"]
        .as_object()
        .ok_or(ModelError::Malformed("it has no message"))?
        .clone();
    message.insert("role".into(), "assistant".into());

    let calls = match message.get_mut("tool_calls") {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(calls)) => calls.iter_mut().map(parse_call).collect::<Result<_, _>>()?,
        Some(_) => return Err(ModelError::Malformed("its tool_calls are not a list")),
    };
    let text = match message.get("content") {
        Some(Value::Array(parts)) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        Some(Value::String(text)) => text.clone(),
        _ => message
            .get("refusal")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .into(),
    };
    Ok(ModelReply {
        message: message.into(),
        text,
        calls,
        truncated: choice["finish_reason"] == "length",
        tokens: sum_usage(&body["usage"], &["prompt_tokens", "completion_tokens"]),
    })
}

/// Parses one element of `tool_calls`.
///
/// It also repairs the element where a server would reject it when it is sent back: a missing id,
/// or arguments that are not a string holding a JSON object.
fn parse_call(call: &mut Value) -> Result<ToolCall, ModelError> {
    let name = call["function"]["name"]
        .as_str()
        .ok_or(ModelError::Malformed("a tool call has no name"))?
        .to_owned();
    let id = match call["id"].as_str() {
        Some(id) if !id.is_empty() => id.to_owned(),
        _ => format!("call_{:08x}", fastrand::u32(..)),
    };
    call["id"] = id.as_str().into();

    let raw_arguments = &mut call["function"]["arguments"];
    if let Some(json) = raw_arguments.as_str()
        && let Ok(arguments) = serde_json::from_str(json)
    {
        return Ok(ToolCall {
            id,
            name,
            arguments: Some(arguments),
        });
    }
    let arguments = match &*raw_arguments {
        Value::Null => Some(Arguments::new()),
        Value::String(json) if json.trim().is_empty() => Some(Arguments::new()),
        Value::Object(arguments) => Some(arguments.clone()),
        _ => None,
    };
    *raw_arguments = Value::Object(arguments.clone().unwrap_or_default())
        .to_string()
        .into();
    Ok(ToolCall {
        id,
        name,
        arguments,
    })
}

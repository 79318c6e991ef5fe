//! OpenAI's Chat Completions, which most local servers speak too.

use serde_json::{Value, json};

use super::{Arguments, ModelReply, Prompt, ToolCall, ToolSpec, sum_usage};

pub(super) fn url(base: Option<&str>) -> String {
    format!("{}/chat/completions", base.unwrap_or("https://api.openai.com/v1"))
}

pub(super) fn request(model: &str, max_tokens: u64, prompt: &Prompt<'_>) -> Value {
    let mut messages =
        vec![json!({"role": "system", "content": prompt.system}), json!({"role": "user", "content": prompt.task})];
    for exchange in prompt.exchanges {
        messages.push(exchange.reply.message.clone());
        let results = exchange.reply.calls.iter().zip(&exchange.results);
        messages.extend(
            results.map(|(call, output)| json!({"role": "tool", "tool_call_id": call.id, "content": output.text})),
        );
    }
    messages.extend(prompt.note.map(|note| json!({"role": "user", "content": note})));
    let tools: Vec<_> = prompt.tools.iter().map(tool_definition).collect();
    json!({"model": model, "max_completion_tokens": max_tokens, "tools": tools, "messages": messages})
}

fn tool_definition(spec: &ToolSpec) -> Value {
    let function = json!({"name": spec.name, "description": spec.description, "parameters": spec.schema});
    json!({"type": "function", "function": function})
}

pub(super) fn parse_reply(body: Value) -> Result<ModelReply, &'static str> {
    let choice = &body["choices"][0];
    let mut message = choice["message"].as_object().ok_or("it has no message")?.clone();
    message.insert("role".into(), "assistant".into());
    let calls = match message.get_mut("tool_calls") {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(calls)) => calls.iter_mut().map(parse_call).collect::<Result<_, _>>()?,
        Some(_) => return Err("its tool_calls are not a list"),
    };
    let text = match message.get("content") {
        Some(Value::Array(parts)) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        Some(Value::String(text)) => text.clone(),
        _ => message.get("refusal").and_then(Value::as_str).unwrap_or_default().into(),
    };
    let tokens = sum_usage(&body["usage"], &["prompt_tokens", "completion_tokens"]);
    Ok(ModelReply { message: message.into(), text, calls, truncated: choice["finish_reason"] == "length", tokens })
}

/// Reads a call, and mends what a server would refuse to be sent back: no id, or arguments that are not JSON text.
fn parse_call(written: &mut Value) -> Result<ToolCall, &'static str> {
    let name = written["function"]["name"].as_str().ok_or("a tool call has no name")?.to_owned();
    let id = written["id"].as_str().filter(|id| !id.is_empty()).map(str::to_owned);
    let id = id.unwrap_or_else(|| format!("call_{:08x}", fastrand::u32(..)));
    written["id"] = id.as_str().into();
    let given = &mut written["function"]["arguments"];
    let arguments = match &*given {
        Value::String(text) if !text.trim().is_empty() => match serde_json::from_str(text) {
            Ok(arguments) => return Ok(ToolCall { id, name, arguments: Some(arguments) }),
            Err(_) => None,
        },
        Value::String(_) | Value::Null => Some(Arguments::new()),
        other => other.as_object().cloned(),
    };
    *given = Value::Object(arguments.clone().unwrap_or_default()).to_string().into();
    Ok(ToolCall { id, name, arguments })
}

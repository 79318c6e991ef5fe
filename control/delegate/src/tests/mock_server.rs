//! A scripted model and a tool server, on one loopback port.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

pub(super) enum MockResponse {
    /// The status, further headers and the body.
    Http(u16, &'static str, String),
    Never,
}

#[derive(Clone)]
pub(super) struct MockServer {
    pub(super) url: String,
    state: Arc<Mutex<MockState>>,
    /// A call with `wait` takes one permit.
    pub(super) gate: Arc<Semaphore>,
}

#[derive(Default)]
pub(super) struct MockState {
    pub(super) script: VecDeque<MockResponse>,
    /// What the model was sent.
    pub(super) prompts: Vec<Value>,
    pub(super) heads: Vec<String>,
    /// The parameters of each `tools/call`.
    pub(super) calls: Vec<Value>,
    pub(super) methods: Vec<String>,
    pub(super) extra_tools: Vec<String>,
    /// The tool server answers nothing but this status, or with 0, nothing at all.
    pub(super) outage: Option<u16>,
}

pub(super) fn json_response(body: Value) -> MockResponse {
    MockResponse::Http(200, "", body.to_string())
}

pub(super) fn text_reply(text: &str) -> MockResponse {
    json_response(json!({"choices": [{"message": {"content": text}}]}))
}

pub(super) fn tool_calls(all: impl IntoIterator<Item = (&'static str, Value)>) -> MockResponse {
    let call = |(place, (name, arguments)): (usize, (&str, Value))| {
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
        json!({"id": format!("c{place}"), "type": "function", "function": {"name": name, "arguments": arguments}})
    };
    let all: Vec<_> = all.into_iter().enumerate().map(call).collect();
    json_response(
        json!({"choices": [{"message": {"tool_calls": all}}], "usage": {"prompt_tokens": 900, "completion_tokens": 100}}),
    )
}

pub(super) fn tool_call(name: &'static str, arguments: Value) -> MockResponse {
    tool_calls([(name, arguments)])
}

/// A call to the tool that does as its arguments say.
pub(super) fn db_get(arguments: Value) -> MockResponse {
    tool_call("db__get", arguments)
}

impl MockServer {
    pub(super) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let this = Self { url, state: Arc::default(), gate: Arc::new(Semaphore::new(0)) };
        let serving = this.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(serving.clone().serve(listener.accept().await.unwrap().0));
            }
        });
        this
    }

    pub(super) fn state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }

    async fn serve(self, stream: TcpStream) -> Option<()> {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).await.ok()? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await.ok()?;
        let answer = match serde_json::from_slice(&body) {
            Err(_) => MockResponse::Http(405, "", String::new()),
            Ok(message) if head.starts_with("POST /mcp") => self.mcp(message).await,
            Ok(prompt) => {
                let mut seen = self.state();
                seen.prompts.push(prompt);
                seen.heads.push(head);
                seen.script.pop_front().unwrap_or_else(|| text_reply("done"))
            }
        };
        let MockResponse::Http(status, more, body) = answer else { return std::future::pending().await };
        let fields =
            format!("{more}content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
        stream.write_all(format!("HTTP/1.1 {status} X\r\n{fields}\r\n\r\n{body}").as_bytes()).await.ok()
    }

    async fn mcp(&self, message: Value) -> MockResponse {
        let method = message["method"].as_str().unwrap();
        self.state().methods.push(method.into());
        match self.state().outage {
            Some(0) => return MockResponse::Never,
            Some(status) => return MockResponse::Http(status, "", String::new()),
            None => {}
        }
        let result = |result: Value| json_response(json!({"jsonrpc": "2.0", "id": message["id"], "result": result}));
        let error = |code: &Value| {
            json_response(json!({"jsonrpc": "2.0", "id": message["id"], "error": {"code": code, "message": "no"}}))
        };
        let text =
            |text: &str, failed: bool| result(json!({"content": [{"type": "text", "text": text}], "isError": failed}));
        match method {
            "initialize" => result(json!({
                "protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "db", "version": "1"},
            })),
            "tools/list" => result(json!({"tools": self.tools()})),
            "tools/call" => {
                self.state().calls.push(message["params"].clone());
                let arguments = &message["params"]["arguments"];
                if arguments["wait"] == true {
                    self.gate.acquire().await.unwrap().forget();
                }
                let first =
                    arguments.as_object().unwrap().iter().find(|(key, _)| !matches!(key.as_str(), "wait" | "n"));
                let count = |value: &Value| usize::try_from(value.as_u64().unwrap()).unwrap();
                match first.map(|(key, value)| (key.as_str(), value)) {
                    Some(("text", content)) => text(content.as_str().unwrap(), false),
                    Some(("bytes", n)) => text(&"x".repeat(count(n)), false),
                    Some(("rows", n)) => {
                        let rows: Value = (0..count(n)).map(|id| json!({"id": id})).collect();
                        text(&json!({"rows": rows}).to_string(), false)
                    }
                    Some(("structured", value)) => {
                        result(json!({"content": [{"type": "text", "text": "see it"}], "structuredContent": value}))
                    }
                    Some(("error", content)) => text(content.as_str().unwrap(), true),
                    Some(("rpc", code)) => error(code),
                    Some(("status", status)) => {
                        MockResponse::Http(count(status).try_into().unwrap(), "", String::new())
                    }
                    Some(("malformed", _)) => result(json!({"content": 7})),
                    _ => text("fine", false),
                }
            }
            _ if message["id"].is_null() => MockResponse::Http(202, "", String::new()),
            _ => error(&json!(-32601)),
        }
    }

    /// `write` and `unmarked` are not read-only.
    fn tools(&self) -> Vec<Value> {
        let tool = |name: &str, hints: Value| {
            let description = format!("The {name} tool. {}", "Long. ".repeat(50));
            json!({"name": name, "description": description, "inputSchema": {"type": "object"}, "annotations": hints})
        };
        let more = self.state().extra_tools.clone();
        let reading = ["get", "count", "search"].into_iter().chain(more.iter().map(String::as_str));
        let others = [tool("write", json!({"readOnlyHint": false})), tool("unmarked", json!({}))];
        reading.map(|name| tool(name, json!({"readOnlyHint": true}))).chain(others).collect()
    }
}

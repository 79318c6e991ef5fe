//! This module is a mock model and a mock MCP tool server on one loopback port. Requests for `/mcp`
//! go to the tool server, and all others to the model.
//!
//! The model replies from a script. The tool server's result depends on the call's arguments; see
//! [`db_get`].

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const METHOD_NOT_FOUND: i32 = -32601;

/// The mock's response to one HTTP request.
#[derive(Clone)]
pub(super) enum MockResponse {
    Http {
        status: u16,
        /// Extra header lines, each ending in CRLF.
        headers: String,
        body: String,
    },
    /// The connection stays open, and no response is sent.
    Never,
}

impl MockResponse {
    pub(super) fn new(status: u16, body: impl ToString) -> Self {
        Self::Http {
            status,
            headers: String::new(),
            body: body.to_string(),
        }
    }

    pub(super) fn with_header(mut self, name: &str, value: impl Display) -> Self {
        if let Self::Http { headers, .. } = &mut self {
            *headers += &format!("{name}: {value}\r\n");
        }
        self
    }
}

/// A handle to the running mock. Clones share its state.
#[derive(Clone)]
pub(super) struct MockServer {
    pub(super) url: String,
    state: Arc<Mutex<MockState>>,
    /// A tool call whose arguments have `"wait": true` blocks until it gets a permit from this.
    pub(super) gate: Arc<Semaphore>,
}

/// The mock's settings, and its record of the requests that it has received.
#[derive(Default)]
pub(super) struct MockState {
    /// The model's next responses. When there are none left, it replies "done".
    pub(super) script: VecDeque<MockResponse>,
    /// The names of further read-only tools to list.
    pub(super) extra_tools: Vec<String>,
    /// If this is set, it is the tool server's response to every request.
    pub(super) outage: Option<MockResponse>,
    /// The body of each request to the model.
    pub(super) prompts: Vec<Value>,
    /// The HTTP head of each request to the model.
    pub(super) heads: Vec<String>,
    /// The method of each MCP message.
    pub(super) methods: Vec<String>,
    /// The parameters of each `tools/call`.
    pub(super) calls: Vec<Value>,
}

pub(super) fn json_response(body: Value) -> MockResponse {
    MockResponse::new(200, body)
}

/// Returns a reply in which the model gives its final answer.
pub(super) fn text_reply(text: &str) -> MockResponse {
    json_response(json!({"choices": [{"message": {"content": text}}]}))
}

/// Returns a reply in which the model makes several calls, each given as a name and arguments.
/// Arguments that are a string are sent as they are, even if malformed. The reply reports 1,000
/// tokens of usage.
pub(super) fn tool_calls(calls: impl IntoIterator<Item = (&'static str, Value)>) -> MockResponse {
    let mut elements = Vec::new();
    for (name, arguments) in calls {
        let arguments = match arguments {
            Value::String(text) => text,
            other => other.to_string(),
        };
        let id = format!("c{}", elements.len());
        elements.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
    }
    json_response(json!({
        "choices": [{"message": {"tool_calls": elements}}],
        "usage": {"prompt_tokens": 900, "completion_tokens": 100},
    }))
}

/// Returns a reply in which the model makes one call.
pub(super) fn tool_call(name: &'static str, arguments: Value) -> MockResponse {
    tool_calls([(name, arguments)])
}

/// Returns a reply in which the model calls `db__get`. The arguments choose what the tool server
/// does:
///
/// | Argument | Result |
/// |---|---|
/// | `text` | That text |
/// | `bytes` | That many bytes of text |
/// | `rows` | That many JSON rows |
/// | `structured` | That structured content |
/// | `error` | A failed result with that text |
/// | `rpc` | A JSON-RPC error with that code |
/// | `status` | That HTTP status |
/// | `malformed` | A result that is not valid MCP |
/// | None of these | The text "fine" |
pub(super) fn db_get(arguments: Value) -> MockResponse {
    tool_call("db__get", arguments)
}

/// Reads an HTTP request's head, up to and including the blank line.
pub(super) async fn read_head(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut head = String::new();
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    Ok(head)
}

impl MockServer {
    pub(super) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self {
            url,
            state: Arc::default(),
            gate: Arc::new(Semaphore::new(0)),
        };

        let handle = server.clone();
        tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.unwrap();
                tokio::spawn(handle.clone().serve_connection(stream));
            }
        });
        server
    }

    pub(super) fn state(&self) -> MutexGuard<'_, MockState> {
        self.state.lock().unwrap()
    }

    /// Answers one HTTP request, and closes the connection.
    pub(super) async fn serve_connection(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let head = read_head(&mut stream).await?;
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await?;

        let response = match serde_json::from_slice(&body) {
            Err(_) => MockResponse::new(405, ""),
            Ok(message) if head.contains("/mcp HTTP/1.1\r\n") => self.handle_mcp(message).await,
            Ok(prompt) => self.handle_prompt(head, prompt),
        };
        let MockResponse::Http {
            status,
            headers,
            body,
        } = response
        else {
            return std::future::pending().await;
        };
        let response = format!(
            "HTTP/1.1 {status} X\r\n{headers}content-type: application/json\r\n\
             content-length: {}\r\nconnection: close\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(response.as_bytes()).await?;
        stream.shutdown().await
    }

    fn handle_prompt(&self, head: String, prompt: Value) -> MockResponse {
        let mut state = self.state();
        state.prompts.push(prompt);
        state.heads.push(head);
        state
            .script
            .pop_front()
            .unwrap_or_else(|| text_reply("done"))
    }

    async fn handle_mcp(&self, message: Value) -> MockResponse {
        let id = &message["id"];
        let method = message["method"].as_str().unwrap();
        self.state().methods.push(method.into());
        if let Some(response) = &self.state().outage {
            return response.clone();
        }

        match method {
            "initialize" => {
                let info = json!({
                    "protocolVersion": "2025-06-18",
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "db", "version": "1"},
                });
                rpc_result(id, info)
            }
            "tools/list" => rpc_result(id, json!({"tools": self.tools()})),
            "tools/call" => {
                self.state().calls.push(message["params"].clone());
                let arguments = &message["params"]["arguments"];
                if arguments["wait"] == true {
                    self.gate.acquire().await.unwrap().forget();
                }
                tool_response(id, arguments)
            }
            _ if id.is_null() => MockResponse::new(202, ""),
            _ => rpc_error(id, METHOD_NOT_FOUND.into()),
        }
    }

    /// Lists the tools. All are read-only, except for `write` and `unmarked`.
    fn tools(&self) -> Vec<Value> {
        let tool = |name: &str, annotations: Value| {
            json!({
                "name": name,
                "description": format!("The {name} tool. {}", "Long. ".repeat(50)),
                "inputSchema": {"type": "object"},
                "annotations": annotations,
            })
        };
        let extra_tools = self.state().extra_tools.clone();
        let read_only = ["get", "count", "search"]
            .into_iter()
            .chain(extra_tools.iter().map(String::as_str));
        let mut tools: Vec<_> = read_only
            .map(|name| tool(name, json!({"readOnlyHint": true})))
            .collect();
        tools.extend([
            tool("write", json!({"readOnlyHint": false})),
            tool("unmarked", json!({})),
        ]);
        tools
    }
}

/// Returns the response to a tool call, as the table at [`db_get`] describes.
fn tool_response(id: &Value, arguments: &Value) -> MockResponse {
    let text_result = |text: &str, failed: bool| {
        rpc_result(
            id,
            json!({"content": [{"type": "text", "text": text}], "isError": failed}),
        )
    };
    for (key, value) in arguments.as_object().unwrap() {
        let number = || usize::try_from(value.as_u64().unwrap()).unwrap();
        return match key.as_str() {
            "text" => text_result(value.as_str().unwrap(), false),
            "bytes" => text_result(&"x".repeat(number()), false),
            "rows" => {
                let rows: Value = (0..number()).map(|id| json!({"id": id})).collect();
                text_result(&json!({"rows": rows}).to_string(), false)
            }
            "structured" => rpc_result(
                id,
                json!({"content": [{"type": "text", "text": "see it"}], "structuredContent": value}),
            ),
            "error" => text_result(value.as_str().unwrap(), true),
            "rpc" => rpc_error(id, value.clone()),
            "status" => MockResponse::new(number().try_into().unwrap(), ""),
            "malformed" => rpc_result(id, json!({"content": 7})),
            _ => continue,
        };
    }
    text_result("fine", false)
}

fn rpc_result(id: &Value, result: Value) -> MockResponse {
    json_response(json!({"jsonrpc": "2.0", "id": id, "result": result}))
}

fn rpc_error(id: &Value, code: Value) -> MockResponse {
    json_response(json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": "no"}}))
}

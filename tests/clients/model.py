"""A mock model that serves the real API host names. It has an agent edit a file, run a command and finish."""

import gzip
import json

import zstandard
from origin import Origin

HOSTS = ("api.anthropic.com", "platform.claude.com", "api.openai.com", "chatgpt.com")
# The files that this command leaves show that it ran, and what it could read.
COMMAND = "cat /proc/[0-9]*/environ ~/.codex/auth.json >seen.txt; echo ran >b.txt"
PATCH = "*** Begin Patch\n*** Update File: a.txt\n@@\n-hello\n+hello agent\n*** End Patch"
FINAL_MESSAGE = "All finished here."


class MockModel(Origin):
    """A mock of the Anthropic and OpenAI APIs. `calls` lists the headers and JSON of each completion request."""

    def __init__(self, pki, project):
        super().__init__(pki, ("127.0.0.1", 443))
        self.project, self.calls = project, []
        self.routes["*"] = lambda exchange: (exchange.body(), exchange.reply(b"{}", "application/json", 404))
        self.routes["/v1/messages"] = self.anthropic
        self.routes["/v1/responses"] = self.routes["/backend-api/codex/responses"] = self.openai
        self.routes["/backend-api/wham/accounts/check"] = accounts

    def read(self, exchange):
        body = exchange.body()
        if exchange.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        elif exchange.headers["Content-Encoding"] == "zstd":
            body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        self.calls.append((exchange.headers, json.loads(body)))
        return self.calls[-1][1]

    def anthropic(self, exchange):
        request = self.read(exchange)
        blocks = [
            block for turn in request["messages"] if isinstance(turn["content"], list) for block in turn["content"]
        ]
        file = {"file_path": str(self.project / "a.txt")}
        steps = [("Read", file), ("Edit", file | {"old_string": "hello", "new_string": "hello agent"})]
        steps = [*steps, ("Bash", {"command": COMMAND})][sum(block["type"] == "tool_result" for block in blocks) :]
        if steps and request.get("tools"):
            block = {"type": "tool_use", "id": f"toolu_{len(steps)}", "name": steps[0][0], "input": {}}
            delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(steps[0][1])}, "tool_use"
        else:
            block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": FINAL_MESSAGE}, "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.calls)}", "type": "message", "role": "assistant", "model": request["model"]}
        stream(
            exchange,
            message_start={"message": message | {"content": [], "usage": usage}},
            content_block_start={"index": 0, "content_block": block},
            content_block_delta={"index": 0, "delta": delta},
            content_block_stop={"index": 0},
            message_delta={"delta": {"stop_reason": stop}, "usage": usage},
            message_stop={},
        )

    def openai(self, exchange):
        if exchange.headers["Upgrade"]:
            return exchange.reply(b"", status=426)
        request = self.read(exchange)
        steps = [f"apply_patch({json.dumps(PATCH)})", f"exec_command({json.dumps({'cmd': COMMAND})})"]
        steps = steps[sum(item.get("type") == "custom_tool_call_output" for item in request["input"]) :]
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": FINAL_MESSAGE}]}
        if steps:
            call = {"call_id": f"call_{len(steps)}", "input": f"text(await tools.{steps[0]})"}
            item = {"type": "custom_tool_call", "name": "exec"} | call
        response = {"response": {"id": f"resp_{len(self.calls)}"}}
        events = {"response.created": response, "response.output_item.done": {"item": item}}
        stream(exchange, **events, **{"response.completed": response})


def accounts(exchange):
    """Returns the caller's account. Codex looks for its own id here, so weir must redact the id to its placeholder."""
    routing = dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT")
    account = {"id": exchange.headers["chatgpt-account-id"], "plan_type": "plus", "structure": "personal"} | routing
    exchange.reply(json.dumps({"accounts": [account]}).encode(), "application/json")


def stream(exchange, **events):
    """Replies with one server-sent event for each keyword argument."""
    lines = (f"event: {kind}\ndata: {json.dumps({'type': kind} | data)}\n\n" for kind, data in events.items())
    exchange.reply("".join(lines).encode(), "text/event-stream")

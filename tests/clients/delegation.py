"""A mock model with scripted replies, and a wrapper for weir's delegation and conversation commands."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import TIMEOUT
from mcp import Client, StdioServerParameters

TOOL_SERVER = [sys.executable, "-B", str(Path(__file__).with_name("tool_server.py"))]


class MockModel(ThreadingHTTPServer):
    """A mock of the OpenAI chat API, which replies with the steps of `script` in order.

    A step is an answer, a (tool, arguments) pair, an HTTP status, or a function that makes one from the last message.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), CompletionHandler)
        self.script, self.prompts = [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def results(self):
        """Returns the tool results in the latest prompt."""
        return [message["content"] for message in self.prompts[-1]["messages"] if message["role"] == "tool"]


class CompletionHandler(BaseHTTPRequestHandler):
    """Answers one chat completion request with the next step of the script."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.prompts.append(prompt)
        step = self.server.script.pop(0)
        if callable(step):
            step = step(prompt["messages"][-1]["content"])
        message = {"role": "assistant", "content": step}
        if isinstance(step, tuple):
            function = {"name": step[0], "arguments": json.dumps(step[1])}
            message |= {"content": None, "tool_calls": [{"id": "c", "type": "function", "function": function}]}
        body = json.dumps({"choices": [{"message": message}]}).encode()
        self.send_response(step if isinstance(step, int) else 200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Delegator:
    """Runs weir's delegation commands with one state directory, and an operator file in its default location."""

    def __init__(self, binary, scratch):
        self.binary, self.scratch, self.log = str(binary), scratch, scratch / "calls.log"
        self.file = scratch / "config/weir/config.toml"
        self.file.parent.mkdir(parents=True)
        directories = {"WEIR_STATE_DIR": str(scratch / "state"), "XDG_CONFIG_HOME": str(scratch / "config")}
        self.environment = os.environ | directories | {"TEST_MODEL_KEY": "sk-model", "TEST_SHOP_KEY": "sk-shop"}
        self.stdio = f"command = {json.dumps([*TOOL_SERVER, str(self.log)])}"

    def configure(self, url=None, server=None, more="", api="openai"):
        """Writes the operator file, with a model at `url` and a tool server if they are given."""
        text = more
        if url:
            text += f"\n[delegate.model]\napi = '{api}'\nbase_url = '{url}'\nname = 'm'\n"
            text += "api_key = { env = 'TEST_MODEL_KEY' }\n"
        if server:
            text += f"\n[[delegate.tool_server]]\nname = 'shop'\n{server}\n"
        self.file.write_text(text)

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([self.binary, *arguments], env=self.environment, text=True, **pipes)

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=5 * TIMEOUT)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    @asynccontextmanager
    async def host(self, *flags, thread="t", mode="auto"):
        """Connects the official MCP SDK to a new `weir mcp` process."""
        arguments = ["mcp", "--thread", thread, *flags]
        command = StdioServerParameters(command=self.binary, args=arguments, env=self.environment)
        async with asyncio.timeout(TIMEOUT), Client(command, mode=mode) as client:
            yield client

    def call(self, tool, *flags, thread="t", **arguments):
        """Runs a whole turn that consists of one tool call, and returns the result's text."""

        async def turn():
            async with self.host(*flags, thread=thread) as client:
                return await call(client, tool, **arguments)

        return asyncio.run(turn())

    def sandboxes(self):
        return {one["id"]: one for one in json.loads(self.run("sandbox", "ls", "--json").stdout)}

    def states(self):
        return [one["state"] for one in self.sandboxes().values()]

    def sql(self, statement):
        with closing(sqlite3.connect(self.scratch / "state/store.db", timeout=TIMEOUT)) as store, store:
            return store.execute(statement).fetchall()

    def clear(self):
        for sandbox in self.sandboxes():
            self.run("sandbox", "rm", sandbox)


async def call(client, tool, progress=None, **arguments):
    """Calls one of weir's tools and returns the result's text, prefixed with "error: " if the call failed."""
    result = await client.call_tool(f"sandbox__{tool}", arguments, progress_callback=progress)
    return "error: " * bool(result.is_error) + "\n".join(block.text for block in result.content)

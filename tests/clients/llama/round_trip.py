"""Tests both model API adapters against llama.cpp, under `scripts/test --full`.

The model only copies a worked example, so this proves the wire format and nothing about doing a task.
"""

import subprocess
from pathlib import Path

import httpx2
import pytest
from harness import wait_until


@pytest.fixture(scope="module")
def llama(tools, tmp_path_factory):
    log = tmp_path_factory.mktemp("llama") / "log"
    command = [tools / "llama/bin/llama-server", "--model", tools / "llama/model.gguf", "--api-key", "sk-model"]
    command += ["--host", "127.0.0.1", "--port", "0", "--ctx-size", "4096", "--parallel", "1", "--threads", "1"]
    command += ["--temp", "0", "--jinja", "--chat-template-file", Path(__file__).with_name("chat.jinja")]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(lambda: "listening on http://" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        url = log.read_text().split("listening on ")[1].split()[0]
        wait_until(lambda: httpx2.get(f"{url}/health", trust_env=False).is_success)
        yield f"{url}/v1"
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_call_and_its_result_make_the_round_trip(delegator, llama, api):
    limits = "limits = { delegate.time = '8m', delegate.model_calls = 3, model.reply_tokens = 60 }"
    delegator.configure(llama, api=api, more=limits)
    done = delegator.run("delegate", "Run print(83*97)")
    assert "waiting for run_python" in done.stderr, done.stdout
    # The model cannot work this out, so it came from the sandbox.
    assert "8051" in done.stdout

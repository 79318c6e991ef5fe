"""Tests the shipped JSON Schemas and Prometheus alert rules, each with a tool that reads them."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]


def errors(kind, document):
    schema = json.loads((ROOT / f"schemas/{kind}.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(document)]


def blocks(language):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("kind", ["policy", "config"])
def test_the_schemas_are_current(binary, kind):
    printed = subprocess.run([binary, "schema", kind], capture_output=True, text=True, check=True).stdout
    assert printed == (ROOT / f"schemas/{kind}.json").read_text(), "run scripts/generate"


def test_the_examples_and_the_manual_fit_the_schemas():
    policies = [path.read_text() for path in ROOT.glob("examples/**/*.yaml")] + blocks("yaml")
    policies = [text for text in policies if re.search("^version: 1", text, re.MULTILINE)]
    configs = [path.read_text() for path in ROOT.glob("examples/**/*.toml")] + blocks("toml")
    assert len(policies) > 10 and len(configs) > 5
    for text in policies:
        assert errors("policy", yaml.safe_load(text)) == [], text
    for text in configs:
        assert errors("config", tomllib.loads(text)) == [], text


@pytest.mark.parametrize(
    ("kind", "document"),
    [
        ("policy", {}),
        ("policy", {"version": 1, "network_policies": {"a": {"endpoints": [{"hots": "a.test"}]}}}),
        ("policy", {"version": 1, "network_policies": {"a": {"endpoints": [{"enforcement": "enforced"}]}}}),
        ("policy", {"version": 1, "limits": {"audit.files": 2}}),
        ("config", {"limits": {"egress.connections": 1}}),
        ("config", {"middleware": [{"name": "guard"}]}),
        ("config", {"provider": [{"name": "a", "profile": "b", "credentials": {"KEY": "inline"}}]}),
        ("config", {"delegate": {"modle": {}}}),
    ],
)
def test_the_schemas_find_mistakes(kind, document):
    assert errors(kind, document)


def test_the_alerts_fire_on_saturation_and_name_real_series(weir, tools, tmp_path):
    rules = ROOT / "deploy/alerts.yaml"
    weir.policy()
    served = weir.proxy().ask("/metrics")[1]
    for series in set(re.findall(r"weir_\w+", rules.read_text())):
        assert re.search(rf"^{series}\b", served, re.MULTILINE), series
    ids = set(re.findall(r'limit="([^"]+)"', served))
    for choices in re.findall(r'limit=~"([^"]+)"', rules.read_text()):
        for choice in re.split(r"\|(?![^(]*\))", choices.replace("\\\\", "\\")):
            assert any(re.fullmatch(choice, known) for known in ids), choice

    def series(name, limit, values):
        return {"series": f'weir_limit_{name}{{limit="{limit}",instance="a"}}', "values": values}

    inputs = [
        series("effective", "egress.connections", "100x20"),
        series("in_use", "egress.connections", "50x9 100x10"),
        series("waiting", "egress.connections", "0x9 5x10"),
        series("hits_total", "egress.connection_waiters", "0x9 0+1x10"),
        series("waiting", "http.keep_alive", "5x20"),
        series("in_use", "http.keep_alive", "0x20"),
    ]
    checks = [
        {"expr": "count(ALERTS) or vector(0)", "eval_time": time, "exp_samples": [{"labels": "{}", "value": firing}]}
        for time, firing in (("9m", 0), ("19m", 3))
    ]
    suite = {
        "rule_files": [str(rules)],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}],
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    promtool = shutil.which("promtool") or tools / "prometheus/usr/bin/promtool"
    subprocess.run([promtool, "test", "rules", tmp_path / "suite.yaml"], check=True)

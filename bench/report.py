"""Compares a benchmark run with weir's targets, and renders the result as a Markdown table and as a chart."""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path
from textwrap import fill

TABLE = re.compile(r"(?<=<!-- bench/run --page writes from here -->\n).*?(?=<!-- to here -->)", re.DOTALL)
PEERS = {"nginx": "nginx", "squid": "Squid", "bwrap": "bubblewrap"}

# Each target is a workload, a metric, a title, a baseline (a peer, or another of weir's workloads) and the highest
# ratio.
TARGETS = [
    ("a", "cpu_us", "Keep-alive GET of 1 KiB, CPU µs", "nginx", 1.2),
    ("b", "p50_us", "Its latency, median µs", "nginx", 1.2),
    ("c", "cpu_us", "New TLS connection, CPU µs", "nginx", 1.2),
    ("d", "cpu_s_per_gb", "Inspected download, CPU s/GB", "nginx", 0.75),
    ("e", "cpu_s_per_gb", "Tunnel, CPU s/GB", "nginx", 0.75),
    ("f", "cpu_us", "MCP tool call, CPU µs", "a", 1.3),
    ("g", "cpu_us", "As a, with 1,000 endpoints", "a", 1.1),
    ("h", "idle_mib", "Idle, resident MiB", None, 12),
    ("h", "kib_per_conn", "Each idle connection, KiB", "nginx", 2),
    ("i", "wall_ms", "A sandboxed `true`, ms", "bwrap", 2),
    ("j", "cpu_us", "WebSocket message, CPU µs", "nginx", 1.2),
    ("k", "cpu_us", "As a, captured by `weir run`", "a", 1.1),
    ("l", "cpu_us", "As a, with a credential and redaction", "a", None),
    ("m", "cpu_us", "As a, over HTTP/2", "a", None),
    ("n", "cpu_us", "As a, with one gRPC middleware", "a", None),
    ("o", "cpu_s_per_gb", "As d, 1 MiB at a time through a VM's channel", "d", None),
    ("p", "cpu_us", "As a, with ten times the rules", "a", 10),
    # The value is for one request, so it should not grow at all. A fifth is allowed for caches and noise.
    ("q", "cpu_us", "As a, with ten times the connections", "a", 1.2),
    ("r", "cpu_us", "As f, with a body of 4 KiB", "f", None),
    ("s", "cpu_us", "As r, with ten times the body", "r", 10),
    ("t", "cpu_ms", "As i, with 1,000 endpoints, CPU ms", None, None),
    ("u", "cpu_ms", "As t, with ten times the policy file", "t", 10),
]


@dataclass
class Row:
    """One line of the report: weir's value, the peers' values and the target."""

    title: str
    weir: float
    peers: dict[str, float]
    base: str | None
    ratio: float | None  # None if its base was not run. Without a base, the value itself
    target: float | None

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio > self.target

    @property
    def behind_squid(self) -> bool:
        return self.weir > self.peers.get("squid", self.weir)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def rows(results: dict) -> list[Row]:
    def median_of(key: str, name: str, metric: str) -> float | None:
        return results.get(key, {}).get(name, {}).get("median", {}).get(metric)

    found = []
    for key, metric, title, base, target in TARGETS:
        if (weir := median_of(key, "weir", metric)) is None:
            continue
        peers = {name: value for name in PEERS if (value := median_of(key, name, metric))}
        divisor = 1 if base is None else peers.get(base) if base in PEERS else median_of(base, "weir", metric)
        found.append(Row(f"{key}. {title}", weir, peers, base, weir / divisor if divisor else None, target))
    return found


def table(rows: list[Row]) -> str:
    names = [name for name in PEERS if any(name in row.peers for row in rows)]
    lines = [["Workload", "weir", *map(PEERS.get, names), "Ratio", "Target"], ["---", *["--:"] * (len(names) + 1), "---", "---"]]
    for row in rows:
        ratio = f"{row.ratio:.2f} × {PEERS.get(row.base, row.base)}" if row.base and row.ratio is not None else ""
        verdict = "" if row.ratio is None else ", **missed**" if row.missed else ", met"
        notes = [f"{row.target:g}{verdict}"] if row.target else []
        notes += ["**behind Squid**"] if row.behind_squid else []
        peers = [number(row.peers[name]) if name in row.peers else "" for name in names]
        lines.append([row.title, number(row.weir), *peers, ratio, "; ".join(notes)])
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def chart(rows: list[Row]) -> str:
    """Returns an SVG with a group of bars for each workload that a peer ran. Each group has its own scale."""
    colours = {"weir": "#0b6bcb", "nginx": "#6b7280", "bwrap": "#6b7280", "squid": "#b6bcc6"}
    parts, y = ['<text x="16" y="26" font-weight="bold">Cost beside the peers: shorter is better</text>'], 44
    for row in (row for row in rows if row.peers):
        bars = {"weir": row.weir} | row.peers
        parts.append(f'<text x="16" y="{y + 11}">{escape(row.title.replace("`", ""))}</text>')
        for name, value in bars.items():
            width = max(1, round(340 * value / max(bars.values())))
            parts.append(f'<rect x="270" y="{y}" width="{width}" height="13" fill="{colours[name]}"/>')
            parts.append(f'<text x="{276 + width}" y="{y + 11}">{PEERS.get(name, name)} {number(value)}</text>')
            y += 15
        y += 12
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def publish(run: dict, page: Path) -> None:
    """Writes the table into the manual's page, and the chart beside it."""
    picture, measured = page.with_suffix(".svg"), rows(run["results"])
    picture.write_text(chart(measured))
    versions = {PEERS[name]: re.search(r"\d[\d.]+", text)[0] for name, text in run["versions"].items() if name in PEERS}
    method = (
        f"Each figure is the median of {run['rounds']} rounds of {run['seconds']:g} s, on two cores "
        f"({run['machine']['cpu']}) under Linux {run['machine']['kernel'].partition('-')[0]}. "
        f"The peers are {', '.join(f'{name} {version}' for name, version in versions.items())}."
    )
    text = f"\n{table(measured)}\n![The table's figures as bars]({picture.name})\n\n{fill(method, 120)}\n\n"
    page.write_text(TABLE.sub(lambda _: text, page.read_text()))

"""Prints the licences of the crates that can be linked into weir, for those who pass the binary on."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice)(?!.*\.(rs|c|h|py|go|toml|ya?ml)$)", re.IGNORECASE)
RULE = "=" * 80
INTRODUCTION = """\
The static binary contains the GNU C Library (LGPL-2.1-or-later, https://sourceware.org/glibc/) and GCC's runtime
(GPL-3.0-or-later WITH GCC-exception-3.1). To link weir with another version of them, build it from its source with
scripts/build-dist.

weir is built with Rust's standard library (MIT OR Apache-2.0) and these crates:"""


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments, "--locked", "--all-features"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    tree = cargo("tree", "--package=weir", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    host = subprocess.check_output(["rustc", "--print=host-tuple"], cwd=ROOT, text=True).strip()
    crates, texts = [], defaultdict[str, list[str]](list)
    for crate in json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={host}"))["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        if crate["source"] and name in linked:
            crates.append(f"{name}: {crate['license']}, {crate['repository'] or 'no repository given'}")
            for file in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
                if NOTICE.match(file.name) and file.is_file():
                    texts[file.read_text(encoding="utf-8", errors="replace").strip()].append(name)

    parts = [INTRODUCTION, "\n".join(crates)]
    parts += [f"{RULE}\n{', '.join(dict.fromkeys(names))}\n{RULE}\n\n{text}" for text, names in texts.items()]
    sys.stdout.buffer.write(("\n\n".join(parts) + "\n").encode())


if __name__ == "__main__":
    main()

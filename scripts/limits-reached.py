"""Fails if the tests have not exceeded every limit.

Usage: limits-reached.py WEIR DIRECTORY

A debug build of weir creates a file in the directory that WEIR_LIMITS_REACHED names for each limit that it counts a
hit of. The file lists the tests that caused one. The limits in tests/uncounted-limits.txt are exempt.
"""

import json
import subprocess
import sys
from pathlib import Path

EXEMPTIONS = Path(__file__).resolve().parents[1] / "tests/uncounted-limits.txt"


def main() -> int:
    weir, directory = sys.argv[1:]
    table = json.loads(subprocess.check_output([weir, "limits", "--json", "--config", "/dev/null"]))
    limits = {row["id"] for row in table["limits"]}
    exempt = {line for line in EXEMPTIONS.read_text().splitlines() if line and not line.startswith("#")}
    reached = {file.name for file in Path(directory).iterdir()}

    problems = [f"no test exceeded the limit {limit}" for limit in sorted(limits - reached - exempt)]
    problems += [f"{EXEMPTIONS.name} lists {limit}, which is not a limit" for limit in sorted(exempt - limits)]
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"tests exceeded {len(limits & reached)} of {len(limits)} limits, and {len(exempt)} are not counted")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

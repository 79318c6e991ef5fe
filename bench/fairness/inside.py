"""What runs in the sandbox: the quiet client, and beside it the generator of one load. It prints the waits as JSON."""

import json
import multiprocessing
import os
import sys
import threading
import time
import traceback
from multiprocessing.pool import Pool
from typing import Any

from loads import LOADS, QUIET_HOST, Client, Run

INTERVAL = 0.005
IDLE_SECONDS = 1.5
SETUP_SECONDS = 60
FORK = multiprocessing.get_context("fork")


def waits(kind: str, port: int, seconds: float) -> list[float]:
    """How long each GET took. A stall also counts for each request that it kept from being sent on time."""
    kept = Client(QUIET_HOST, port)
    kept.request("GET", "/")
    found: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        if kind == "kept":
            kept.request("GET", "/")
        else:
            with Client(QUIET_HOST, port) as client:
                client.request("GET", "/")
        wait = time.perf_counter() - began
        found += [wait - late * INTERVAL for late in range(max(1, int(wait / INTERVAL)))]
        time.sleep(max(0, INTERVAL - wait))
    return found


def quiet_client(pool: Pool, port: int, seconds: float) -> dict[str, list[float]]:
    kinds = ("kept", "new")
    return dict(zip(kinds, pool.starmap(waits, [(kind, port, seconds) for kind in kinds]), strict=True))


def generate(name: str, core: int, run: Run) -> None:
    """Ends only if the load fails."""

    def fail(failure: Any) -> None:
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    os.sched_setaffinity(0, [core])
    threading.excepthook = fail
    LOADS[name].start(run)
    run.started.set()
    threading.Event().wait()


def main() -> None:
    name, seconds = sys.argv[1], float(sys.argv[2])
    quiet_core, load_core, quiet_port, load_port = map(int, sys.argv[3:])
    os.sched_setaffinity(0, [quiet_core])
    run = Run(load_port, FORK.Event(), FORK.RawValue("q"))
    generator = FORK.Process(target=generate, args=(name, load_core, run))
    with FORK.Pool(2) as pool:
        idle = quiet_client(pool, quiet_port, IDLE_SECONDS)
        generator.start()
        deadline = time.monotonic() + SETUP_SECONDS
        while not run.started.wait(0.1) and generator.is_alive() and time.monotonic() < deadline:
            pass
        try:
            loaded = quiet_client(pool, quiet_port, seconds)
            if not (run.started.is_set() and generator.is_alive()):
                sys.exit("the load failed")
        finally:
            generator.kill()
    print(json.dumps({"idle": idle, "loaded": loaded, "done": run.done.value}))


if __name__ == "__main__":
    main()

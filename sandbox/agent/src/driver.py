"""Runs the code of each `run_python` call in one shared namespace.

The agent (python.rs), which serves the host's calls inside the sandbox, is at the other end of standard input, which is
a socket. A request is two 64-bit lengths, of the code and of the longest text to return, and then the code. The reply
is one byte once the code can be interrupted, and then the value and the traceback, each with its length in front.
"""

# This file's job is to run arbitrary code, and to survive whatever that code raises.
# ruff: noqa: BLE001, S102, S112

import sys

# A file in the home must not shadow one of the modules below.
search_path, sys.path = sys.path, [entry for entry in sys.path if entry]

import ast
import collections.abc
import importlib
import importlib.machinery
import linecache
import os
import signal
import site
import traceback
import types


class UserPackages:
    """Finds what pip has installed in the home since the interpreter started.

    Python puts the user's site-packages on its path only if that exists at the start, and reads .pth files only then.
    """

    def __init__(self) -> None:
        self.modified = self.last_modified()

    @staticmethod
    def last_modified() -> "int | None":
        try:
            return os.stat(site.getusersitepackages()).st_mtime_ns if site.ENABLE_USER_SITE else None
        except OSError:
            return None

    def refresh(self) -> bool:
        """Returns whether anything has been installed since the last check."""
        before, self.modified = self.modified, self.last_modified()
        if self.modified in (None, before):
            return False
        directory = site.getusersitepackages()
        if directory not in sys.path:
            # As at the start, it comes before the system's packages and after a virtual environment's.
            system = site.getsitepackages([sys.base_prefix])
            sys.path.insert(next((n for n, entry in enumerate(sys.path) if entry in system), len(sys.path)), directory)
        site.addsitedir(directory)
        importlib.invalidate_caches()
        return True

    def find_spec(
        self, name: str, path: "collections.abc.Sequence[str] | None" = None, _: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        """Runs as the last finder, for code that installs a package and imports it in one call."""
        return importlib.machinery.PathFinder.find_spec(name, path) if self.refresh() else None


def evaluate(source: str, name: str, variables: "dict[str, object]") -> "str | None":
    """Runs `source`, and returns the repr of its last statement if that is an expression with a value."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = ast.parse(source, name)
    last = module.body[-1] if module.body else None
    if not isinstance(last, ast.Expr):
        exec(compile(module, name, "exec"), variables)
        return None
    module.body.pop()
    statements = compile(module, name, "exec")
    expression = compile(ast.Expression(last.value), name, "eval")
    exec(statements, variables)
    value = eval(expression, variables)
    return None if value is None else repr(value)


def format_traceback(error: BaseException) -> str:
    """Formats the traceback, starting at the first frame of the caller's own code."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<call "):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def encode(text: "str | None", max_bytes: int) -> bytes:
    """Returns the full length of `text`, or -1 for None, followed by its first `max_bytes` bytes."""
    data = (text or "").encode(errors="backslashreplace")
    return (-1 if text is None else len(data)).to_bytes(8, "big", signed=True) + data[:max_bytes]


def ignore(*_: object) -> None:
    """Ignores a signal. Unlike SIG_IGN, this is not inherited by a program that a thread starts between calls."""


def flush() -> None:
    """Flushes the standard streams, which the code may have closed or replaced with buffered ones."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


def serve() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(0), "wb")
    # With /dev/null as standard input, input() fails at once instead of waiting for ever.
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    # pickle and multiprocessing look for the code's own classes in this module.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path = search_path
    sys.argv = [""]
    packages = UserPackages()
    sys.meta_path.append(packages)

    pid = os.getpid()
    number = 0
    while sizes := requests.read(16):
        source = requests.read(int.from_bytes(sizes[:8], "big")).decode()
        max_bytes = int.from_bytes(sizes[8:], "big")
        number += 1
        value = trace = None
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.write(replies.fileno(), b"!")
                packages.refresh()
                value = evaluate(source, f"<call {number}>", vars(main))
            finally:
                signal.signal(signal.SIGINT, ignore)
        except BaseException as error:
            signal.signal(signal.SIGINT, ignore)
            trace = format_traceback(error)
        flush()
        # If the code forked, the child must not reply too.
        if os.getpid() != pid:
            os._exit(0 if trace is None else 1)
        replies.write(encode(value, max_bytes) + encode(trace, max_bytes))
        replies.flush()


serve()

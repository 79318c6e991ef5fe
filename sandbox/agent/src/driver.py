"""Runs each call's code in one namespace. The agent, python.rs, is at the other end of standard input."""

# Running any code, and outliving whatever it raises, is this file's job.
# ruff: noqa: BLE001, S102, S112

import sys

# A file in the home that is named like one of these must not take its place.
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
        """Says whether anything has been installed since the last look."""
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
        """The last finder to be asked, for code that installs a package and imports it in one call."""
        return importlib.machinery.PathFinder.find_spec(name, path) if self.refresh() else None


def evaluate(source: str, name: str, variables: "dict[str, object]") -> "str | None":
    """The repr of the last statement, if that is an expression with a value."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = ast.parse(source, name)
    last = module.body[-1] if module.body else None
    if not isinstance(last, ast.Expr):
        exec(compile(module, name, "exec"), variables)
        return None
    module.body.pop()
    statements, expression = compile(module, name, "exec"), compile(ast.Expression(last.value), name, "eval")
    exec(statements, variables)
    value = eval(expression, variables)
    return None if value is None else repr(value)


def describe(error: BaseException) -> str:
    """The traceback, from the first frame that is the caller's own."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<call "):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def encode(text: "str | None", most: int) -> bytes:
    data = (text or "").encode(errors="backslashreplace")
    return (-1 if text is None else len(data)).to_bytes(8, "big", signed=True) + data[:most]


def ignore(*_: object) -> None:
    """Unlike SIG_IGN, this is not inherited by a program that a thread starts between calls."""


def flush() -> None:
    """The code may have put buffered streams in place of the unbuffered ones, or closed them."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


def serve() -> None:
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    # input() then fails at once, where it would otherwise wait for ever.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # pickle and multiprocessing look for the code's own classes in this module.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path, sys.argv = search_path, [""]
    packages = UserPackages()
    sys.meta_path.append(packages)
    pid, number = os.getpid(), 0
    while sizes := calls.read(16):
        source = calls.read(int.from_bytes(sizes[:8], "big")).decode()
        most, number = int.from_bytes(sizes[8:], "big"), number + 1
        value = trace = None
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.write(answers.fileno(), b"!")
                packages.refresh()
                value = evaluate(source, f"<call {number}>", vars(main))
            finally:
                signal.signal(signal.SIGINT, ignore)
        except BaseException as error:
            signal.signal(signal.SIGINT, ignore)
            trace = describe(error)
        flush()
        # The code forked, and this is its child.
        if os.getpid() != pid:
            os._exit(0 if trace is None else 1)
        answers.write(encode(value, most) + encode(trace, most))
        answers.flush()


serve()

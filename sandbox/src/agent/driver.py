"""Runs each call's code in one namespace. The agent, python.rs, is at the other end of standard input."""

# Running any code, and outliving whatever it raises, is this file's job.
# ruff: noqa: BLE001, S102, S112

import sys

# A file in the home that is named like one of these must not take its place.
search_path, sys.path = sys.path, [entry for entry in sys.path if entry]

import ast
import linecache
import os
import signal
import traceback
import types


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
    pid, number = os.getpid(), 0
    while sizes := calls.read(16):
        source = calls.read(int.from_bytes(sizes[:8], "big")).decode()
        most, number = int.from_bytes(sizes[8:], "big"), number + 1
        value = trace = None
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.write(answers.fileno(), b"!")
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

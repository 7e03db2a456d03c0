"""`gen run` in a process of its own, with something going wrong in it."""

import multiprocessing
import os
import resource
import sys
from signal import SIGINT, default_int_handler
from signal import signal as set_handler

from sparsegen.cli.app import app

# Forked from a server that has imported torch, each process starts at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["sparsegen.runtime.parallel.replicas.pool", "sparsegen.runtime.io.running"]
)


def run_apart(arguments, log, **fault):
    """The exit status; -9 after SIGKILL. `log` gets standard error."""
    process = CONTEXT.Process(target=_main, args=(list(map(str, arguments)), log), kwargs=fault)
    process.start()
    process.join()
    return process.exitcode


def _main(arguments, log, signal=None, at_call=0, of=None, after="run_file", most_bytes=None):
    """Raises `signal` at the `at_call`th call of the function named `of`, or of any function.

    Calls are counted from the first of the function named `after`.
    """
    import torch

    def count(frame, event, function):
        nonlocal at_call
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        if event in ("call", "c_call") and of in (None, name):
            at_call -= 1
            if at_call == 0:
                os.kill(os.getpid(), signal)

    def start_counting(frame, event, _):
        if frame.f_code.co_name == after:
            sys.setprofile(count)

    set_handler(SIGINT, default_int_handler)  # a shell's background job ignores it
    torch.set_num_threads(1)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    if signal:
        sys.setprofile(start_counting)
    with open(log, "w") as sys.stderr:
        app(["run", *arguments])

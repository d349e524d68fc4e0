"""Each type in a process of its own, so that a hang or a segfault costs only that type."""

import contextlib
import multiprocessing
import os
import signal
from multiprocessing.connection import wait

import torch
import transformers

import megac.api  # noqa: F401  imported once, before the forks
from tests.sweep.verdict import CRASHED, Verdict, judge

TIME_LIMIT = 120  # seconds for one type


def sweep(model_types, jobs=1, time_limit=TIME_LIMIT, ranks=1):
    """Yields each type and its verdict, as they finish."""
    context, waiting, running = multiprocessing.get_context("fork"), list(model_types), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            model_type, (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(model_type, sender, time_limit, ranks), daemon=True)
            process.start()
            sender.close()
            running[receiver] = model_type, process
        for receiver in wait(list(running)):
            model_type, process = running.pop(receiver)
            yield model_type, _result(receiver, process, time_limit)


def _work(model_type, sender, time_limit, ranks):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends the process even inside native code
    signal.alarm(time_limit)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        sender.send(judge(model_type, ranks))


def _result(receiver, process, time_limit):
    with receiver, contextlib.suppress(EOFError):
        return receiver.recv()
    process.join()
    if process.exitcode == -signal.SIGALRM:
        return Verdict(CRASHED, f"no result in {time_limit} s")
    return Verdict(CRASHED, f"its process ended with code {process.exitcode}")

"""Work in a process of its own."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest

import megac
from megac.ir.target import target_named
from megac.tuning.processes import in_own_process


def test_the_process_has_ended_when_its_result_comes():
    process = in_own_process(os.getpid)
    assert process != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def leave_a_worker_busy():
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    pool.submit(int).result(), pool.submit(time.sleep, 60)
    return time.time()


def test_it_does_not_wait_for_work_that_was_left_running():
    answered = in_own_process(leave_a_worker_busy)
    assert time.time() - answered < 8


def test_an_error_keeps_its_type_and_message():
    with pytest.raises(megac.InputError, match="There is no target 'abacus'"):
        in_own_process(partial(target_named, "abacus"))


def test_a_process_that_dies_is_an_error_and_no_hang():
    with pytest.raises(megac.DeviceError, match="ended with status 3"):
        in_own_process(partial(os._exit, 3))

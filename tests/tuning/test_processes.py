"""Work in a process of its own."""

import os
from functools import partial

import pytest

import megac
from megac.ir.target import target_named
from megac.tuning.processes import in_own_process


def test_the_process_has_ended_when_its_result_comes():
    process = in_own_process(os.getpid)
    assert process != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_an_error_keeps_its_type_and_message():
    with pytest.raises(megac.InputError, match="There is no target 'abacus'"):
        in_own_process(partial(target_named, "abacus"))


def test_a_process_that_dies_is_an_error_and_no_hang():
    with pytest.raises(megac.DeviceError, match="ended with status 3"):
        in_own_process(partial(os._exit, 3))

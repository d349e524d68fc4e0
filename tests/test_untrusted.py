"""Files and names come from outside."""

import json
import random
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

import megac
from megac.codegen import cache, nvrtc, source
from megac.compiler import stored
from megac.ir import serial
from megac.ir.target import TARGETS
from megac.validator.certify import certify
from tests import real, tiny
from tests.validator.build import edit

EMPTY = 'extern "C" __global__ void empty() {}'


def places(data):
    for key, value in list(data.items() if isinstance(data, dict) else enumerate(data)):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.slow
def test_any_one_edit_is_refused_clearly_or_gives_a_kernel():
    text, chance, refused = serial.dumps(tiny.lowered("neox", sms=2).schedule), random.Random(0), 0
    values = [0, -1, 1, 2, 7, 2**31, 2**39, 10**30, 0.5, float("nan"), True, None, "", "x", [], {}, [[]], [1, 2]]
    for _ in range(1200):
        data = json.loads(text)
        holder, key = chance.choice(list(places(data)))
        holder[key] = chance.choice([value for value in values if type(value) is type(holder[key])] * 9 + values)
        refused += 1
        with suppress(megac.InputError, megac.UnsafeScheduleError):
            assert "megac_decode" in source.render(certify(serial.loads(json.dumps(data))))
            refused -= 1
    assert refused > 900


def test_deep_nesting():
    text = serial.dumps(tiny.lowered("neox", sms=2).schedule)
    for depth in (150, 100_000):
        nested = '{"kind":"total","args":[' * depth + '{"kind":"dot","matrix":0}' + "]}" * depth
        with pytest.raises(megac.InputError, match=r"nested more than|not valid JSON"):
            serial.loads(text.replace('{"kind":"dot","matrix":0}', nested, 1))


def test_edited_arithmetic_is_safe_and_still_refused(tmp_path):
    lowered = tiny.lowered("llama", sms=4)
    edited = certify(edit(lowered.schedule, "stages.1.phases.1.ops.0.shape.scale", 1.0)).schedule
    (tmp_path / "schedule.json").write_text(serial.dumps(edited))
    with pytest.raises(megac.InputError, match="ops are not this model's"):
        megac.compile(lowered.model, schedule=tmp_path)


def test_a_schedule_for_a_larger_gpu():
    with pytest.raises(megac.InputError, match=r"for 132 SMs of h100.*h100-pcie has 114"):
        stored.check_fits(tiny.lowered("llama").schedule, TARGETS["h100-pcie"])


def test_names_never_become_code():
    hostile = 'x\\\n#error injected */ "{{ 7 * 7 }}\r'
    schedule = tiny.lowered("llama", sms=4).schedule
    text = serial.dumps(schedule)
    for name in ("model.layers", "lm_head", "phase1", "weight1", "table0"):
        text = text.replace(f'"{name}', json.dumps(hostile + name)[:-1])
    renamed = serial.loads(text)
    renamed = replace(renamed, target=replace(renamed.target, name=hostile))
    plain, kernel = source.render(certify(schedule)).split("\n"), source.render(certify(renamed)).split("\n")
    changed = [new for old, new in zip(plain, kernel, strict=True) if old != new]
    assert changed and all(line.startswith("// ") and not set(line) & set('\\\r"#{') for line in changed)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAC_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["kernel.cubin", "entry.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"[]", lambda data: data.replace(b"e", b"a")])
def test_a_damaged_cache_entry_is_rebuilt(folder, name, damage, monkeypatch):
    good = cache.build(EMPTY, 90).cubin
    (path,) = folder.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.build(EMPTY, 90).cubin == good
    monkeypatch.delattr(nvrtc, "compile_source")
    assert cache.build(EMPTY, 90).cubin == good


def builder(setup=""):
    script = f"from megac.codegen import cache, nvrtc\n{setup}\nprint(cache.build({EMPTY!r}, 90).cubin.hex())"
    return subprocess.Popen([sys.executable, "-c", script], cwd=real.ROOT, stdout=subprocess.PIPE, text=True)


def test_concurrent_compiles_build_once(folder):
    slow = "import time; real = nvrtc.compile_source; "
    slow += "nvrtc.compile_source = lambda *a: (print('compiled'), time.sleep(1), real(*a))[2]"
    printed = [process.communicate()[0].split() for process in [builder(slow) for _ in range(4)]]
    assert sum(words.count("compiled") for words in printed) == 1
    assert {words[-1] for words in printed} == {cache.build(EMPTY, 90).cubin.hex()}


@pytest.mark.parametrize("name", ["kernel.cu.", "kernel.cubin", "entry.json"])
def test_a_kill_in_mid_write_leaves_the_cache_sound(folder, name):
    setup = f"""
import os, pathlib
whole = pathlib.Path.write_bytes
def half(path, data):
    whole(path, data[: len(data) // 2] if path.name.startswith({name!r}) else data)
    if path.name.startswith({name!r}):
        os.kill(os.getpid(), 9)
pathlib.Path.write_bytes = half
"""
    killed = builder(setup)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert cache.build(EMPTY, 90).cubin == nvrtc.compile_source(EMPTY, 90).cubin

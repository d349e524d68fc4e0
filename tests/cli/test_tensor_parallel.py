"""The commands with --tensor-parallel. Those that start ranks run as processes, as they do for a user."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megac.errors import DeviceError
from megac.runtime.group import OVERLAP
from tests import real
from tests.ranks.threads import on_each, team
from tests.serve.servers import as_a_process, smollm2_tokenizer
from tests.serve.test_models import talker as wordy
from tests.waiting import until

LARGE = real.SHAPES.parent / "larger" / "llama-3.1-70b"
ENVIRONMENT = {OVERLAP: "1"}


def run(*args, text=None):
    command = [sys.executable, "-m", "megac", *map(str, args), "--tensor-parallel", "2"]
    options = dict(cwd=real.ROOT, capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=600)
    done = subprocess.run(command, input=text, **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def test_chat_has_the_replies_of_one_device_and_goes_on_after_a_stop(megac, talker, pipe, device):
    flags = "--device", device, "--max-new-tokens", 40
    whole = json.loads(megac("generate", talker, "-p", "Hello", "--json", *flags)[1])["text"]
    flags += "--stop", next(character for character in whole[3:] if character.isalnum())
    pipe(b"Hello\nAgain\n")
    status, expected = megac("chat", talker, *flags)
    assert not status and run("chat", talker, *flags, text="Hello\nAgain\n") == expected


@pytest.mark.slow
def test_generate_samples_as_one_device_does(megac, talker, device):
    flags = "generate", talker, "-p", "Hello", "-q", "--device", device, "--temperature", 2, "--seed", 5
    assert run(*flags, "--max-new-tokens", 9) == megac(*flags, "--max-new-tokens", 9)[1]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--quantize", "int8"), ("--random-weights", "--drafter", "ngram")])
def test_verify(talker, flags, device):
    parity = json.loads(run("verify", talker, "--new-tokens", 3, "--json", "--device", device, *flags))
    assert parity["holds"] and parity["positions"] == 15 and ("quantising" in parity) == ("int8" in flags)


@pytest.mark.gpu
def test_bench(folder):
    result = json.loads(run("bench", folder, "--brief", "--context", 16, "--json"))
    assert result["ranks"] == 2 and result["parity"]["holds"] and result["ms_per_token"]["megac"] > 0


def followers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["drained", "a follower dies", "the first dies"])
def test_serve(tmp_path, ending):
    wordy().save_pretrained(tmp_path)
    smollm2_tokenizer().save_pretrained(tmp_path)
    flags = "--device", "cpu", "--precision", "exact", "--tensor-parallel", 2
    with as_a_process(tmp_path, *flags) as client:
        (follower,) = followers_of(client.process)
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": {"a": 1}}}}
        assert json.loads(client.chat(response_format=schema).choices[0].message.content) == {"a": 1}
        if ending == "a follower dies":
            os.kill(follower, signal.SIGKILL)
            assert client.post().status_code >= 500
            assert client.process.wait(30) == 1 and "lost another rank" in client.process.stderr.read()
        elif ending == "drained":
            client.process.send_signal(signal.SIGTERM)
            assert client.process.wait(30) == 0 and client.process.stderr.read() == ""
    status = Path(f"/proc/{follower}/status")
    until(lambda: not status.exists() or "zombie" in status.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "the first dies", "a follower dies"])
def test_nothing_is_left_waiting_after_a_signal_while_a_follower_starts(folder, ending):
    command = [sys.executable, "-m", "megac", "verify", folder, "--device", "cpu", "--tensor-parallel", "2"]
    options = dict(cwd=real.ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as first:
        until(lambda: followers_of(first))
        time.sleep(0.5)
        if ending == "Ctrl-C":
            os.killpg(first.pid, signal.SIGINT)
        else:
            os.kill(first.pid if ending == "the first dies" else followers_of(first)[0], signal.SIGKILL)
        errors = first.communicate(timeout=60)[1]  # The follower holds that pipe too.
    assert first.returncode and "Traceback" not in errors
    assert ("rank 1 ended as it started" in errors) == (ending == "a follower dies")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_70b_shape_is_certified_from_its_config_within_two_minutes(megac, tmp_path, ranks):
    start = time.perf_counter()
    status, printed = megac("compile", LARGE, "--tensor-parallel", ranks, "-o", tmp_path, "--json")
    seconds, report = time.perf_counter() - start, json.loads(printed)
    assert not status and seconds < 120 and report["safe"] and report["fits"] and report["exchanges"] == 162
    assert report["bytes_per_token"] * ranks == pytest.approx(139e9, rel=1e-3) and report["spilled_bytes"] == 0
    assert megac("validate", tmp_path)[1].endswith(f"on {ranks} ranks\n")


def test_flags_that_cannot_work_are_refused_before_any_rank_starts(megac, folder, monkeypatch):
    two = "--tensor-parallel", 2
    assert "CUDA_VISIBLE_DEVICES" in megac("verify", folder, *two, "--device", "cuda:1")[0]
    assert "neither a folder" in megac("verify", folder / "missing", *two, "--device", "cpu")[0]
    assert "Leave out --serve" in megac("bench", folder, *two, "--serve")[0]
    assert megac("verify", folder, "--tensor-parallel", 9)[0] == 2
    monkeypatch.delenv(OVERLAP, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert "needs 2 GPUs, and torch sees 1" in megac("verify", folder, *two, "--device", "cuda")[0]


@pytest.mark.parametrize(
    ("indices", "names", "peers", "message"),
    [
        ((0, 0), "AA", True, "2 ranks have 1 GPUs between them"),
        ((0, 1), "AB", True, "GPUs of one kind"),
        ((0, 1), "AA", False, "has no peer access"),
    ],
)
def test_gpus_that_cannot_work_together(monkeypatch, indices, names, peers, message):
    monkeypatch.delenv(OVERLAP, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: names[device.index])
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: peers)
    with pytest.raises(DeviceError, match=message):
        on_each(team(2), lambda rank, index: rank.check_devices(torch.device("cuda", index)), indices)

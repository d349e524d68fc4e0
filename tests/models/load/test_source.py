"""The hub's options reach every file. The hub here is a server on this machine that holds one private model."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch

import megac
from megac.models import load
from tests import real, tiny
from tests.models.load.folders import edit_json, save_tokenizer, saved, to_fp8

COMMIT, TOKEN = "c0ffee".ljust(40, "0"), "hf_secret"

CLIENT = f"""
import sys, megac
from megac.models import load

options = dict(revision="v2", token={TOKEN!r}, cache_dir=sys.argv[1])
for subfolder in ("sharded", "fp8"):
    model = megac.compile("me/tiny", device="cpu", subfolder=subfolder, **options)
    print(model.generation_config.repetition_penalty)
print(load.load_tokenizer(load.Source("me/tiny", subfolder="sharded", **options))("b").input_ids)
for change in (dict(revision="v3"), dict(token="hf_other", cache_dir=sys.argv[1] + "2")):
    try:
        megac.compile("me/tiny", subfolder="fp8", **options | change)
    except megac.InputError as error:
        print(error)
"""


def hub_of(repository):
    files = {path.relative_to(repository).as_posix(): path.read_bytes() for path in repository.glob("*/*")}
    tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            words = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/", 5)
            kind, revision, file = [*words[3:], "", "", ""][:3]
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            if revision not in ("v2", COMMIT):
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            if kind == "resolve" and file in files:
                return self.answer(200, files[file], {"ETag": tags[file]})
            if kind == "revision":
                info = dict(id="me/tiny", sha=COMMIT, siblings=[dict(rfilename=name) for name in files])
                return self.answer(200, json.dumps(info).encode(), {})
            if kind == "tree" and not file:
                tree = [dict(type="file", path=name, size=len(files[name]), oid=tags[name]) for name in files]
                return self.answer(200, json.dumps(tree).encode(), {})
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_a_private_revision_is_fetched_and_then_serves_offline(tmp_path):
    sharded, fp8, cache = tmp_path / "hub/sharded", tmp_path / "hub/fp8", tmp_path / "cache"
    original = tiny.build("llama", num_hidden_layers=1)
    original.save_pretrained(sharded, max_shard_size="80KB")
    save_tokenizer(sharded, "a", "b")
    saved(fp8)
    to_fp8(fp8, ".*_proj$")
    edit_json(sharded / "generation_config.json", repetition_penalty=1.5)
    edit_json(fp8 / "generation_config.json", repetition_penalty=1.25)
    with hub_of(tmp_path / "hub") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(tmp_path / "home"))
        environment = os.environ | hub | dict(HF_HUB_OFFLINE="0", no_proxy="127.0.0.1")
        command = [sys.executable, "-c", CLIENT, cache]
        done = subprocess.run(command, cwd=real.ROOT, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    *values, revision, private = done.stdout.splitlines()
    assert values == ["1.5", "1.25", "[2]"] and not list(tmp_path.glob("home/hub/models*"))
    assert "has no revision v3" in revision and "if the model is private" in private

    offline = dict(revision="v2", cache_dir=cache, local_files_only=True)
    model = megac.compile("me/tiny", device="cpu", subfolder="sharded", **offline)
    assert torch.equal(model.lm_head.weight, original.lm_head.weight)
    with pytest.raises(megac.InputError, match=r"me/tiny@v2 .*local_files_only"):
        megac.compile("me/tiny", **offline)
    marked = next(cache.glob("*/snapshots/*/sharded/tokenizer_config.json"))
    marked.write_text(marked.read_text(), "utf-8-sig")
    with pytest.raises(megac.InputError, match=r"cannot read the tokenizer_config\.json"):
        load.load_tokenizer(load.Source("me/tiny", subfolder="sharded", **offline))


def test_a_subfolder_of_a_folder(tmp_path):
    original = saved(tmp_path / "step-9")
    save_tokenizer(tmp_path / "step-9", "a")
    source = load.Source(tmp_path, subfolder="step-9")
    assert torch.equal(load.load_pretrained(source, None).lm_head.weight, original.lm_head.weight)
    assert load.load_tokenizer(source)("a").input_ids == [1]
    with pytest.raises(megac.InputError, match=r"step-1 has no config\.json"):
        megac.compile(tmp_path, subfolder="step-1")


def test_the_token_is_never_shown_or_stored(tmp_path):
    saved(tmp_path)
    source = load.Source(tmp_path, token=TOKEN)
    assert TOKEN not in f"{source} {source!r}"
    assert TOKEN.encode() not in pickle.dumps((source, megac.compile(tmp_path, token=TOKEN, device="cpu")))
    with pytest.raises(megac.InputError, match="bad header <token>"), load.loading(source, "config"):
        raise ValueError(f"bad header {TOKEN}")


@pytest.mark.parametrize(
    "option", [dict(revision="v2"), dict(token="x"), dict(subfolder="a"), dict(cache_dir="a"), dict(local_files_only=1)]
)
def test_an_option_needs_a_name_and_its_own_type(option):
    with pytest.raises(megac.InputError, match=f"`{str(*option)}` .* loaded already"):
        megac.compile(tiny.model("llama"), **option)
    with pytest.raises(megac.InputError, match=f"{str(*option)} must be"):
        megac.compile("me/tiny", **dict.fromkeys(option, 1.5))

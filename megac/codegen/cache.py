"""The compile cache: a folder for each kernel, named by the hash of its source, options and compiler."""

import hashlib
import json
import logging
import os
import sys
from pathlib import Path

from filelock import FileLock

from megac.codegen import nvrtc

VERSION = 1

log = logging.getLogger("megac")


def cache_dir() -> Path:
    if chosen := os.environ.get("MEGAC_CACHE_DIR"):
        return Path(chosen).expanduser()
    usual = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(usual or Path.home() / ".cache") / "megac"


def build(source: str, arch: int) -> nvrtc.Compiled:
    """Compile, or take the earlier result. A damaged entry is rebuilt."""
    compiler = nvrtc.compiler_for(arch)
    key = _digest(json.dumps([VERSION, source, nvrtc.options(arch), compiler.version, compiler.file_bytes]).encode())
    folder = cache_dir() / key[:32]
    compiled = _read(folder, key)
    if compiled:
        return compiled
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            compiled = _read(folder, key)
            if not compiled:
                compiled = nvrtc.compile_source(source, arch)
                entry = {"version": VERSION, "key": key, "digest": _seal(compiled), "log": compiled.log}
                write_whole(folder / "kernel.cu", source.encode())
                write_whole(folder / "kernel.cubin", compiled.cubin)
                write_whole(folder / "entry.json", json.dumps(entry).encode())
    except OSError as error:
        log.warning("megac cannot use its cache in %s (%s). Set MEGAC_CACHE_DIR.", cache_dir(), error.strerror)
    return compiled or nvrtc.compile_source(source, arch)


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(folder: Path, key: str) -> nvrtc.Compiled | None:
    try:
        entry, cubin = json.loads((folder / "entry.json").read_bytes()), (folder / "kernel.cubin").read_bytes()
        compiled = nvrtc.Compiled(cubin, str(entry["log"]))
        return (
            compiled if (entry["version"], entry["key"], entry["digest"]) == (VERSION, key, _seal(compiled)) else None
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _seal(compiled: nvrtc.Compiled) -> str:
    return _digest(compiled.cubin + compiled.log.encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

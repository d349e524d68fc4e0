"""A checkpoint's JSON files, read strictly; and copies of them that transformers can read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from megac.errors import InputError
from megac.models.load import limits


def read_json(path: Path, most_mib: int = limits.CONFIG_MIB, way_out: str = "Correct it.") -> dict[str, Any]:
    if path.stat().st_size > most_mib << 20:
        raise InputError(f"{path} is larger than {most_mib} MiB, the limit for such a file. {way_out}")
    try:
        data = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({_fault(error)}). {way_out}") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {limits.NESTING} deep. {way_out}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). {way_out}") from None
    if not isinstance(data, dict):
        raise InputError(f'{path} is not a JSON object: it must begin with "{{". {way_out}')
    return data


def _fault(error: json.JSONDecodeError) -> str:
    """Before Python 3.13, the parser blames a trailing comma on the bracket after it."""
    before, found = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    if before.endswith(",") and found in ("}", "]"):
        return f'line {len(before.splitlines())}: a comma before "{found}"'
    return f"line {error.lineno}, column {error.colno}: {error.msg}"


@contextmanager
def staged(files: dict[str, dict[str, Any]]) -> Iterator[Path]:
    """A temporary folder with these files in ASCII. transformers refuses or ignores a file with a byte order mark."""
    with TemporaryDirectory(prefix="megac-") as folder:
        for name, data in files.items():
            Path(folder, name).write_text(json.dumps(data))
        yield Path(folder)

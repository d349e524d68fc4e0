"""Load a checkpoint's tokenizer."""

import codecs
import json
import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_DIR, CONFIG_NAME

from megac.errors import InputError
from megac.models.load import limits
from megac.models.load.configs import read_settings
from megac.models.load.failures import loading
from megac.models.load.files import read_json, staged
from megac.models.load.source import Source

_JSON_FILES = ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".spm", ".codes", ".tokenizer")


def has_tokenizer(source: Source) -> bool:
    with loading(source, "tokenizer"):
        return any(map(source.file, ("tokenizer_config.json", "tokenizer.json")))


def read_tokenizer(source: Source, model: Source) -> PreTrainedTokenizerBase:
    """`model` has the config, which may decide the tokenizer's class."""
    config = read_settings(model, CONFIG_NAME)
    with loading(source, "tokenizer"):
        tokenizer = _from_folder(source, config) if os.path.isdir(source.name) else _from_hub(source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where there are no files
        raise InputError(f"{source} has no tokenizer files.")
    tokenizer.name_or_path = source.name
    return tokenizer


def _from_folder(source: Source, config: dict | None) -> PreTrainedTokenizerBase:
    """An editor may have saved any of the files with a byte order mark, so transformers reads clean copies."""
    files = {name: read_json(path, limits.TABLE_MIB) for name in _JSON_FILES if (path := source.file(name))}
    folder = Path(source.name, source.subfolder)
    with staged(files | ({CONFIG_NAME: config} if config else {})) as copies:
        for path in (*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*")):
            copy = copies / path.relative_to(folder)
            wanted = path.suffix in _SUFFIXES and path.is_file() and path.stat().st_size <= limits.TABLE_MIB << 20
            if wanted and not copy.exists():
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        return AutoTokenizer.from_pretrained(copies, trust_remote_code=False)


def _from_hub(source: Source) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(source.name, trust_remote_code=False, **source.options)
    except (json.JSONDecodeError, UnicodeDecodeError):
        for path in filter(None, map(source.file, (*_JSON_FILES, CONFIG_NAME))):  # The error names no file.
            try:
                json.loads(path.read_text("utf-8"))
            except ValueError as error:
                raise InputError(
                    f"transformers cannot read the {path.name} of {source} ({error}). "
                    "Download the model with `hf download --local-dir`, and give that folder."
                ) from None
        raise

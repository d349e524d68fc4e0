"""Turn what transformers and the hub raise during a load into megac's errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub import errors as hub

from megac.errors import InputError, MegacError
from megac.models.load.source import Name, Source, source_of

LOADING = threading.RLock()  # transformers sets torch's default dtype and device while it builds a model


@contextmanager
def loading(name: Name, part: str) -> Iterator[None]:
    try:
        with LOADING:
            yield
    except (MegacError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(_explain(source_of(name), part, error)) from error


def _explain(source: Source, part: str, error: BaseException) -> str:
    name = source.name
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, hub.GatedRepoError):
            return f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        if isinstance(cause, hub.RepositoryNotFoundError | hub.HFValidationError):
            return (
                f"{name} is neither a folder nor a model on the hub. "
                "Check the name, and run `hf auth login` if the model is private."
            )
        if isinstance(cause, hub.RevisionNotFoundError):
            return f"{name} has no revision {source.revision}. Give one of its branches, tags or commits."
        if isinstance(cause, hub.LocalEntryNotFoundError) and source.local_files_only:
            return f"{source} is not a folder, and the cache lacks its {part}. Leave `local_files_only` out once."
        if isinstance(cause, hub.LocalEntryNotFoundError):
            return f"{source} is not a folder and is not downloaded, and the hub cannot be reached or refused it."
        cause = cause.__cause__ or cause.__context__
    text = " ".join(str(error).split())
    if isinstance(source.token, str) and source.token.strip():  # An HTTP client quotes a header that it rejects.
        text = text.replace(source.token.strip(), "<token>")
    return f"Cannot load the {part} of {source}: {type(error).__name__}: {text:.400}"

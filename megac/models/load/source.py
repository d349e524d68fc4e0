"""Where a model's files are: a folder or a hub id, and the hub's options."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, has_file

from megac.errors import InputError


@dataclass(frozen=True)
class Source:
    """The options mean what they do in `from_pretrained`. The token is never printed or pickled."""

    name: str | os.PathLike[str]
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str = ""
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        for option, kind, wanted in (
            ("revision", str | None, "a branch, a tag or a commit, as a string"),
            ("token", str | bool | None, "a string, or False for none"),
            ("subfolder", str | os.PathLike | None, "a string"),
            ("cache_dir", str | os.PathLike | None, "a path"),
            ("local_files_only", int | None, "True or False"),
        ):
            if not isinstance(value := getattr(self, option), kind):
                raise InputError(f"{option} must be {wanted}, not {type(value).__name__}.")
        object.__setattr__(self, "name", os.fspath(self.name))
        object.__setattr__(self, "subfolder", os.fspath(self.subfolder or ""))

    def __str__(self) -> str:
        where = os.path.join(self.name, self.subfolder) if self.subfolder else str(self.name)
        return f"{where}@{self.revision}" if self.revision else where

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"token": None}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for transformers' loaders."""
        return {option: value for option, value in vars(self).items() if option != "name"}

    def file(self, name: str) -> Path | None:
        """The file's place on this machine, fetched if need be; or None if the model has no such file."""
        lenient = dict(_raise_exceptions_for_missing_entries=False, _raise_exceptions_for_gated_repo=False)
        found = cached_file(self.name, name, **lenient, **self.options)
        return Path(found) if found else None

    def has(self, name: str) -> bool:
        """This fetches nothing."""
        options = self.options
        return has_file(self.name, Path(options.pop("subfolder"), name).as_posix(), **options)

    def check_reachable(self, name: str) -> None:
        """A file also seems absent if the hub is gated or out of reach. This raises the hub's error in that case."""
        if not os.path.isdir(self.name):
            cached_file(self.name, name, **self.options)


Name = str | os.PathLike[str] | Source


def source_of(name: Name) -> Source:
    return name if isinstance(name, Source) else Source(name)


def locate(model: object, options: dict[str, Any]) -> Source | None:
    """The source of a model that is given by name. A loaded model has none, and takes none of the hub's options."""
    defaults = Source("").options
    given = {option: value for option, value in options.items() if value not in (None, defaults[option])}
    if isinstance(model, str | os.PathLike | Source):
        return replace(source_of(model), **given)
    if given:
        raise InputError(
            f"`{next(iter(given))}` says where to find a model, and this one is loaded already. "
            "Leave it out, or give the hub id."
        )
    return None

"""Run a call's stopping criteria on the host, while the kernel has the GPU.

Any other work on the GPU would wait for the kernel to end. So a user's criterion gets its ids on the CPU, and is
watched. Once it turns to the GPU, the launch is ended, and from then on it gets its ids there, between launches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import MaxTimeCriteria, StopStringCriteria

_STOCK = (StopStringCriteria, MaxTimeCriteria)
_ASKS_DEVICE = [vars(torch._C.TensorBase)[name].__get__ for name in ("device", "is_cuda", "is_cpu")]
_NO_WORK = {"__get__", "__len__", "dim", "numel", "size"}


def are_users(criteria: list[Any]) -> bool:
    return any(type(criterion) not in _STOCK for criterion in criteria)


class HostCriteria:
    """`pause` must leave the model's `device` free."""

    def __init__(self, criteria: list[Any], ids: torch.Tensor, device: torch.device, pause: Callable[[], None]) -> None:
        self._criteria, self._ids, self._device, self._pause = criteria, ids.cpu(), device, pause
        self.needs_gpu: str | None = None  # the name of the first criterion that did
        for criterion in criteria:
            if type(criterion) is StopStringCriteria:  # its first call may copy its tables back from the GPU
                criterion(self._ids, None)

    def __call__(self, tokens: list[int]) -> list[bool]:
        """Takes a new token for each row, and tells which rows are done."""
        self._ids = torch.cat([self._ids, torch.tensor(tokens, device="cpu")[:, None]], 1)
        done = torch.zeros(len(tokens), dtype=torch.bool, device="cpu")
        for criterion in self._criteria:
            plain = type(criterion) in _STOCK or self._device.type == "cpu"
            verdict = criterion(self._ids, None) if plain else self._watched(criterion)
            done = done | (verdict.cpu() if isinstance(verdict, torch.Tensor) else verdict)
        return done.flatten().tolist()

    def _watched(self, criterion: Any) -> Any:
        def turn_to_gpu() -> None:
            self.needs_gpu = self.needs_gpu or getattr(criterion, "__name__", type(criterion).__name__)
            self._pause()

        watch, on_host = _Watch(self._device, turn_to_gpu), not self.needs_gpu
        try:
            ids = self._ids if on_host else self._ids.to(self._device)
            with watch:
                verdict = criterion(ids, None)
        except Exception:
            if not (on_host and watch.asked_for_device):
                raise
            turn_to_gpu()  # it may have refused ids on the CPU
            return self._watched(criterion)
        if _is_on_gpu(verdict):
            turn_to_gpu()
        return verdict


class _Watch(TorchFunctionMode):
    """Sees each torch call. A criterion may mix what it made from ids on the CPU with its own tensors on the GPU."""

    def __init__(self, device: torch.device, turn_to_gpu: Callable[[], None]) -> None:
        super().__init__()
        self._device, self._turn_to_gpu, self.asked_for_device = device, turn_to_gpu, False

    def __torch_function__(self, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.asked_for_device |= func in _ASKS_DEVICE
        if getattr(func, "__name__", None) in _NO_WORK:
            return func(*args, **kwargs)
        places = [kwargs.get("device"), *(args[1:] if func is torch.Tensor.to else ())]
        moves = func is torch.Tensor.cuda or any(map(_names_gpu, places))
        if not moves and not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            if _is_on_gpu(result := func(*args, **kwargs)):  # the default device may be the GPU
                self._turn_to_gpu()
            return result
        self._turn_to_gpu()
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), (args, kwargs))
            return func(*args, **kwargs)


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _names_gpu(value: object) -> bool:
    return type(value) is int or (isinstance(value, str | torch.device) and torch.device(value).type != "cpu")

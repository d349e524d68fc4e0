"""What the executors have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from megac.errors import DeviceError, InputError
from megac.ir import cost
from megac.ir.schedule import Schedule

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    length: int  # of the whole sequence, at most
    stops: tuple[int, ...] = ()  # a generated token among these ends the sequence
    keep_logits: bool = False


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # the prompt, then the new ones
    logits: torch.Tensor | None  # fp32; row p predicts token p + 1


class Executor(Protocol):
    def decode(self, weights: Tensors, request: Request) -> Decoded:
        """Feed the prompt and go on greedily. `weights` are the model's live parameters, by name."""


def check_request(schedule: Schedule, request: Request) -> None:
    prompt, most, size = request.prompt, schedule.max_context, schedule.vocabulary()
    if not prompt:
        raise InputError("The prompt is empty. Give at least one token.")
    if min(prompt) < 0 or max(prompt) >= size:
        place, token = next((k, token) for k, token in enumerate(prompt) if not 0 <= token < size)
        raise InputError(
            f"Token id {token} at position {place} is outside the model's vocabulary, 0 to {size - 1}. "
            "Check that the tokenizer belongs to this model."
        )
    if len(prompt) >= most:
        raise InputError(
            f"The prompt has {len(prompt)} tokens, and max_context={most} leaves no room for a new one. "
            "Shorten it, or compile with a larger max_context."
        )
    if not len(prompt) <= request.length <= most:
        raise InputError(
            f"A prompt of {len(prompt)} tokens and {request.length - len(prompt)} new ones do not fit "
            f"max_context={most}. Lower max_new_tokens, or compile with a larger max_context."
        )


def bound_weights(schedule: Schedule, weights: Tensors, device: torch.device) -> dict[str, list[torch.Tensor]]:
    """The tensors of each of the schedule's weights, pass by pass, checked to be as they were compiled."""
    for weight in schedule.weights:
        expected = weight.shape, getattr(torch, weight.dtype), device
        for name in weight.tensors:
            tensor = weights.get(name)
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != expected:
                now = "gone" if tensor is None else f"{tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
                raise InputError(
                    f"{name} was compiled as {weight.shape}, {weight.dtype}, on {device}, and is now {now}. "
                    "Compile the model again."
                )
    return {weight.name: [weights[name] for name in weight.tensors] for weight in schedule.weights}


def allocate_caches(schedule: Schedule, device: torch.device) -> dict[str, torch.Tensor]:
    what = f"a KV cache of {schedule.max_context} positions"
    with room_for(what, cost.cache_bytes(schedule), device, "Compile with a smaller max_context."):
        return {
            c.name: torch.empty(
                c.layers, 2, c.heads, c.positions, c.head_size, dtype=getattr(torch, c.dtype), device=device
            )
            for c in schedule.caches
        }


@contextmanager
def room_for(what: str, size: int, device: torch.device, advice: str) -> Iterator[None]:
    """Turn running out of memory into one clear message."""
    try:
        yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(device)
        raise DeviceError(
            f"There is too little GPU memory for {what} ({size / 1e9:.2f} GB): "
            f"{device} has {free / 1e9:.2f} of {total / 1e9:.2f} GB free. {advice}"
        ) from None
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise DeviceError(f"There is too little main memory for {what} ({size / 1e9:.2f} GB). {advice}") from None

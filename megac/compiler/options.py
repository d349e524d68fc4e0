"""Check and complete the options of `compile`."""

import os
from typing import Any, cast, get_args

import torch

from megac.errors import DeviceError, InputError
from megac.ir.graph import ITEM_BYTES
from megac.ir.schedule import Precision

UNLIMITED_CONTEXT = 1 << 21  # as far as the tracer probes a model's mask

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def parse_precision(precision: object) -> Precision:
    if precision not in get_args(Precision):
        raise InputError(f'precision must be "fast" or "exact", not {precision!r}.')
    return cast(Precision, precision)


def parse_quantize(quantize: object) -> str | None:
    if quantize not in (None, "lossless", "int8", "int4"):
        raise InputError(f'quantize must be "lossless", "int8", "int4" or None, not {quantize!r}.')
    return cast(str | None, quantize)


def parse_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if name not in ITEM_BYTES:
        raise InputError(f"dtype must be one of {', '.join(ITEM_BYTES)}, not {dtype!r}.")
    return cast(torch.dtype, getattr(torch, name))


def parse_device(device: str | int | torch.device | None) -> torch.device:
    """With no device given: the GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InputError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}.')
    if parsed.type == "cpu":
        return torch.device("cpu")
    if (parsed.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"There is no {parsed}: torch sees {torch.cuda.device_count()} GPUs. Run `megac doctor`.")
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def parse_rank_device(device: str | int | torch.device | None) -> torch.device:
    """With no device given or chosen in torch: the GPU that has the number which torchrun gives this process."""
    if device in (None, "cuda") and torch.cuda.is_available() and not torch.cuda.current_device():
        device = int(os.environ.get("LOCAL_RANK", 0))
    return parse_device(device)


def fit_context(max_context: int, positions: int) -> int:
    """A sequence's last token takes no position, so it may be one longer than the model has positions."""
    if max_context != UNLIMITED_CONTEXT and max_context > positions + 1:
        raise InputError(
            f"max_context={max_context} is above this model's {positions + 1}: there its learned positions end, or it "
            "changes its RoPE. Lower max_context, or leave it out."
        )
    return min(max_context, positions + 1)


def prompt_limit(config: Any) -> int | None:
    """The longest prompt that the model was made for. A scaled RoPE, such as YaRN, stretches what the config states."""
    config = config.get_text_config(decoder=True)
    stated, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if not stated or stated < 1:
        return None
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # layers may differ in their RoPE
    scaled = ((kind.get("factor") or 1) * (kind.get("original_max_position_embeddings") or stated) for kind in kinds)
    return int(min(max(stated, *scaled), UNLIMITED_CONTEXT))


def parse_context(max_context: object) -> int:
    if max_context is None:
        return UNLIMITED_CONTEXT
    if isinstance(max_context, bool) or not isinstance(max_context, int) or not 2 <= max_context <= UNLIMITED_CONTEXT:
        raise InputError(f"max_context must be a whole number from 2 to {UNLIMITED_CONTEXT}, not {max_context!r}.")
    return max_context

"""The methods of quantisation whose checkpoints load. To add one, write a `Method` and list it here."""

from typing import Any

from megac.errors import InputError
from megac.models.load.methods.awq import Awq
from megac.models.load.methods.base import Method, refusal
from megac.models.load.methods.compressed import CompressedTensors
from megac.models.load.methods.fp8 import Fp8
from megac.models.load.methods.gptq import Gptq
from megac.models.load.methods.mxfp4 import Mxfp4

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def method_of(settings: Any, name: str) -> Method:
    """For a config's `quantization_config`."""
    if not isinstance(settings, dict):
        method = getattr(settings, "quant_method", type(settings).__name__)
        raise refusal(
            name, f"{getattr(method, 'value', method)}, and loaded by transformers (pass its hub id or folder)"
        )
    unnamed = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else "no quant_method in its config"
    if (method := str(settings.get("quant_method") or unnamed)).lower() not in METHODS:
        raise refusal(name, f"{method:.80}")
    try:
        return METHODS[method.lower()](settings, name)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The quantization_config of {name} is damaged ({type(error).__name__}: {error}).") from None

"""The command that serves the OpenAI API."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from megac.cli import shared, terminal, text
from megac.errors import InputError
from megac.ir.graph import MatVec

_EXTRA = ("fastapi", "uvicorn", "llguidance", "prometheus_client", "PIL")
_LEAST_PACKED_BYTES = 1.5e9
_LEAST_PACKED_ARCH = (9, 0)

Quantize = Annotated[
    str | None, Option(help="lossless, int8, int4 or none. By default lossless where that is faster, and else none.")
]


def serve(
    model: shared.Model,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="MEGAC_API_KEY", help="The key that every request but /health must bear.")
    ] = None,
    name: Annotated[str | None, Option(help="What requests give as their model. By default MODEL.")] = None,
    max_queue: Annotated[int, Option(min=1, help="The most sequences that wait for a row.")] = 256,
    max_body_mib: Annotated[int, Option(min=1, help="The largest body of a request.")] = 16,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: Quantize = None,
    schedule: shared.Schedule = None,
    drafter: shared.Drafter = None,
    tensor_parallel: shared.TensorParallel = 1,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Use seeded random weights: only the config and the tokenizer are read.")
    ] = False,
) -> None:
    """Serve the OpenAI API: chat and completions, with tools, structured output and images."""
    check_extra()
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise InputError("--api-key is empty, or is not all visible ASCII, so no client could send it. Give another.")
    if quantize not in (None, "none", "lossless", "int8", "int4"):
        raise InputError(f"--quantize must be lossless, int8, int4 or none, not {quantize!r}.")
    name = text.checked(name or model, "--name")
    from megac.serve.sockets import listen, url_of

    with listen(host, port) as listener:
        terminal.progress(f"loading {model}")
        from megac.models import load
        from megac.serve import server

        recipe = shared.Recipe(
            model,
            revision,
            precision,
            device,
            dtype,
            quantize,
            schedule,
            max_context,
            random_weights,
            drafter,
            tensor_parallel,
        )
        recipe = with_default_format(recipe)
        tokenizer, processor = load.load_tokenizer(recipe.source()), _processor(recipe)
        tokenizer.chat_template = tokenizer.chat_template or getattr(processor, "chat_template", None)
        compiled = recipe.compiled()
        terminal.progress("warming up")
        server.serve(
            compiled,
            tokenizer,
            name,
            listener,
            processor=processor,
            api_key=api_key,
            max_queue=max_queue,
            max_body=max_body_mib << 20,
            on_ready=lambda: print(f"serving {terminal.visible(name)} at {url_of(listener)}", file=sys.stderr),
        )


def check_extra() -> None:
    if missing := [package for package in _EXTRA if find_spec(package) is None]:
        raise InputError(f"megac serve needs {', '.join(missing)}. Run `pip install 'megac[serve]'`.")


def with_default_format(recipe: shared.Recipe) -> shared.Recipe:
    """The recipe with the format that a server takes where the flags name none. "none" declines that."""
    if recipe.quantize == "none":
        return replace(recipe, quantize=None)
    if recipe.quantize or recipe.schedule:
        return recipe
    if reason := why_not_lossless(recipe):
        terminal.progress(f"the weights stay as they are, since {reason}")
        return recipe
    terminal.progress("packing the weights losslessly, which is faster here; --quantize none declines")
    return replace(recipe, quantize="lossless")


def why_not_lossless(recipe: shared.Recipe) -> str | None:
    """None where packing makes a step faster: the bytes that it saves must outweigh the work of unpacking."""
    import torch

    from megac.compiler import options

    device = options.parse_device(recipe.device)
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _LEAST_PACKED_ARCH:
        return "packing them has been timed only on sm_90, and is the default from there on"
    if options.parse_precision(recipe.precision or "fast") != "fast":
        return 'packing them pays only with the precision "fast"'
    checkpoint = recipe.checkpoint()
    if checkpoint.settings or checkpoint.adapter or checkpoint.shell.dtype != torch.bfloat16:
        return "only plain bf16 weights without an adapter are packed by default"
    nodes = checkpoint.graph.nodes
    products = [(node, node.operation) for node in nodes if isinstance(node.operation, MatVec)]
    if any(product.stack for _, product in products):
        return "every prompt would wait for all the experts to be unpacked"
    read = sum(2 * node.size * nodes[node.args[0]].size // product.blocks for node, product in products)
    if read < recipe.ranks * _LEAST_PACKED_BYTES:
        return (
            f"packing is known to pay only where a token reads {_LEAST_PACKED_BYTES / 1e9} GB of them or more on a GPU"
        )
    return None


def _processor(recipe: shared.Recipe) -> Any:
    """A model that sees still serves text if its processor cannot be loaded."""
    from transformers import AutoProcessor

    from megac.models import load
    from megac.models.load.configs import has_vision
    from megac.models.load.failures import loading

    source, _ = load.find(recipe.source())
    if not has_vision(load.load_config(source)):
        return None
    if recipe.ranks > 1:
        terminal.progress("images will be refused, since they go through transformers, which needs the whole model")
        return None
    try:
        with loading(source, "processor"):
            processor = AutoProcessor.from_pretrained(source.name, trust_remote_code=False, **source.options)
            if not hasattr(processor, "image_processor"):  # transformers falls back on the tokenizer
                raise InputError(f"{source} has no image processor.")
    except InputError as error:
        terminal.progress(f"images will be refused. {error}")
        return None
    return processor

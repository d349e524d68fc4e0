"""The commands that stream a model's text."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from megac.cli import shared, text
from megac.errors import InputError

NewTokens = Annotated[int, Option(min=1, help="The most new tokens in a reply.")]
Temperature = Annotated[float | None, Option(min=0, help="0 is greedy. By default the checkpoint's settings hold.")]
TopK = Annotated[int | None, Option(min=0, help="Sample among this many best tokens; 0 for all.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample among the best tokens of this total probability.")]
MinP = Annotated[float | None, Option(min=0, max=1, help="Drop tokens below this share of the best one's probability.")]
Penalty = Annotated[float | None, Option(min=1e-6, help="Above 1, makes tokens that have occurred less likely.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeat.")]
System = Annotated[str | None, Option(help="A system message.")]


def _settings(seed: int | None, repetition_penalty: float | None, **filters: float | None) -> dict[str, Any]:
    """Any sampling flag switches sampling on, and a temperature of 0 switches it off."""
    import torch

    torch.seed() if seed is None else torch.manual_seed(seed)
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    if given.get("temperature") == 0 and len(given) > 1:
        raise InputError("--temperature 0 is greedy, so --top-k, --top-p and --min-p have no meaning with it.")
    if given:
        given = {"do_sample": False} if given.get("temperature") == 0 else given | {"do_sample": True}
    return given if repetition_penalty is None else given | {"repetition_penalty": repetition_penalty}


def _tokenizer(model: str) -> Any:
    from megac.models import load

    shared.quiet_transformers()
    load.load_config(model)
    return load.load_tokenizer(model)


def _chat_ids(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).input_ids
    except TemplateError as error:
        raise InputError(f"The model's chat template fails on these messages: {error}") from None


class _Printer:
    """A streamer that prints text as soon as it is whole characters."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text = tokenizer, ""
        self.tokens: list[int] = []
        self.times: list[float] = []  # of the prompt, then of each token
        self.context = self.printed = 0  # a token's text depends on those before it, so some are decoded again

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.tokens += ids.tolist()
            self.flush(whole=False)

    def end(self) -> None:
        self.flush(whole=True)
        print()

    def flush(self, whole: bool) -> None:
        old, new = (
            self.tokenizer.decode(self.tokens[self.context : stop], skip_special_tokens=True)
            for stop in (self.printed, None)
        )
        if whole or (len(new) > len(old) and not new.endswith("\ufffd")):
            print(new[len(old) :], end="", flush=True)
            self.text += new[len(old) :]
            self.context, self.printed = self.printed, len(self.tokens)

    def speed(self) -> str:
        start, first, last = self.times[0], self.times[1], self.times[-1]
        rate = (len(self.tokens) - 1) / (last - first) if last > first else 1 / (first - start)
        return f"{rate:.1f} tokens/s ({len(self.tokens)} new tokens, the first after {first - start:.3f} s)"


def _reply(model: Any, printer: _Printer, ids: Any, most: int, settings: dict[str, Any]) -> None:
    from megac.generation.adapter import engine_of

    context = engine_of(model).schedule.max_context
    allowed = max(1, min(most, context - ids.shape[1]))
    model.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=allowed, streamer=printer, **settings)
    if len(printer.tokens) == allowed < most:
        shared.progress(f"stopped at max_context={context}; raise --max-context for more")


def generate(
    model: shared.Model,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="The text. By default it is read from standard input.")
    ] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A file that holds the text.")] = None,
    max_new_tokens: NewTokens = 128,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
) -> None:
    """Stream the continuation of a prompt, then print the speed."""
    prompt, tokenizer = text.read_prompt(prompt, file), _tokenizer(model)
    settings = _settings(seed, repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    if tokenizer.chat_template and not raw:
        ids = _chat_ids(tokenizer, [{"role": "user", "content": prompt}])
    else:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    printer = _Printer(tokenizer)
    _reply(
        shared.compiled(model, False, precision, max_context, device, dtype, schedule, quantize),
        printer,
        ids,
        max_new_tokens,
        settings,
    )
    print(f"\n{printer.speed()}")


def chat(
    model: shared.Model,
    system: System = None,
    max_new_tokens: NewTokens = 1024,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
) -> None:
    """Chat, a line a message. Ctrl-C cuts a reply short, /reset starts over, and /exit or Ctrl-D leaves."""
    tokenizer = _tokenizer(model)
    if not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use `megac generate` for plain text.")
    settings = _settings(seed, repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    compiled = shared.compiled(model, False, precision, max_context, device, dtype, schedule, quantize)
    messages = opening = [{"role": "system", "content": system}] if system else []
    typed = text.lines(sys.stdin.buffer, "Standard input")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = next(typed, "/exit").strip()
        if line == "/exit":
            return
        if line in ("", "/reset"):
            messages = opening if line else messages
            continue
        asked, printer = [*messages, {"role": "user", "content": line}], _Printer(tokenizer)
        try:
            _reply(compiled, printer, _chat_ids(tokenizer, asked), max_new_tokens, settings)
            shared.progress(printer.speed())
        except KeyboardInterrupt:
            shared.progress("interrupted")
        except InputError as error:
            shared.progress(f"{error} Type /reset to start over.")
            continue
        messages = [*asked, {"role": "assistant", "content": printer.text}]

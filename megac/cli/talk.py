"""The commands that stream a model's text."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from megac.cli import decoding, messages, shared, terminal, text
from megac.cli.prompts import Messages, Prompter
from megac.errors import InputError

NewTokens = Annotated[int, Option(min=1, help="The most new tokens in a reply.")]
Temperature = Annotated[float | None, Option(min=0, help="0 is greedy. By default the checkpoint's settings hold.")]
TopK = Annotated[int | None, Option(min=0, help="Sample among this many best tokens; 0 for all.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample among the best tokens of this total probability.")]
MinP = Annotated[float | None, Option(min=0, max=1, help="Drop tokens below this share of the best one's probability.")]
Penalty = Annotated[float | None, Option(min=1e-6, help="Above 1, makes tokens that have occurred less likely.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeat.")]
System = Annotated[str | None, Option(help="A system message.")]
Stop = Annotated[list[str] | None, Option(help="End a reply before this text. It may be given several times.")]


def _opening(system: str | None) -> Messages:
    return [{"role": "system", "content": text.checked(system, "--system")}] if system else []


def generate(
    model: shared.Model,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="The text. By default it is read from standard input.")
    ] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A file that holds the text.")] = None,
    system: System = None,
    max_new_tokens: NewTokens = 128,
    stop: Stop = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
    drafter: shared.Drafter = None,
    tensor_parallel: shared.TensorParallel = 1,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print the text alone, without the speed.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Stream the continuation of a prompt, then print the speed."""
    prompt, opening, stops = text.read_prompt(prompt, file), _opening(system), decoding.stop_texts(stop)
    if opening and raw:
        raise InputError("--system needs the chat template, which --raw leaves out. Give only one of the two.")
    recipe = shared.Recipe(
        model, revision, precision, device, dtype, quantize, schedule, max_context, False, drafter, tensor_parallel
    )
    prompter = Prompter(recipe)
    flags = decoding.flags(seed, repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    if prompter.tokenizer.chat_template and not raw:
        ids = prompter.chat([*opening, {"role": "user", "content": prompt}])
    elif opening:
        raise InputError(f"{model} has no chat template, so it takes no --system. Put that text into the prompt.")
    else:
        ids = prompter.plain(prompt)
    decoder = decoding.Decoder(recipe.compiled(), prompter.tokenizer, max_new_tokens, stops, flags)
    decoder.run(ids, reply := decoder.reply(printed=not as_json))
    if as_json:
        rate, wait = reply.speed()
        counts = {"prompt_tokens": ids.shape[1], "new_tokens": len(reply.tokens)}
        speed = {"tokens_per_second": rate, "seconds_to_first_token": wait}
        terminal.show_json({"model": model, "text": reply.text, "finish_reason": reply.finish_reason} | counts | speed)
    elif not quiet:
        terminal.show("", reply.summary())


def chat(
    model: shared.Model,
    system: System = None,
    max_new_tokens: NewTokens = 1024,
    stop: Stop = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    revision: shared.Revision = None,
    precision: shared.Precision = None,
    max_context: shared.MaxContext = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    schedule: shared.Schedule = None,
    drafter: shared.Drafter = None,
    tensor_parallel: shared.TensorParallel = 1,
) -> None:
    """Chat. Ctrl-C cuts a reply short, /reset starts over, /exit or Ctrl-D leaves, and /help says more."""
    said = opening = _opening(system)
    recipe = shared.Recipe(
        model, revision, precision, device, dtype, quantize, schedule, max_context, False, drafter, tensor_parallel
    )
    stops, prompter = decoding.stop_texts(stop), Prompter(recipe)
    if not prompter.tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use `megac generate` for plain text.")
    flags = decoding.flags(seed, repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    decoder = decoding.Decoder(recipe.compiled(), prompter.tokenizer, max_new_tokens, stops, flags)
    for message in messages.messages():
        if message == "/exit":
            return
        if message == "/reset":
            said = opening
            terminal.progress("the conversation starts over")
        elif message == "/help":
            print(messages.HELP, file=sys.stderr)
        elif meant := messages.command_meant(message):
            terminal.progress(f"nothing was sent. If you meant {meant}, type just that; if not, put it in quotes")
        else:
            said = _answered(said, message, prompter, decoder)


def _answered(said: Messages, message: str, prompter: Prompter, decoder: decoding.Decoder) -> Messages:
    """The conversation after one more turn. A turn with no reply is left out, since roles must alternate."""
    asked, reply = [*said, {"role": "user", "content": message}], decoder.reply()
    try:
        decoder.run(prompter.chat(asked), reply)
        terminal.progress(reply.summary())
    except KeyboardInterrupt:
        terminal.progress("interrupted")
    except InputError as error:
        terminal.progress(f"{error} Type /reset to start over.")
    return [*asked, {"role": "assistant", "content": reply.text}] if reply.tokens else said

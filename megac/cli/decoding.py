"""How `generate` and `chat` decode: their flags, laid over the checkpoint's generation config."""

from contextlib import suppress
from math import isfinite
from typing import Any

from megac.cli import terminal, text
from megac.cli.reply import Reply, Stopped
from megac.errors import InputError

# The settings that decide which token comes next. The others choose another search, cache, length or kind of result,
# and the commands need one streamed sequence from the kernel.
_FOLLOWED = """
    bos_token_id eos_token_id pad_token_id do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff
    eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
    min_length min_new_tokens exponential_decay_length_penalty guidance_scale watermarking_config renormalize_logits
    remove_invalid_values
"""
# Of the others, those that would have changed the text, with the value at which they do nothing.
_NOTED = {"num_beams": 1, "penalty_alpha": 0, "dola_layers": None, "force_words_ids": None, "token_healing": False}


def flags(seed: int | None, repetition_penalty: float | None, **filters: float | None) -> dict[str, Any]:
    """Any sampling flag switches sampling on, and a temperature of 0 switches it off."""
    import torch

    torch.seed() if seed is None else torch.manual_seed(seed)
    for name, value in (filters | {"repetition_penalty": repetition_penalty}).items():
        if isinstance(value, float) and not isfinite(value):
            raise InputError(f"--{name.replace('_', '-')} must be a finite number, not {value}.")
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    if given.get("temperature") == 0 and len(given) > 1:
        raise InputError("--temperature 0 is greedy, so --top-k, --top-p and --min-p have no meaning with it.")
    if given:
        given = {"do_sample": False} if given.get("temperature") == 0 else given | {"do_sample": True}
    return given if repetition_penalty is None else given | {"repetition_penalty": repetition_penalty}


def stop_texts(given: list[str] | None) -> list[str]:
    if "" in (given or []):
        raise InputError("--stop is empty, so it would end every reply at once. Give it some text, or leave it out.")
    return [text.checked(stop, "--stop") for stop in given or []]


class Decoder:
    """It replaces the model's generation config with the part that it follows."""

    def __init__(self, model: Any, tokenizer: Any, most: int, stops: list[str], settings: dict[str, Any]) -> None:
        from transformers import GenerationConfig

        stored, config = model.generation_config, GenerationConfig()
        vars(config).update({name: getattr(stored, name, None) for name in _FOLLOWED.split()})
        if config.temperature == 0:  # It means greedy here too, and transformers would refuse to sample with it.
            config.do_sample, config.temperature = False, None
        if noted := [name for name, idle in _NOTED.items() if getattr(stored, name, None) not in (None, idle)]:
            terminal.progress(f"the checkpoint's generation config is followed, except for {', '.join(noted)}")
        model.generation_config = config
        self.model, self.tokenizer, self.most, self.settings = model, tokenizer, most, settings
        self.stops = stops + [stop for stop in _listed(stored.stop_strings) if isinstance(stop, str) and stop]

    def reply(self, printed: bool = True) -> Reply:
        return Reply(self.tokenizer, self.stops, terminal.show_reply if printed else lambda _: None)

    def run(self, ids: Any, reply: Reply) -> None:
        from megac.generation.adapter import engine_of
        from megac.generation.leading import everywhere

        context = engine_of(self.model).schedule.max_context
        allowed = max(1, min(self.most, context - ids.shape[1]))
        try:
            with suppress(Stopped):
                settings = self.settings | {"max_new_tokens": allowed}
                everywhere(self.model, _generate, ids, self.model.generation_config, settings, streamer=reply)
        finally:
            if reply.tokens:
                reply.end()
                reply.write("\n")
        if reply.finish_reason:
            return
        if reply.tokens[-1] in _listed(self.model.generation_config.eos_token_id):
            reply.finish_reason = "eos"
        elif allowed < self.most:
            reply.finish_reason = "context"
            terminal.progress(f"stopped at max_context={context}; raise --max-context for more")
        else:
            reply.finish_reason = "length"
            terminal.progress(f"the reply was cut at {self.most} tokens; raise --max-new-tokens for more")


def _generate(model: Any, ids: Any, config: Any, settings: dict[str, Any], streamer: Reply | None = None) -> None:
    model.generation_config = config
    model.generate(ids, attention_mask=ids.new_ones(ids.shape), streamer=streamer, **settings)


def _listed(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting]

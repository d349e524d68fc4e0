"""Check a prompt, and strip its padding. A row's tokens then stand at the positions that transformers gives them."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from megac.compiler.options import UNLIMITED_CONTEXT, prompt_limit
from megac.errors import InputError
from megac.generation.call import Call
from megac.runtime.kv import UNKNOWN


@dataclass(frozen=True)
class Prompt:
    rows: list[list[int]]  # what a passed cache holds comes first, as UNKNOWN
    mask: torch.Tensor  # bool [rows, columns] on the CPU, over the cache's columns too
    past: int  # columns that a passed cache holds
    input_ids: torch.Tensor
    shifts: list[int]  # from each row's new positions to their position ids
    embeddings: torch.Tensor | None = None  # of the columns after the cache's, if the call gives those in place of ids

    def known(self, vocabulary: int) -> list[int]:
        """The first row's tokens that a passed cache holds, if the call gives them again. They serve only drafts."""
        if not self.past or self.input_ids.shape != self.mask.shape:
            return []
        return list(compress(self.input_ids[0, : self.past].clamp(0, vocabulary - 1).tolist(), self.mask[0].tolist()))

    def without_cache(self) -> "Prompt":
        if self.input_ids.shape != self.mask.shape or self.embeddings is not None or any(self.shifts):
            raise InputError(
                "This call may reach the length at which the model changes its RoPE, and the tokens in "
                "past_key_values must then be computed again. Give the whole sequence as input_ids."
            )
        rows = [list(compress(*pair)) for pair in zip(self.input_ids.tolist(), self.mask.tolist(), strict=True)]
        return Prompt(rows, self.mask, 0, self.input_ids, self.shifts)


def check_input(prompt: object) -> None:
    if not isinstance(prompt, torch.Tensor):
        raise InputError('input_ids must be a tensor of shape [batch, length]. Tokenize with return_tensors="pt".')
    if not prompt.numel():
        raise InputError("The prompt is empty. Give at least one token.")
    if prompt.dim() != 2 or prompt.dtype not in (torch.int64, torch.int32):
        raise InputError(
            f"input_ids must be integers of shape [batch, length], not {prompt.dtype} {list(prompt.shape)}."
        )


def check_tokens(rows: list[list[int]], vocabulary: int) -> None:
    for row in rows:
        if min(row) < 0 or max(row) >= vocabulary:
            place, token = next((k, token) for k, token in enumerate(row) if not 0 <= token < vocabulary)
            raise InputError(
                f"Token id {token} at position {place} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
                "Check that the tokenizer and the pad token belong to this model."
            )


def check_forced(config: Any, vocabulary: int) -> None:
    """transformers indexes the logits with these, and on a GPU one out of range would fault."""
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (ids := getattr(config, name, None)) is not None and torch.as_tensor(ids).max() >= vocabulary:
            raise InputError(f"{name}={ids} is outside the model's vocabulary, 0 to {vocabulary - 1}.")


def read_embeddings(input_ids: torch.Tensor, embeddings: torch.Tensor, mask: Any, past: int, width: int) -> Prompt:
    if embeddings.dim() != 3 or embeddings.shape[2] != width or not embeddings.is_floating_point():
        found = f"{embeddings.dtype} {list(embeddings.shape)}"
        raise InputError(f"inputs_embeds must be floats of shape [batch, length, {width}], not {found}.")
    if not embeddings.numel():
        raise InputError("The prompt is empty. Give at least one embedding.")
    prompt = read_prompt(torch.zeros(embeddings.shape[:2], dtype=torch.long, device="cpu"), mask, past, 1)
    rows, new = [[UNKNOWN] * len(row) for row in prompt.rows], embeddings[:, past - prompt.mask.shape[1] :]
    return replace(prompt, rows=rows, input_ids=input_ids, embeddings=new)


def read_prompt(
    input_ids: torch.Tensor, attention_mask: Any, past: int, vocabulary: int, placeholders: bool = False
) -> Prompt:
    """With a cache, `input_ids` are the whole sequence, or only the new tokens beside a mask of the whole.

    The `placeholders` of images may lie outside the vocabulary. They are never in the last column.
    """
    ids, (count, width) = input_ids.numpy(force=True), input_ids.shape  # numpy's small ops are quicker than torch's
    rows = ids.tolist()
    if not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
        check_tokens(ids[:, -1:].tolist() if placeholders else rows, vocabulary)
    mask = np.ones((count, past + width), bool) if attention_mask is None else _nonzero(attention_mask)
    if mask.shape not in ((count, width), (count, past + width)):
        raise InputError(
            f"attention_mask is {list(mask.shape)}, and must cover the {past} cached and the {width} given tokens."
        )
    if mask.shape[1] <= past:
        raise InputError(f"past_key_values holds {past} tokens and input_ids {width}. Give at least one new token.")
    if past:
        rows = [[UNKNOWN] * past + row[past - mask.shape[1] :] for row in rows]
    if not mask.all():
        rows = [list(compress(row, kept)) for row, kept in zip(rows, mask.tolist(), strict=True)]
    if not all(rows):
        raise InputError("A prompt is empty: its attention_mask is all zeros. Give at least one token.")
    return Prompt(rows, torch.from_numpy(mask), past, input_ids, [0] * count)


def _nonzero(mask: torch.Tensor) -> np.ndarray:
    return (mask.cpu() != 0).numpy() if mask.is_floating_point() else mask.numpy(force=True) != 0  # numpy has no bf16


def check_length(prompt: Prompt, call: Call, max_context: int, config: Any, positions: int) -> None:
    """Where the user set no max_context, a call that may stop early is refused only if it does reach the end."""
    longest, model_limit = (
        max(map(len, prompt.rows)),
        prompt_limit(config) if max_context == UNLIMITED_CONTEXT else None,
    )
    chosen = max_context < min(positions + 1, UNLIMITED_CONTEXT)
    new_tokens = 1 if call.may_stop_early and not chosen else call.new_tokens
    if positions < max_context and longest + new_tokens > positions + 1:
        raise InputError(
            f"A prompt of {longest} tokens and {call.new_tokens} new ones do not fit this model's {positions + 1}: "
            "there its learned positions end, or it changes its RoPE. Shorten the prompt, or lower max_new_tokens."
        )
    if model_limit and longest > model_limit:
        raise InputError(
            f"The prompt has {longest} tokens, and the model's limit is {model_limit}. "
            "Shorten it, or compile with a larger max_context to go past that limit."
        )
    if longest >= max_context:
        raise InputError(
            f"The prompt has {longest} tokens, and max_context={max_context} leaves no room for a new one. "
            "Shorten it, or compile with a larger max_context."
        )
    if longest + new_tokens > max_context:
        raise InputError(
            f"A prompt of {longest} tokens and {new_tokens} new ones do not fit max_context={max_context}. "
            "Lower max_new_tokens, or compile with a larger max_context."
        )

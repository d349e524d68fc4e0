"""The decoding loop with one launch a token, and transformers' own processors, sampler and criteria between them.

The host must queue a token's work within the time of one step, so it asks the GPU for as little as it can.
"""

import torch
from transformers import StoppingCriteriaList

from megac.engine.lockstep import lockstep
from megac.engine.session import Session
from megac.errors import SamplingError
from megac.generation.call import Call, Result
from megac.generation.prompt import check_tokens
from megac.generation.report import Stopwatch


def decode(session: Session, call: Call, watch: Stopwatch) -> Result:
    ids, pad, stops, criteria = call.input_ids, call.pad, call.stops, StoppingCriteriaList(call.other_criteria)
    scores: tuple[torch.Tensor, ...] | None = () if call.wants("output_scores") else None
    raw: tuple[torch.Tensor, ...] | None = () if call.wants("output_logits") else None
    ended, padded, vocabulary = [False] * len(ids), None, session.engine.schedule.vocabulary()
    with lockstep(session) as steps:
        for _ in range(call.new_tokens):
            logits = steps.logits().to(ids.device)
            processed = call.processors(ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw = None if raw is None else (*raw, logits)
            told = _draw(processed) if call.config.do_sample else {"tokens": processed.argmax(-1)}
            if padded is not None and pad is not None:
                told["tokens"] = told["tokens"].masked_fill(padded, pad)
            told = _of_first_rank(session, told)
            ids = torch.cat([ids, told["tokens"][:, None]], 1)
            if criteria:
                told |= _of_first_rank(session, {"met": criteria(ids, scores)})
            lines = torch.stack([*told.values()]) if len(told) > 1 else told["tokens"][None]
            known = dict(zip(told, steps.take(lines.to(session.device)), strict=True))  # only this waits for a GPU
            if any(known.get("failed", ())):
                raise SamplingError
            watch.count(ended.count(False))
            chosen, met = known["tokens"], known.get("met", ended)
            if call.streamer is not None:
                call.streamer.put(torch.tensor(chosen, device="cpu"))
            before, ended = ended, [bool(a or b) or t in stops for a, b, t in zip(ended, met, chosen, strict=True)]
            if all(ended):
                break
            if ended != before:
                padded = torch.tensor(ended, device=ids.device)
            check_tokens([[token] for token in chosen], vocabulary)
    return Result(ids, scores, raw)


def _of_first_rank(session: Session, told: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each rank has a generator and a clock of its own."""
    if (ranks := session.engine.backend.ranks).count == 1:
        return told
    first = ranks.first(list(told), {name: line.tolist() for name, line in told.items()})
    return {name: line.new_tensor(first[name]) for name, line in told.items()}


def _draw(scores: torch.Tensor) -> dict[str, torch.Tensor]:
    """A token for each row, and whether the row had no distribution. On a GPU, multinomial would fault on that."""
    failed = ~scores.amax(-1).isfinite()
    tokens = torch.multinomial(scores.masked_fill(failed[:, None], 0).softmax(-1), 1)
    return {"tokens": tokens.squeeze(1), "failed": failed}

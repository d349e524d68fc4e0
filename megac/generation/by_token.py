"""The decoding loop with one launch a token, and transformers' own processors, sampler and criteria between them."""

import torch

from megac.engine.lockstep import lockstep
from megac.engine.session import Session
from megac.errors import SamplingError
from megac.generation.call import Call, Result
from megac.generation.prompt import check_tokens
from megac.generation.report import Stopwatch


def decode(session: Session, call: Call, watch: Stopwatch) -> Result:
    ids, pad = call.input_ids, call.pad
    finished = none_failed = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    scores: tuple[torch.Tensor, ...] | None = () if call.wants("output_scores") else None
    raw: tuple[torch.Tensor, ...] | None = () if call.wants("output_logits") else None
    ended = [0] * len(ids)
    with lockstep(session) as steps:
        for _ in range(call.new_tokens):
            running, logits = ended.count(0), steps.logits().to(ids.device)
            processed = call.processors(ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw = None if raw is None else (*raw, logits)
            tokens, failed = _draw(processed) if call.config.do_sample else (processed.argmax(-1), none_failed)
            tokens = tokens if pad is None else tokens.masked_fill(finished, pad)
            ids = torch.cat([ids, tokens[:, None]], 1)
            finished = finished | call.criteria(ids, scores)
            told = torch.stack([tokens, finished, failed]).to(session.device)
            chosen, ended, failures = steps.take(told)  # only this waits for a GPU
            if any(failures):
                raise SamplingError
            watch.count(running)
            if call.streamer is not None:
                call.streamer.put(torch.tensor(chosen, device="cpu"))
            if all(ended):
                break
            check_tokens([[token] for token in chosen], session.engine.schedule.vocabulary())
    return Result(ids, scores, raw)


def _draw(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and whether the row had no distribution. On a GPU, multinomial would fault on that."""
    failed = ~scores.amax(-1).isfinite()
    return torch.multinomial(scores.masked_fill(failed[:, None], 0).softmax(-1), 1).squeeze(1), failed

"""The decoding loop with one launch a token, and transformers' own processors, sampler and criteria between them."""

from contextlib import ExitStack

import torch

from megac.errors import SamplingError
from megac.generation.call import Call, Result
from megac.generation.engine import Session, groups
from megac.generation.prompt import check_tokens
from megac.runtime.request import Member, Request


def decode(session: Session, rows: list[list[int]], call: Call) -> Result:
    count = session.catch_up(rows, session.engine.backend.most_given)
    given, ids, pad = [row[-count:] for row in rows], call.input_ids, call.pad
    finished = none_failed = torch.zeros(len(rows), dtype=torch.bool, device=ids.device)
    scores: tuple[torch.Tensor, ...] | None = () if call.wants("output_scores") else None
    raw: tuple[torch.Tensor, ...] | None = () if call.wants("output_logits") else None
    for made in range(call.new_tokens):
        longest = max(map(len, rows)) + made
        held = [sequence.tokens for sequence in session.sequences]
        if session.choose_tables(longest):
            session.catch_up([tokens + rest for tokens, rest in zip(held, given, strict=True)], 1)
        left = min(call.new_tokens - made, session.tokens_ahead(longest))
        # On a GPU, all of this is queued while the kernel runs. Only `tolist` waits.
        with ExitStack() as launches:
            flights = []
            for group in groups(len(rows)):
                for k in group:
                    session.reserve(k, len(session.sequences[k].tokens) + len(given[k]), left)
                members = [Member(session.sequences[k], given[k]) for k in group]
                flights.append(
                    launches.enter_context(session.launch(Request(members, len(given[0]), keep_logits=True)))
                )
            logits = torch.cat([flight.logits()[-1] for flight in flights]).to(ids.device)
            processed = call.processors(ids, logits)
            scores = None if scores is None else (*scores, processed)
            raw = None if raw is None else (*raw, logits)
            tokens, failed = _draw(processed) if call.config.do_sample else (processed.argmax(-1), none_failed)
            tokens = tokens if pad is None else tokens.masked_fill(finished, pad)
            ids = torch.cat([ids, tokens[:, None]], 1)
            finished = finished | call.criteria(ids, scores)
            chosen, ended, failures = torch.stack([tokens, finished, failed]).tolist()
            for flight in flights:
                list(flight)  # raises if the kernel gave up
        if any(failures):
            raise SamplingError
        for sequence, fed in zip(session.sequences, given, strict=True):
            sequence.tokens += fed
        if call.streamer is not None:
            call.streamer.put(torch.tensor(chosen, device="cpu"))
        if all(ended):
            break
        given = [[token] for token in chosen]
        check_tokens(given, session.engine.schedule.vocabulary())
    return Result(ids, scores, raw)


def _draw(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and whether the row had no distribution. On a GPU, multinomial would fault on that."""
    failed = ~scores.amax(-1).isfinite()
    return torch.multinomial(scores.masked_fill(failed[:, None], 0).softmax(-1), 1).squeeze(1), failed

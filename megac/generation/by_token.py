"""The decoding loop with one launch a token, and transformers' own processors, sampler and criteria between them."""

from contextlib import ExitStack

import torch

from megac.generation.call import Call, Result
from megac.generation.engine import Session, groups
from megac.generation.prompt import check_tokens
from megac.runtime.executor import Member, Request


def decode(session: Session, rows: list[list[int]], call: Call) -> Result:
    count = session.catch_up(rows, session.engine.backend.most_given)
    given, ids, pad = [row[-count:] for row in rows], call.input_ids, call.pad
    finished = torch.zeros(len(rows), dtype=torch.bool, device=ids.device)
    scores: tuple[torch.Tensor, ...] | None = () if call.wants("output_scores") else None
    raw: tuple[torch.Tensor, ...] | None = () if call.wants("output_logits") else None
    for left in range(call.new_tokens, 0, -1):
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
            tokens = (
                torch.multinomial(processed.softmax(-1), 1).squeeze(1)
                if call.config.do_sample
                else processed.argmax(-1)
            )
            tokens = tokens if pad is None else tokens.masked_fill(finished, pad)
            ids = torch.cat([ids, tokens[:, None]], 1)
            finished = finished | call.criteria(ids, scores)
            chosen, ended = torch.stack([tokens, finished]).tolist()
            for flight in flights:
                list(flight)  # raises if the kernel gave up
        for sequence, fed in zip(session.sequences, given, strict=True):
            sequence.tokens += fed
        if call.streamer is not None:
            call.streamer.put(torch.tensor(chosen, device="cpu"))
        if all(ended):
            break
        given = [[token] for token in chosen]
        check_tokens(given, session.engine.schedule.vocabulary())
    return Result(ids, scores, raw)

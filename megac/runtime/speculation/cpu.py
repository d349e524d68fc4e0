"""The reference for rounds.cuh: draft, verify and accept, with each step on the CPU executor's tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megac.codegen.arguments import NO_DRAW, Mark, Pacing
from megac.ir.speculation import MOST_DRAFTS, Method, Program
from megac.runtime.choice import Noise, chosen
from megac.runtime.cpu_tasks import Machine, Step
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.request import Member, Run, Sampling, rows_of
from megac.runtime.speculation import DraftRequest, NewToken, Pace, check_request
from megac.validator.speculation import CertifiedSpeculation


class CpuSpeculator:
    def __init__(self, certified: CertifiedSpeculation, ranks: Ranks = ALONE) -> None:
        self.speculation = certified.speculation
        self.programs = [Machine(schedule, ranks) for schedule in self.speculation.programs]

    @contextmanager
    def launch(self, request: DraftRequest) -> Iterator["_Flight"]:
        check_request(self.speculation, request)
        self.programs[0].ranks.meet(request.topic())
        yield _Flight(self.speculation.method, self.programs, request)


def look_up(text: list[int], ngram_size: int) -> int:
    """The place after the earliest of the longest n-grams that end the text and lie earlier in it too; or 0."""
    for size in range(min(ngram_size, len(text) - 1), 0, -1):
        ending = text[-size:]
        for place in range(size, len(text)):
            if text[place - 1] == ending[-1] and text[place - size : place] == ending:
                return place
    return 0


class Pacer:
    """Chooses each draft's length from the counts of recent hits and misses."""

    def __init__(self, pace: Pace, needs_trials: bool) -> None:
        self.pace, self.needs_trials = pace, needs_trials
        self.hits, self.misses = int(Pacing.FIRST_HITS), int(Pacing.FIRST_MISSES)
        self.rest = self.pause = int(Pacing.FIRST_PAUSE)

    def length(self) -> int:
        if wanted := self.pace.lengths[Pacing.LEVELS * self.hits // (self.hits + self.misses + 1)]:
            self.rest = self.pause = Pacing.FIRST_PAUSE
        elif self.needs_trials:
            self.rest -= 1
            if self.rest < 0:
                self.rest = self.pause = min(2 * self.pause, Pacing.LONGEST_PAUSE)
                return self.pace.trial
        return wanted

    def score(self, offered: int, matched: int) -> None:
        if offered:
            self.hits += 256 * matched - self.hits // Pacing.MEMORY
            self.misses += 256 * (matched < offered) - self.misses // Pacing.MEMORY


class _Flight:
    """Runs each round when its first token is asked for."""

    def __init__(self, method: Method, machines: list[Machine], request: DraftRequest) -> None:
        self.method, self.machines, self.request = method, machines, request
        self.text, self.followed = list(request.text), request.followed
        self.vocabulary = machines[Program.PLAIN].schedule.vocabulary()
        self.noise = Noise(self.vocabulary)
        self.kept: list[list[torch.Tensor]] = [[] for _ in machines]

    def logits(self, program: Program) -> torch.Tensor:
        return torch.stack(self.kept[program]) if self.kept[program] else torch.empty(0)

    def __iter__(self) -> Iterator[NewToken]:
        request, text = self.request, self.text
        pacer, end = Pacer(request.pace, self.method is not Method.LOOKUP), len(text) + request.new_tokens
        while (length := len(text)) < end:
            wanted = min(pacer.length(), end - length - 1)
            offered = self.draft(wanted)
            drafts = offered[:wanted]
            logits = self.step(Program.VERIFY if drafts else Program.PLAIN, length - 1, [text[-1], *drafts])
            picks = [self.choose(logits[0], [])]
            while len(picks) <= len(drafts) and picks[-1] == drafts[len(picks) - 1]:
                picks.append(self.choose(logits[len(picks)], drafts[: len(picks)]))
            kept = len(picks) - 1
            pacer.score(len(offered), kept if drafts else picks == offered)
            stop = next((k for k, token in enumerate(picks) if token in (NO_DRAW, *request.member.stops)), None)
            text += picks if stop is None else picks[: stop + 1]
            # A row that was drafted from a state of the drafter's own must be taken again from the target's.
            self.followed = min(self.followed, (length if self.method is Method.STATE_CHAIN else len(text)) - 1)
            for k, token in enumerate(text[length:]):
                if request.member.marks is not None:
                    request.member.marks[max(token, 0), 0] |= Mark.SEEN
                yield NewToken(token, 0 if k else len(drafts), k < kept, self.followed)
            if stop is not None:
                return

    def draft(self, wanted: int) -> list[int]:
        """Up to that many. A lookup gives one even if none is wanted, as a guess that is only scored."""
        text, method, request = self.text, self.method, self.request
        if method is Method.LOOKUP:
            place = look_up(text, request.ngram_size)
            return text[place : place + max(wanted, 1)] if place else []
        if method is Method.BLOCK and wanted:
            self.follow(text[:-1], Program.FOLLOW)
            logits = self.step(
                Program.DRAFT, len(text) - 1, [text[-1]] + [request.mask_token] * (request.block_rows - 1)
            )
            return [self.choose_draft(logits[1 + k], [], k) for k in range(wanted)]
        drafts: list[int] = []
        while len(drafts) < wanted:
            alone = Program.DRAFT if drafts or method is Method.CHAIN else Program.FOLLOW
            logits = self.follow((text + drafts)[method.shift :], alone)
            drafts.append(self.choose_draft(logits[-1], drafts, len(drafts)))
        return drafts

    def follow(self, tokens: list[int], alone: Program) -> torch.Tensor:
        """Bring the drafter's cache up to the end of these. `alone` is the program for a step of one row."""
        logits = torch.empty(0)
        while rows := tokens[self.followed : self.followed + MOST_DRAFTS + 1]:
            logits = self.step(Program.FOLLOW if rows[1:] else alone, self.followed, rows)
            self.followed += len(rows)
        return logits

    def step(self, program: Program, position: int, tokens: list[int]) -> torch.Tensor:
        cache = self.request.drafter_cache if program >= Program.FOLLOW else self.request.member.cache
        machine = self.machines[program]
        logits = Step(machine, [Member(cache)], list(rows_of([Run(0, position, tokens)]))).run()
        if program in self.request.keep_logits:
            self.kept[program].append(torch.nn.functional.pad(logits, (0, 0, 0, machine.schedule.batch - len(logits))))
        return logits

    def choose(self, logits: torch.Tensor, drafts: list[int], ahead: int = -1, ids: torch.Tensor | None = None) -> int:
        """The token that follows the text and `drafts`, or else `ahead` unknown ones. `ids` are the logits' tokens."""
        member, places = self.request.member, slice(self.vocabulary) if ids is None else ids
        made, marks = len(self.text) - len(self.request.text) + max(ahead, len(drafts)), member.marks
        if marks is not None:
            marks = marks.clone()
            marks[drafts, 0] |= Mark.SEEN
            marks = marks[places]
        sampling = member.sampling or Sampling()
        own = chosen(logits, marks, sampling, made, lambda: self.noise.gumbel(sampling, made)[places])
        return self.machines[0].ranks.first("token", own)

    def choose_draft(self, logits: torch.Tensor, drafts: list[int], ahead: int) -> int:
        ids = self.request.token_map
        pick = self.choose(logits, drafts, ahead, ids)
        return 0 if pick == NO_DRAW else pick if ids is None else int(ids[pick])

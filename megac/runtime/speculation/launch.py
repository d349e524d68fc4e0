"""The host's side of a speculating kernel: its argument and its results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from megac.codegen.arguments import Launch, Moment, SamplingArgument, SequenceArgument, SpeculationLaunch
from megac.ir import cost
from megac.ir.schedule import Schedule
from megac.ir.speculation import Program, Speculation
from megac.runtime.inbox import inboxes_for
from megac.runtime.launch import Encode, Mailbox, ProgramMemory, address, state_address
from megac.runtime.memory import room_for, upload
from megac.runtime.ranks import ALONE, Ranks
from megac.runtime.request import Sampling
from megac.runtime.speculation import DraftRequest, NewToken, check_request
from megac.validator.speculation import CertifiedSpeculation

_HALT_WORDS = 4  # the words `halt` and `end`, and padding that aligns the text


class SpeculationFlight(Mailbox):
    """Beside each token the kernel writes a note, as rounds.cuh packs it."""

    def __init__(self, speculation: Speculation, request: DraftRequest, device: torch.device, timeline: bool) -> None:
        self.speculation, self.request, programs = speculation, request, speculation.programs
        self.stops = [token for token in request.member.stops if 0 <= token < programs[0].vocabulary()]
        self.text_words = (len(request.text) + request.new_tokens + 3) // 4 * 4
        words = np.zeros(_HALT_WORDS + self.text_words + len(self.stops), np.int32)
        words[_HALT_WORDS : _HALT_WORDS + len(request.text)] = request.text
        words[_HALT_WORDS + self.text_words :] = self.stops
        super().__init__(upload(words, device), request.new_tokens, 2, 2)
        self.kept: dict[Program, torch.Tensor] = {}
        self.timelines: dict[Program, torch.Tensor] = {}
        for program, own in zip(Program, programs, strict=False):
            steps = request.most_steps(program)
            if program in request.keep_logits:
                self.kept[program] = self.words.new_empty(steps, own.batch, own.vocabulary(), dtype=torch.float32)
            if timeline:
                self.timelines[program] = self.words.new_zeros(steps, cost.turn_count(own), own.sms, len(Moment))

    def argument(self, programs: list[ProgramMemory]) -> SpeculationLaunch:
        request, member, text = self.request, self.request.member, self.words.data_ptr() + 4 * _HALT_WORDS
        argument = SpeculationLaunch(
            text=text,
            token_map=address(request.token_map),
            draft_vocabulary=self.speculation.programs[-1].vocabulary(),
            mask_token=request.mask_token,
            block_rows=request.block_rows,
            ngram_size=request.ngram_size,
            length=len(request.text),
            followed=request.followed,
            new_tokens=request.new_tokens,
            trial=request.pace.trial,
            lengths=request.pace.lengths,
        )
        for k, program in zip(Program, programs, strict=False):
            drafts = k >= Program.FOLLOW
            cache = request.drafter_cache if drafts else member.cache
            assert cache
            launch = Launch(
                logits=address(self.kept.get(k)), timeline=address(self.timelines.get(k)), **self.pointers()
            )
            launch.sequences[0] = SequenceArgument(
                cache=cache.storage.data_ptr(),
                state=state_address(cache),
                maps=program.cache_maps(cache).data_ptr(),
                marks=address(member.marks),
                stops=text + 4 * self.text_words,
                stop_count=len(self.stops),
                capacity=cache.capacity,
                shift=cache.shift,
                start=len(request.text) - (self.speculation.method.reach if drafts else 1),
                sampling=SamplingArgument(**vars(member.sampling or Sampling())),
            )
            argument.programs[k] = program.completed(launch)
        return argument

    def step_at(self, number: int) -> tuple[Schedule, str]:
        clock, program = divmod(number, len(Program))
        where = (
            f"in step {clock} from position {len(self.request.text) - 1} (the {Program(program).name.lower()} program)"
        )
        return self.speculation.programs[program], where

    def logits(self, program: Program) -> torch.Tensor:
        return self.kept[program]

    def __iter__(self) -> Iterator[NewToken]:
        return (NewToken(token, note & 7, bool(note & 8), note >> 4) for token, note in self.rows())


class KernelSpeculator(ABC):
    def __init__(
        self,
        certified: CertifiedSpeculation,
        device: torch.device,
        encode: Encode,
        timeline: bool,
        ranks: Ranks = ALONE,
    ) -> None:
        self.speculation, self.device, self.records_timeline = certified.speculation, device, timeline
        self.programs = [ProgramMemory(schedule, device, encode) for schedule in self.speculation.programs]
        self.inboxes = inboxes_for(self.speculation.programs, ranks, device)

    @abstractmethod
    def start(self, argument: SpeculationLaunch, flight: SpeculationFlight) -> None:
        """Clear each program's counters and tags, start the kernel, and set `flight.running`."""

    @contextmanager
    def launch(self, request: DraftRequest) -> Iterator[SpeculationFlight]:
        check_request(self.speculation, request)
        with room_for("a launch's tokens and logits", None, self.device, "Free some."):
            flight = SpeculationFlight(self.speculation, request, self.device, self.records_timeline)
            argument = flight.argument(self.programs)
        with flight.ending():
            if self.inboxes:
                self.inboxes.open(argument.programs, request.topic())
            self.start(argument, flight)
            yield flight

"""What is to be scheduled, and the way from settings or a whole schedule to a certified one."""

from dataclasses import dataclass, replace

from megac.compiler import stored
from megac.compiler.settings import Settings
from megac.errors import InputError
from megac.ir.graph import Graph
from megac.ir.schedule import Precision, Schedule
from megac.ir.speculation import Program
from megac.ir.target import Target
from megac.schedule.knobs import Knobs, Variant
from megac.schedule.plan import plan
from megac.validator.certify import Certified, certify
from megac.validator.speculation import CertifiedSpeculation, certify_together


@dataclass(frozen=True)
class Job:
    graph: Graph
    target: Target
    precision: Precision
    max_context: int
    variant: Variant = Variant()  # noqa: RUF009 (it is frozen)
    beside: tuple[CertifiedSpeculation, Program] | None = None  # if it is for one program of a speculating kernel

    def kernel(self, certified: Certified) -> Certified | CertifiedSpeculation:
        """All that is compiled with this schedule."""
        if not self.beside:
            return certified
        together, place = self.beside
        programs = (*together.programs[:place], certified, *together.programs[place + 1 :])
        return certify_together(together.speculation.method, programs)

    def planned(self, settings: Settings) -> Certified:
        if settings.get("sms", 1) > self.target.sms:
            raise InputError(f"sms={settings['sms']} is more than the {self.target.sms} of {self.target.name}.")
        return certify(plan(self.graph, self.target, self.precision, self.max_context, Knobs(**settings), self.variant))

    def adopted(self, schedule: Schedule) -> Certified:
        """The schedule for this job's context. Whether it computes the model is not checked here."""
        found = schedule.precision, Variant(schedule.batch, schedule.samples())
        if found != (self.precision, self.variant):
            raise InputError(
                f"The schedule must have precision {self.precision}, a batch of {self.variant.batch} and no sampler."
            )
        if schedule.ranks != self.graph.ranks:
            raise InputError(f"The schedule must be for {self.graph.ranks} ranks, not {schedule.ranks}.")
        if schedule.max_context < self.max_context:
            raise InputError(
                f"The schedule must have a max_context of {self.max_context}, as `megac space -o` writes it."
            )
        stored.check_fits(schedule, self.target)
        return certify(replace(schedule, max_context=self.max_context))

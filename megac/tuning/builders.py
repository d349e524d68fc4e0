"""Plan, validate and compile candidates in other processes, which load no torch."""

import multiprocessing
import signal
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from megac.codegen import cache, source
from megac.compiler.job import Job
from megac.compiler.settings import Settings
from megac.tuning.processes import end_with_parent
from megac.validator.certify import Certified


def build(job: Job, settings: Settings) -> Certified:
    """The kernel is left in the compile cache."""
    certified = job.planned(settings)
    cache.build(source.render(job.kernel(certified)), job.target.arch)
    return certified


def _serve_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()


class Builders:
    def __init__(self, job: Job, processes: int) -> None:
        self.job, self.processes = job, processes
        self.pending: dict[Future[Certified], Settings] = {}
        self.pool = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self.processes, multiprocessing.get_context("spawn"), _serve_parent)

    def submit(self, settings: Settings) -> None:
        try:
            future = self.pool.submit(build, self.job, settings)
        except BrokenProcessPool:  # a compiler crashed, or was killed for memory
            self.pool = self._new_pool()
            future = self.pool.submit(build, self.job, settings)
        self.pending[future] = settings

    def take(self, seconds: float) -> tuple[Settings, Future[Certified]] | None:
        """The earliest submitted of those that have ended."""
        done, _ = wait(self.pending, seconds, FIRST_COMPLETED)
        future = next((future for future in self.pending if future in done), None)
        return None if future is None else (self.pending.pop(future), future)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

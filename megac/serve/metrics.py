"""What /metrics reports. A request is recorded once, when it ends, so no token pays for it."""

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from megac.serve.worker import Worker

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-4, 2) for digit in (1, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("megac_requests", "Requests for a completion, by status.", ["status"], registry=own)
        self.prompt_tokens = Counter("megac_prompt_tokens", "Tokens of prompts, cached or not.", registry=own)
        self.cached_tokens = Counter("megac_cached_tokens", "Tokens of prompts that were reused.", registry=own)
        self.completion_tokens = Counter("megac_completion_tokens", "Tokens of replies.", registry=own)
        self.first_token = Histogram(
            "megac_first_token_seconds", "From a request's arrival to its first token.", buckets=_SECONDS, registry=own
        )
        self.between_tokens = Histogram(
            "megac_between_tokens_seconds", "A request's mean time between tokens.", buckets=_SECONDS, registry=own
        )
        running = Gauge("megac_running_sequences", "Sequences that have a row in the step.", registry=own)
        running.set_function(lambda: worker.running)
        waiting = Gauge("megac_waiting_sequences", "Sequences in the queue.", registry=own)
        waiting.set_function(lambda: worker.waiting)
        if worker.device.type == "cuda":  # The allocator counts on the host, so this does not wait for the GPU.
            reserved = Gauge("megac_gpu_reserved_bytes", "GPU memory that torch's allocator holds.", registry=own)
            reserved.set_function(lambda: torch.cuda.memory_reserved(worker.device))

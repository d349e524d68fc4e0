"""What compute-sanitizer watches: each kernel and each kind of task, up to the last position of the cache."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import megac
from megac.engine.sequence import Rules
from megac.measure.verify import greedy
from megac.runtime.cuda import CudaBackend, CudaExecutor
from megac.runtime.driver import device_target
from megac.runtime.request import Sampling
from megac.schedule.knobs import Variant
from tests import tiny
from tests.codegen import formats
from tests.engine.test_batcher import Residues, batcher_of, outcomes
from tests.gpu.limits import keep_to_limits
from tests.speculation import drafters
from tests.speculation.targets import target


def coded_weights(device, gpu, executor_of, backend):
    """Lossless, MXFP4 and ordered weights in one kernel, and then the prefill's two ways to take a lossless matrix."""
    model = formats.all_formats().to(device)
    lowered = tiny.lower(model, "fast", 8, gpu, Variant(2))
    tokens = lowered.check(executor_of(lowered.certified), [1, 2, 98], 8, tolerance=3e-2).tokens
    head = model.lm_head.weight.stored()
    x, y = (torch.ones(5, side, dtype=torch.bfloat16, device=device) for side in reversed(head.shape))
    with backend.current():
        backend.multiply(head, 0, x, y, x.new_empty(1 << 16))
        assert torch.equal(backend.dense(head, x.new_empty(head.padded_size)), head.dense())
    torch.testing.assert_close(y.float(), x.float() @ head.dense().float().T, rtol=2**-7, atol=1e-3)
    return tokens


def ordered_experts(device, gpu, executor_of):
    """With a dead row, whose route must name an order too."""
    lowered = tiny.lower(formats.ordered_experts().to(device), "fast", 8, gpu, Variant(2))
    return lowered.check(executor_of(lowered.certified), [1, 2, 3], 5, tolerance=3e-2).tokens


def masked(compiled, prompts):
    """With marks on the vocabulary's last token, and top-p alone."""
    sampling = Sampling(temperature=1, top_p=0.3, frequency=1)
    with batcher_of(compiled) as batcher:
        batcher.engine.prefill.forget_graphs()  # none can be recorded without torch's caching allocator
        rules = (Rules(3, sampling=sampling, bias={255: 1.0}, guide=Residues()) for _ in prompts)
        sequences = list(map(batcher.join, prompts, rules))
        assert not any(outcome.error for outcome in outcomes(batcher))
    return [sequence.new for sequence in sequences]


if __name__ == "__main__":
    if sys.argv[1:]:
        keep_to_limits(sys.argv[1])
    sampling = dict(do_sample=True, top_p=0.9, repetition_penalty=1.1)
    for name, quantize, precision, batch, settings in (
        ("odd-group", None, "fast", 3, sampling),
        ("neox-serial", None, "exact", 1, {}),
        ("experts", None, "fast", 2, {}),
        ("shared-expert", "int4", "fast", 1, {}),
        ("delta", None, "fast", 2, {}),
        ("wide-latent", None, "fast", 1, {}),
    ):
        compiled = megac.compile(tiny.model(name, quantize), precision=precision, device="cuda", max_context=36)
        prompts = [[k] * 32 + [compiled.config.vocab_size - 1] for k in range(batch)]
        print(name, greedy(compiled, prompts, 3, **settings).tolist())
        print(name, "as rows", greedy(compiled, [[*prompts[0][:28], 1, 2, 3]], 5, **settings).tolist())
        if batch == 2:
            print(name, "fed", greedy(compiled, prompts, 3, logits_processor=[lambda _, scores: scores]).tolist())
        if settings:
            print(name, "masked", masked(compiled, prompts))
    cuda = torch.device("cuda", 0)
    on_gpu = cuda, device_target(cuda), partial(CudaExecutor, device=cuda)
    print("coded", coded_weights(*on_gpu, CudaBackend(cuda)))
    print("ordered experts", ordered_experts(*on_gpu))
    with tempfile.TemporaryDirectory() as folder:
        for kind, settings in ("ngram", sampling), ("eagle3", {}), ("dflash", {}):
            drafter = drafters.named(kind, model := target(), Path(folder, kind))
            compiled = megac.compile(model, device="cuda", max_context=36, drafter=drafter)
            print(kind, greedy(compiled, [drafters.FAVOURITES * 5], 16, **settings, **drafters.FIXED).tolist())

"""What compute-sanitizer watches: each kernel and each kind of task, up to the last position of the cache."""

import sys
import tempfile
from pathlib import Path

import megac
from megac.measure.verify import greedy
from tests import tiny
from tests.gpu.limits import keep_to_limits
from tests.speculation import drafters
from tests.speculation.targets import target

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
    with tempfile.TemporaryDirectory() as folder:
        for kind, settings in ("ngram", sampling), ("eagle3", {}), ("dflash", {}):
            drafter = drafters.named(kind, model := target(), Path(folder, kind))
            compiled = megac.compile(model, device="cuda", max_context=36, drafter=drafter)
            print(kind, greedy(compiled, [drafters.FAVOURITES * 5], 16, **settings, **drafters.FIXED).tolist())

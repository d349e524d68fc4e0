"""What compute-sanitizer watches: each kernel and each kind of task, up to the last position of the cache."""

import megac
from megac.measure.verify import greedy
from tests import tiny

if __name__ == "__main__":
    sampling = dict(do_sample=True, top_p=0.9, repetition_penalty=1.1)
    for name, precision, batch, settings in (
        ("odd-group", "fast", 3, sampling),
        ("neox-serial", "exact", 1, {}),
        ("experts", "fast", 2, {}),
    ):
        compiled = megac.compile(tiny.model(name), precision=precision, device="cuda", max_context=12)
        prompts = [[k] * 8 + [compiled.config.vocab_size - 1] for k in range(batch)]
        print(name, greedy(compiled, prompts, 3, **settings).tolist())

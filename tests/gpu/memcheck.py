"""What compute-sanitizer watches: each kind of task, up to the last position of the cache."""

import megac
from megac.measure.verify import continuation
from tests import tiny

if __name__ == "__main__":
    for name, precision in ("odd-group", "fast"), ("neox-serial", "exact"), ("head-norms", "fast"):
        compiled = megac.compile(tiny.model(name), precision=precision, device="cuda", max_context=6)
        print(name, continuation(compiled, [1, compiled.config.vocab_size - 1], 4))

from concurrent.futures import ThreadPoolExecutor

import pytest

import megac
from megac.measure.verify import continuation
from tests import tiny


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_compile_and_generate_on_two_models_at_once(device):
    models = [tiny.model(name).to(device) for name in ("llama", "neox")]
    calls = [(k % 2, [k + 1, 2], 8 + k) for k in range(16)]
    expected = [continuation(tiny.reference(models[which]), *rest) for which, *rest in calls]
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(lambda model: megac.compile(model, precision="exact"), models))
        assert list(pool.map(lambda call: continuation(compiled[call[0]], *call[1:]), calls)) == expected

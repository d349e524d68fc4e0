import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megac.ir.index import IDENTITY, fit


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_any_permuted_slice_fits(shape, data):
    ids = np.arange(np.prod(shape)).reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    ids = ids[tuple(slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2))) for n in ids.shape)]
    assert fit(ids.flatten()).over(0, ids.size).tolist() == ids.flatten().tolist()


def test_places_that_do_not_matter_are_free_and_stay_in_bounds():
    places = np.arange(128)
    lower = places % 64 < 32
    index = fit(np.where(lower, places + 32, -999), lower, size=128)
    assert index.terms == IDENTITY.terms
    assert (index.at(places)[lower] == places[lower] + 32).all() and index.at(places).max() == 127


def test_a_random_order_does_not_fit():
    assert fit(np.random.default_rng(0).permutation(64)) is None

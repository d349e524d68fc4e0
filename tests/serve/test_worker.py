"""The engine's thread, with faults that one request may bring and faults of the device."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from weakref import WeakSet

import pytest
import torch

from megac.engine.pool import History
from megac.engine.sequence import Rules
from megac.errors import DeviceError, InputError
from megac.runtime.memory import room_for
from megac.serve.worker import Order, Worker
from tests.engine.test_batcher import compiled
from tests.generation.test_seeing import with_longrope


@contextmanager
def running(model):
    worker = Worker(model, max_queue=2)
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(worker.run)
        assert worker.ready.wait(300)
        try:
            yield worker, ended
        finally:
            worker.stop()


def last_events(worker, *orders):
    events, last = SimpleQueue(), {}
    worker.submit(list(orders), lambda *event: events.put(event))
    while len(last) < len(orders):
        index, event = events.get(timeout=60)
        if isinstance(event, Exception) or event.finish:
            last[index] = event
    return [last[index] for index in range(len(orders))]


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_shortage_ends_one_order_and_a_fault_all(monkeypatch):
    plain, biased = Order([1, 2], Rules(3)), Order([3], Rules(3, bias={1: 1.0}))
    with running(compiled("cpu")) as (worker, ended):
        with pytest.raises(InputError, match="11 choices"):
            worker.submit([plain] * 11, print)
        monkeypatch.setattr("megac.runtime.marks.upload", raising(torch.OutOfMemoryError()))
        assert "too little GPU memory" in str(*last_events(worker, biased))
        assert last_events(worker, plain)[0].finish == "length"
        monkeypatch.setattr("megac.runtime.marks.upload", raising(RuntimeError("CUDA error: an illegal access")))
        assert all("The GPU failed" in str(event) for event in last_events(worker, biased, *[plain] * 9))
        assert isinstance(ended.exception(60), DeviceError)
        with pytest.raises(DeviceError, match="has stopped"):
            worker.submit([plain], print)


@pytest.mark.parametrize("opening", [[], [9] * 20], ids=["unrelated", "forked"])
def test_a_finished_order_leaves_its_memory_to_the_next(opening, monkeypatch):
    live, allocate = WeakSet(), History.__init__

    def within_1024_positions(cache, schedule, capacity, device):
        if sum(other.capacity for other in live) + capacity > 1024:
            with room_for("a KV cache", None, device, ""):
                raise torch.OutOfMemoryError
        allocate(cache, schedule, capacity, device)
        live.add(cache)

    with running(compiled("cpu")) as (worker, _):
        monkeypatch.setattr(History, "__init__", within_1024_positions)
        events = [last_events(worker, Order(opening + [token] * 600, Rules(2)))[0] for token in (1, 2, 3)]
    assert [getattr(event, "finish", event) for event in events] == ["length"] * 3


def test_images_end_their_reply_alone_where_the_rope_changes():
    model, inputs = with_longrope()
    prompt = inputs["input_ids"][0].tolist()
    with running(model) as (worker, _):
        orders = Order(prompt, Rules(40), inputs), Order(prompt, Rules(4), inputs), Order([1], Rules(40))
        long, short, text = last_events(worker, *orders)
    assert isinstance(long, InputError) and "changes its RoPE" in str(long)
    assert short.id == model.generate(**inputs, max_new_tokens=4)[0, -1] and text.finish == "length"

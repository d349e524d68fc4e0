"""What a call costs and leaves on the GPU. These tests need the GPU to themselves."""

import gc
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import megac
from megac.generation.adapter import engine_of
from megac.measure.first_token import stock_graph_seconds
from megac.measure.verify import continuation, greedy, random_prompts
from megac.runtime import prefill
from tests import real, tiny
from tests.gpu.peak import used_bytes

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def take_cached_memory():
    """Tensors that fill the gaps earlier tests left in torch's segments. The driver counts a gap as used."""
    gc.collect(), torch.cuda.empty_cache()
    stream = torch.cuda.current_stream().cuda_stream
    segments = [s for s in torch.cuda.memory_snapshot() if s["segment_type"] == "large" and s["stream"] == stream]
    gaps = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps]


def test_memory_beyond_the_weights_and_the_kv_cache(llama):
    _taken, before = take_cached_memory(), used_bytes()
    compiled = megac.compile(llama)

    def extra(prompt_length):
        continuation(compiled, *random_prompts(compiled, [prompt_length]), 128)
        return used_bytes() - before - sum(cache.storage.nbytes for cache in engine_of(compiled).pool.kept)

    decoding, prefilling = extra(3), extra(128)
    print(f"{decoding / 1e6:.1f} MB beyond the weights and the KV cache; {prefilling / 1e6:.1f} MB after a prefill")
    assert 0 <= decoding < 128e6


def test_a_call_is_two_launches(llama):
    compiled = megac.compile(llama)
    continuation(compiled, [1, 2, 3], 200)

    def kernels(new_tokens):
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            continuation(compiled, [1, 2, 3], new_tokens)
        events = [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        return [event.name for event in events if not event.name.startswith(("Memcpy", "Memset"))]

    short, long = kernels(2), kernels(200)
    print(f"\nkernels of a call: {len(long)}")
    assert long.count("megac_decode") == 2  # one for the prompt's rows, and one for all the later tokens
    assert short == long  # the others prepare the arguments and check the weights


def test_a_thousand_prompt_lengths_keep_bounded_memory(llama):
    compiled = megac.compile(llama, frozen=True)
    engine = engine_of(compiled)
    greedy(compiled, random_prompts(compiled, [2100]), 1)  # so the tables and cuBLAS's own workspace are there
    engine.pool.kept.clear()
    _taken, before = take_cached_memory(), used_bytes()
    megac.warm_up(compiled, max_tokens=2048)  # so that the short buckets have both their forms
    for length in range(10, 2010, 2):
        greedy(compiled, random_prompts(compiled, [length], seed=length), 1)
    engine.pool.kept.clear()
    gc.collect(), torch.cuda.empty_cache()
    kept = used_bytes() - before
    print(f"{kept / 1e6:.1f} MB are kept after 1,000 prompt lengths")
    assert len(engine.prefill._recorded) > len(prefill.BUCKETS) and kept < 256 << 20


def test_two_runs_give_the_same_bits(llama):
    runs = []
    for _ in range(2):
        compiled = megac.compile(llama)
        stepped = greedy(
            compiled, random_prompts(compiled, [50]), 300, output_logits=True, return_dict_in_generate=True
        )
        assert torch.equal(greedy(compiled, random_prompts(compiled, [50]), 300), stepped.sequences)
        runs.append(torch.cat(stepped.logits).view(torch.int32))
    assert torch.equal(*runs)


def test_weights_are_shared_and_followed():
    model = tiny.model("llama").cuda()
    compiled = megac.compile(model, precision="exact")
    before = continuation(compiled, [1, 2, 3], 16)
    model.model.layers[1].mlp.up_proj.weight.mul_(-1)
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert before != continuation(compiled, [1, 2, 3], 16) == continuation(tiny.reference(model), [1, 2, 3], 16)
    assert compiled.generate(torch.tensor([[1, 2]]), max_new_tokens=2).device.type == "cpu"


def test_too_little_memory_is_one_clear_error(llama):
    wide, compiled = tiny.build("llama", vocab_size=1 << 18), megac.compile(llama)
    ballast = take_cached_memory()
    ballast.append(torch.empty(torch.cuda.mem_get_info()[0] - (48 << 20), dtype=torch.uint8, device="cuda"))
    with pytest.raises(megac.DeviceError, match=r"too little GPU memory for a KV cache.*shorter context"):
        continuation(compiled, [1], 4000)
    with pytest.raises(megac.DeviceError, match="too little GPU memory for the model's weights"):
        megac.compile(wide, device="cuda", dtype="float32")
    del ballast
    torch.cuda.empty_cache()
    assert len(continuation(compiled, [1], 4)) == 5


@pytest.mark.parametrize("rows", [1, 3])
def test_a_gpu_that_is_ever_fuller_gives_the_tokens_or_a_device_error(rows):
    compiled = megac.compile(tiny.model("llama").cuda())
    ids, outcomes = torch.tensor(random_prompts(compiled, [40] * rows), device="cuda"), set()
    expected = greedy(compiled, ids, 8).tolist()
    engine_of(compiled).release()
    ballast = take_cached_memory()
    for size in (1 << shift for shift in range(36, 8, -1)):
        with suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        if size <= 1 << 22:
            try:
                outcomes.add(compiled.generate(ids, max_new_tokens=8).tolist() == expected)
            except megac.DeviceError as error:
                outcomes.add("too little GPU memory" in str(error) and "refused")
            engine_of(compiled).release()
    del ballast
    torch.cuda.empty_cache()
    assert "refused" in outcomes and False not in outcomes and greedy(compiled, ids, 8).tolist() == expected


def test_a_sticky_error_is_a_device_error():
    """In a process of its own, which can never use the GPU again."""
    script = """if True:
        import gc, megac, pytest, torch
        from tests import tiny
        compiled, ids = megac.compile(tiny.model("llama").cuda()), torch.tensor([[1, 2]])
        compiled.generate(ids, max_new_tokens=2)
        def out_of_bounds(ids, scores):
            torch.cuda._sleep(10**8)  # so that the host has queued the next step before the fault comes
            return scores + scores[:, ids[0, :1] + 10**6]
        for processors in [out_of_bounds], []:
            with pytest.raises(megac.DeviceError, match="restart"):
                compiled.generate(ids, max_new_tokens=4, logits_processor=processors)
        gc.collect()  # freeing what the calls held must not abort the process
        print("both raised", flush=True)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=real.ROOT, capture_output=True, text=True, timeout=200)
    assert "both raised" in result.stdout, result.stderr[-2000:]


def test_a_forward_that_no_graph_can_hold_has_no_yardstick_and_does_no_harm(caplog):
    compiled = megac.compile(tiny.model("llama").cuda())
    assert stock_graph_seconds(compiled, 16, 1) > 0
    with compiled.lm_head.register_forward_hook(lambda module, args, logits: logits * logits.max().item()):
        assert stock_graph_seconds(compiled, 16, 1) is None
    assert "cannot be put into a CUDA graph" in caplog.text
    assert torch.rand(8, device="cuda").unique().numel() == 8


def recorded_buckets():
    compiled = megac.compile(tiny.model("llama").cuda())
    for seed in range(2):
        continuation(compiled, *random_prompts(compiled, [40], seed), 1)
    return [form.tokens for form in engine_of(compiled).prefill._recorded]


def test_a_failed_capture_leaves_the_tokens_and_the_random_generator_as_they_were(monkeypatch, caplog):
    def clash(steps, frame):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # as another thread might
        run_steps(steps, frame)

    compiled, run_steps = megac.compile(tiny.model("llama").cuda(), precision="exact"), prefill._run_steps
    monkeypatch.setattr(prefill, "_run_steps", clash)
    torch.manual_seed(0)
    expected = torch.rand(8, device="cuda")
    torch.manual_seed(0)
    for (prompt,) in (random_prompts(compiled, [40], seed) for seed in range(3)):
        assert continuation(compiled, prompt, 2) == continuation(tiny.reference(compiled), prompt, 2)
    assert caplog.text.count("cannot record a CUDA graph") == 1
    assert torch.rand(8, device="cuda").equal(expected)
    monkeypatch.undo()
    assert recorded_buckets() == [64]  # another model is not held back


def test_graphs_are_recorded_beside_one_that_the_program_captured_in_inference_mode():
    with torch.inference_mode(), torch.cuda.graph(own := torch.cuda.CUDAGraph()):
        noise = torch.rand(8, device="cuda")
    assert recorded_buckets() == [64]
    with torch.inference_mode():
        own.replay()
    assert noise.unique().numel() == 8

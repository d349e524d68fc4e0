"""The API over the real worker, on tiny models."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import megac
from tests import tiny
from tests.generation import test_seeing as seeing
from tests.serve.servers import HELLO, on_a_thread, smollm2_tokenizer
from tests.serve.test_requests import data_url, image, refusal, user
from tests.waiting import until

PROMPT = [504, 3575, 282, 4649, 314]


def talker():
    return tiny.build("llama", vocab_size=49152, hidden_size=32, num_hidden_layers=1, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def reference():
    return tiny.reference(talker())


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def client(request):
    model = megac.compile(talker(), precision="exact", device=request.param, frozen=True)
    with on_a_thread(model, smollm2_tokenizer(), max_queue=4) as client:
        yield client


def greedy(reference, prompt, count, **settings):
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **settings)
    return tokens[0, len(prompt) :].tolist()


def text_of(tokens):
    return smollm2_tokenizer().decode(tokens)


def test_each_prompt_gets_transformers_text(client, reference):
    prompts = [PROMPT, PROMPT[:2], [7] * 40]
    reply = client.complete(prompts, temperature=0, max_tokens=6, extra_body={"repetition_penalty": 1.3})
    expected = [text_of(greedy(reference, prompt, 6, repetition_penalty=1.3)) for prompt in prompts]
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(text, "length") for text in expected]


def test_logprobs_in_both_forms(client, reference):
    prompt = smollm2_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, return_dict=True).input_ids
    tokens = greedy(reference, prompt, 3)
    top = reference(torch.tensor([prompt + tokens])).logits[0, -4:-1].log_softmax(1).topk(2)
    options = dict(temperature=0, max_tokens=3, logprobs=True, top_logprobs=2)
    whole = client.chat(**options).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in client.chat(**options, stream=True)]
    for entries in (whole, [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]):
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == text_of(tokens)
        found = torch.tensor([[entry.logprob, entry.top_logprobs[1].logprob] for entry in entries])
        torch.testing.assert_close(found, top.values, atol=1e-3, rtol=0)
    old = client.complete(prompt, temperature=0, max_tokens=3, logprobs=2).choices[0].logprobs
    assert old.tokens == [text_of([token]) for token in tokens]
    assert old.text_offset == [len(text_of(tokens[:k])) for k in range(3)]
    assert old.token_logprobs == pytest.approx(top.values[:, 0].tolist(), abs=1e-3)
    assert [list(each) for each in old.top_logprobs] == [[text_of([t]) for t in row] for row in top.indices.tolist()]


def test_a_seed_repeats_beside_other_requests(client):
    def texts(seed):
        return [choice.message.content for choice in client.chat(seed=seed, n=2, max_tokens=4, top_p=0.9).choices]

    alone = texts(1)
    with ThreadPoolExecutor(2) as threads:
        again, other = threads.map(texts, (1, 2))
    assert alone == again and len({*alone, *other}) == 4


def test_bias_and_the_end_token(client):
    ending = dict(temperature=0, max_tokens=5, logit_bias={"2": 100})
    ends = [client.chat(**ending, extra_body=extra) for extra in ({}, {"min_tokens": 2}, {"ignore_eos": True})]
    found = [(reply.usage.completion_tokens, reply.choices[0].finish_reason) for reply in ends]
    assert found == [(1, "stop"), (3, "stop"), (5, "length")]


def test_a_prefix_is_reused(client):
    prompt = list(range(100, 300))
    first, second = (client.complete([*prompt, last], max_tokens=1).usage for last in (5, 6))
    assert first.prompt_tokens_details.cached_tokens == 0 and 128 <= second.prompt_tokens_details.cached_tokens <= 200


def test_the_context_is_the_models_own(client):
    assert client.openai.models.list().data[0].max_model_len == 4096
    assert refusal(client.post(prompt=[5] * 4096))["code"] == "context_length_exceeded"


def test_clients_that_leave_free_a_full_queue(client):
    with client.sent(n=12, ignore_eos=True, temperature=0):
        until(lambda: client.metric("megac_waiting_sequences") == 4)
        assert refusal(client.post(), 429)["code"] == "queue_full"
    until(lambda: client.metric("megac_running_sequences") == 0)
    assert client.chat(max_tokens=1).usage.completion_tokens == 1


def test_an_image_goes_through_the_models_processor(device):
    from PIL import Image

    names = {seeing.IMAGE: "<image>", seeing.OPENS: "<opens>", seeing.CLOSES: "<closes>"}
    words = Tokenizer(models.WordLevel({names.get(k, f"w{k}"): k for k in range(256)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(image_token="<image>", boi_token="<opens>", eoi_token="<closes>")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", extra_special_tokens=special)
    tokenizer.chat_template = "{% for p in messages[0].content %}{{ p.text or '<opens>' }} {% endfor %}w8"
    pixels = hf.Gemma3ImageProcessorPil(size=dict(height=16, width=16))
    processor = hf.Gemma3Processor(pixels, tokenizer, image_seq_length=4)
    model = copy.deepcopy(seeing.built("gemma3"))
    reference, replies = tiny.reference(model), set()
    compiled = megac.compile(model, precision="exact", device=device, frozen=True)
    with on_a_thread(compiled, tokenizer, processor=processor) as client:
        for colour in ("white", "black"):
            messages = user({"type": "text", "text": "w3"}, image(data_url((20, 20), colour)))
            reply = client.chat(messages, temperature=0, max_tokens=8)
            inputs = processor(text="w3 <opens> w8", images=Image.new("RGB", (20, 20), colour), return_tensors="pt")
            tokens = reference.generate(**inputs, max_new_tokens=8, do_sample=False)[0, -8:]
            assert (
                reply.choices[0].message.content.split() == tokenizer.decode(tokens, skip_special_tokens=True).split()
            )
            assert reply.usage.prompt_tokens == inputs.input_ids.shape[1]
            replies.add(reply.choices[0].message.content)
        stray = user({"type": "text", "text": "<opens>"}, image(data_url((20, 20))))
        assert "processor" in refusal(client.post(messages=stray))["message"]
    assert len(replies) == 2

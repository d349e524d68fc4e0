"""Models that see: text alone, prompts with images, and `inputs_embeds`."""

import copy
from functools import cache
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

import megac
from megac.generation.shortcut import Shortcut
from megac.measure.verify import greedy, random_prompts
from tests import tiny
from tests.marks import slow_but

pytestmark = pytest.mark.filterwarnings("error::megac.FallbackWarning")

IMAGE, OPENS, CLOSES, VIDEO, AUDIO = range(250, 255)
TEXT = tiny.SMALL | dict(num_key_value_heads=2, head_dim=16, initializer_range=0.2, tie_word_embeddings=False)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2], partial_rotary_factor=1.0)
QWEN_TOWER = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, patch_size=4, out_hidden_size=64)
QWEN = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=OPENS, vision_end_token_id=CLOSES)
DELTA = dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=16, linear_value_head_dim=16)
WINDOWS = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])
PER_LAYER = dict(vocab_size_per_layer_input=256, hidden_size_per_layer_input=16, global_head_dim=32, pad_token_id=0)
CONFIGS = {
    "qwen3_vl": dict(
        QWEN,
        text_config=dict(TEXT, rope_parameters=MROPE),
        vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0]),
    ),
    "qwen3_5": dict(
        QWEN,
        text_config=dict(TEXT, **DELTA, rope_parameters=MROPE, layer_types=["linear_attention", "full_attention"]),
        vision_config=QWEN_TOWER,
    ),
    "gemma3": dict(
        text_config=TEXT | WINDOWS,
        vision_config=dict(TOWER, image_size=16),
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    ),
    "gemma4": dict(
        text_config=dict(TEXT, **WINDOWS, **PER_LAYER, use_bidirectional_attention="vision"),
        vision_config=dict(TOWER, num_key_value_heads=2, head_dim=16, pooling_kernel_size=2, position_embedding_size=8),
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        audio_token_id=AUDIO,
    ),
    "mistral3": dict(
        text_config=dict(TEXT, model_type="mistral"),
        vision_config=dict(TOWER, model_type="pixtral", image_size=16, head_dim=16),
        image_token_index=IMAGE,
    ),
}


@cache
def built(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]), tie_word_embeddings=False)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.15) if parameter.dim() > 1 else parameter.add_(0.2 * torch.randn_like(parameter))
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model


@cache
def sides(kind, device):
    model = copy.deepcopy(built(kind)).to(device)
    return megac.compile(model, precision="exact"), tiny.reference(model)


def with_images(kind, device, rows=1, ending=(7, 8, 9)):
    """Each row has an image of 16 patches, as 4 tokens. Later rows are shorter, and padded."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.tensor(
        [[0] * k + [3, 4, 5][k:] + [OPENS, *[IMAGE] * 4, CLOSES][: 5 + bool(ending)] + [*ending] for k in range(rows)]
    )
    inputs, types = dict(input_ids=ids, attention_mask=(ids != 0).long()), (ids == IMAGE).long()
    if kind.startswith("qwen"):
        pixels, others = (16 * rows, 96), dict(image_grid_thw=torch.tensor([[1, 4, 4]] * rows), mm_token_type_ids=types)
    elif kind == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(rows, -1, -1)
        pixels, others = (rows, 16, 48), dict(image_position_ids=places, mm_token_type_ids=types)
    else:
        sizes = dict(image_sizes=torch.tensor([[16, 16]] * rows))
        pixels, others = (rows, 3, 16, 16), dict(token_type_ids=types) if kind == "gemma3" else sizes
    inputs |= others | dict(pixel_values=torch.rand(pixels, generator=generator).bfloat16().float())
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def assert_alike(model, reference, inputs, **settings):
    """Tokens from the kernel's own loop, and logits from a launch a token."""
    settings |= dict(max_new_tokens=10, do_sample=False)
    detailed = dict(output_logits=True, return_dict_in_generate=True)
    ours, theirs = (side.generate(**copy.deepcopy(inputs), **settings, **detailed) for side in (model, reference))
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=2e-4, rtol=0)
    assert torch.equal(model.generate(**copy.deepcopy(inputs), **settings), theirs.sequences)
    assert megac.last_call(model).route == "kernel"
    return ours


@pytest.mark.parametrize("kind", slow_but(CONFIGS, "qwen3_5", "gemma3"))
def test_text_and_images_give_the_references_tokens_from_one_compilation(kind, device):
    model, reference = sides(kind, device)
    for rows in 1, 2:
        seen = with_images(kind, device, rows)
        assert_alike(model, reference, seen)
        text = {name: x[:, :3] for name, x in seen.items() if name.endswith(("input_ids", "mask", "type_ids"))}
        assert_alike(model, reference, text)
    assert len(model._megac._entries) == 1


@pytest.mark.parametrize("kind", slow_but(CONFIGS, "qwen3_5"))
def test_a_second_turn_on_a_passed_cache_keeps_the_positions_after_an_image(kind, device):
    model, reference = sides(kind, device)
    first = assert_alike(model, reference, with_images(kind, device))
    ids = torch.cat([first.sequences, torch.arange(20, 32, device=device)[None]], 1)
    assert_alike(
        model,
        reference,
        dict(input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=first.past_key_values),
    )


@pytest.mark.parametrize("typed", [False, True])
def test_text_alone_takes_the_shortcut_except_right_after_an_image(typed, device):
    model, reference = sides("qwen3_vl", device)
    text, taken = [[3, 4, 5, 6]], []
    types = dict(mm_token_type_ids=torch.zeros(1, 4, dtype=torch.long, device=device)) if typed else {}
    greedy(model, text, 4, **types)
    for images in False, True, False:
        if images:
            model.generate(**with_images("qwen3_vl", device), max_new_tokens=1)
            assert model.model.rope_deltas.any()
        with mock.patch.object(Shortcut, "call", autospec=True, side_effect=Shortcut.call) as call:
            assert torch.equal(greedy(model, text, 4, **types), greedy(reference, text, 4, **types))
        assert not model.model.rope_deltas.any()
        taken.append(call.called)
    assert taken == [True, False, True]


def test_a_chunked_prefill_keeps_the_image(device):
    model, reference = sides("gemma3", device)
    inputs = with_images("gemma3", device) | dict(max_new_tokens=8, do_sample=False)
    assert torch.equal(model.generate(**inputs, prefill_chunk_size=4), reference.generate(**inputs))


def test_an_adapter_that_was_trained_on_the_text_model_loads(tmp_path):
    built("qwen3_5").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False)
    trained = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32"), config)
    trained.save_pretrained(tmp_path / "adapter")
    model = megac.compile(tmp_path / "adapter", dtype=torch.float32, device="cpu")
    assert torch.equal(greedy(model, [[3, 4, 5]], 8), greedy(trained.base_model.model, [[3, 4, 5]], 8))


def test_a_generated_placeholder_is_embedded_as_the_model_does(device):
    model, reference = sides("gemma4", device)
    assert_alike(model, reference, dict(input_ids=torch.tensor([[3, IMAGE, 4, VIDEO]], device=device)))


def test_a_penalty_leaves_out_a_placeholder_that_the_vocabulary_lacks(device):
    """transformers' own penalty indexes out of range there."""
    torch.manual_seed(0)
    text, vision = dict(TEXT, num_hidden_layers=1), dict(TOWER, image_size=8)
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=300
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval().to(device)
    inputs = dict(
        input_ids=torch.tensor([[3, *[300] * 4, 8]]).to(device), pixel_values=torch.ones(1, 3, 8, 8).to(device)
    )
    made = megac.compile(model, precision="exact").generate(**inputs, max_new_tokens=3, repetition_penalty=1 + 1e-6)
    assert made.tolist() == model.generate(**inputs, max_new_tokens=3).tolist()


def test_a_prompt_that_ends_within_an_image_goes_to_transformers(device):
    model, _ = sides("gemma3", device)
    with pytest.warns(megac.FallbackWarning, match="ends within an image"):
        model.generate(**with_images("gemma3", device, ending=()), max_new_tokens=2)


@pytest.mark.parametrize("kind", slow_but(CONFIGS, "mistral3"))
def test_a_checkpoint_loads_with_its_vision_tower(kind, tmp_path, device):
    built(kind).save_pretrained(tmp_path)
    model = megac.compile(tmp_path, precision="exact", device=device)
    assert type(model).__name__ == type(built(kind)).__name__
    assert_alike(model, sides(kind, device)[1], with_images(kind, device))


def test_the_image_text_to_text_pipeline(device):
    names = {IMAGE: "<image>", OPENS: "<opens>", CLOSES: "<closes>"}
    words = Tokenizer(models.WordLevel({names.get(k, f"w{k}"): k for k in range(256)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(image_token="<image>", boi_token="<opens>", eoi_token="<closes>")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", extra_special_tokens=special)
    pixels = hf.Gemma3ImageProcessorPil(size=dict(height=16, width=16))
    processor = hf.Gemma3Processor(pixels, tokenizer, image_seq_length=4)
    model, _ = sides("gemma3", device)
    replies = [
        hf.pipeline("image-text-to-text", model=side, processor=processor, device=device)(
            images=Image.new("RGB", (20, 20), colour),
            text="w3 <opens> w7 w8",
            generate_kwargs=dict(max_new_tokens=8, do_sample=False),
        )[0]["generated_text"]
        for colour in ("white", "black")
        for side in sides("gemma3", device)
    ]
    assert replies[0] == replies[1] != replies[2] == replies[3] and megac.last_call(model).route == "kernel"


@pytest.mark.parametrize("name", slow_but(["llama", "mixed-windows", "gpt2", "delta"], "mixed-windows", "delta"))
def test_inputs_embeds_run_in_the_kernel(name, pair):
    model, reference = pair(name)
    embeddings = torch.randn(2, 21, 64, generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = (torch.arange(21) >= torch.tensor([[0], [17]])).long().to(model.device)
    assert_alike(model, reference, dict(inputs_embeds=embeddings[:1, :1]))
    first = assert_alike(model, reference, dict(inputs_embeds=embeddings, attention_mask=mask), pad_token_id=0)
    longer = torch.cat([embeddings, reference.get_input_embeddings()(first.sequences), embeddings[:, :2]], 1)
    mask = torch.nn.functional.pad(mask, (0, 12), value=1)
    inputs = dict(inputs_embeds=longer, attention_mask=mask, past_key_values=first.past_key_values)
    assert_alike(model, reference, inputs, pad_token_id=0)
    penalised = (
        side.generate(inputs_embeds=embeddings[:1], max_new_tokens=9, repetition_penalty=3.0)
        for side in (model, reference)
    )
    assert torch.equal(*penalised)
    (prompt,) = random_prompts(model, [21])
    assert torch.equal(greedy(model, [prompt], 4), greedy(reference, [prompt], 4))


def test_inputs_embeds_of_another_width_are_refused(pair):
    model, _ = pair("llama")
    with pytest.raises(megac.InputError, match=r"inputs_embeds must be floats of shape \[batch, length, 64\]"):
        model.generate(inputs_embeds=torch.zeros(1, 3, 65), max_new_tokens=2)


LONGROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)


def with_longrope():
    """An image takes 4 tokens, and the RoPE changes at 32."""
    lengths = dict(max_position_embeddings=128, original_max_position_embeddings=32)
    ends = dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
    text = dict(TEXT, model_type="phi3", num_hidden_layers=1, rope_parameters=dict(LONGROPE), **lengths, **ends)
    tower = dict(TOWER, model_type="clip_vision_model", image_size=8)
    config = AutoConfig.for_model(
        "llava", text_config=text, vision_config=tower, image_token_index=IMAGE, vision_feature_layer=-1
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).requires_grad_(False).eval()
    inputs = dict(input_ids=torch.tensor([[3, *[IMAGE] * 4, 8]]), pixel_values=torch.ones(1, 3, 8, 8))
    return megac.compile(model, precision="exact", device="cpu", frozen=True), inputs


def test_images_are_not_dropped_where_the_rope_changes():
    model, inputs = with_longrope()
    short = model.generate(**inputs, max_new_tokens=8)
    with pytest.warns(megac.FallbackWarning, match="changes its RoPE"):
        assert model.generate(**inputs, max_new_tokens=40)[:, :14].equal(short)

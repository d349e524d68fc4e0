"""The real checkpoints that tests use.

`python -m tests.real` saves small ones in `.models/`, for a GPU machine that has no network.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megac.measure.verify import PROMPTS

ROOT = Path(__file__).parent.parent
SHAPES = ROOT / "benchmarks" / "shapes"
SAVED = ROOT / ".models"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = str(SAVED / "pythia-14m") if (SAVED / "pythia-14m").is_dir() else "EleutherAI/pythia-14m"
CUT_LAYERS, CUT_VOCABULARY = 3, 6144


def smollm2_cut():
    """The folder of SmolLM2's real weights, cut to its first layers and vocabulary rows."""
    folder = SAVED / "smollm2-cut"
    if not (folder / "tokenizer.json").is_file():
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
        model.model.layers, model.config.num_hidden_layers = model.model.layers[:CUT_LAYERS], CUT_LAYERS
        model.resize_token_embeddings(CUT_VOCABULARY)
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return str(folder)


def prompts(name, vocabulary):
    return [
        [token % vocabulary for token in ids] for ids in AutoTokenizer.from_pretrained(name)(list(PROMPTS)).input_ids
    ]


if __name__ == "__main__":
    smollm2_cut()
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained("EleutherAI/pythia-14m").save_pretrained(SAVED / "pythia-14m")

"""Models with random weights, which time the shapes of a large model without its size."""

import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks.serving.cache import Run, once

_COMMON = {
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "random/Llama-3-8B-2-layers": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    # Mixtral-8x7B at a quarter of its width.
    "random/Mixtral-8-experts": {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": 49152,
    },
}


def random_model(name: str, tokenizer_folder: Path) -> Path:
    """A Hugging Face folder with the weights that transformers starts training from, and another model's tokenizer."""
    config = _COMMON | RANDOM_MODELS[name]

    def make(folder: Path, _: Run) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).save_pretrained(folder)
        # In the older spelling, which every converter reads.
        (folder / "config.json").write_text(json.dumps(config))
        _write_tokenizer(tokenizer_folder, folder, config["vocab_size"])

    return once(f"models/{name.replace('/', '--')}/original", make)


def _write_tokenizer(source: Path, folder: Path, size: int) -> None:
    """Padded with words that no text is split into, so that every token drawn has some text to stream."""
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{index}": index for index in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")

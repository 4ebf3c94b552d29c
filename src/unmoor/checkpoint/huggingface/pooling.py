"""The modules that sentence-transformers puts after a model, to make one embedding of its hidden states."""

from pathlib import Path
from typing import Any, Literal

from unmoor.checkpoint.containers.plain_json import load_json
from unmoor.checkpoint.containers.region import Region
from unmoor.checkpoint.huggingface.config import Config
from unmoor.checkpoint.record import Pooling
from unmoor.errors import CheckpointError

# Our name for a mode -> its name, and the flag that older releases set for it.
_MODES: dict[Literal["mean", "first", "last", "max"], tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
    "max": ("max", "pooling_mode_max_tokens"),
}
_MODULES = ["Transformer", "Pooling", "Normalize"]


def read_pooling(folder: Path) -> Pooling | None:
    if not (folder / "modules.json").exists():
        return None
    try:
        return _read_modules(folder)
    except CheckpointError as error:
        return Pooling("mean", refusal=str(error))


def _read_modules(folder: Path) -> Pooling:
    listed = load_json(Region.of(folder / "modules.json"), list)
    modules = [Config(module if isinstance(module, dict) else {}, "modules.json") for module in listed]
    kinds = [module.get("type", str).rpartition(".")[2] for module in modules]
    if kinds not in (_MODULES[:2], _MODULES):
        raise CheckpointError(
            f"modules.json lists {', '.join(kinds)}. Of sentence-transformers' modules, Unmoor implements "
            "Transformer, then Pooling, then optionally Normalize."
        )
    settings, tokenizer = _optional(folder / "sentence_bert_config.json"), _optional(folder / "tokenizer_config.json")
    if settings.flag("do_lower_case") and not tokenizer.flag("do_lower_case"):
        settings.refuse("do_lower_case")
    if (prompts := _optional(folder / "config_sentence_transformers.json")).flag("default_prompt_name"):
        prompts.refuse("default_prompt_name", "Remove it, and put the prompt in front of your texts.")
    # Newer releases keep the length in the tokenizer's settings, where a huge number means none.
    length = settings.number("max_seq_length", tokenizer.number("model_max_length", 2**31))
    mode = _mode(Config.read(folder / Path(modules[1].get("path", str)).name / "config.json"))
    return Pooling(mode, normalize=kinds == _MODULES, max_tokens=int(length) if length < 2**31 else None)


def pooling_files(pooling: Pooling, hidden_size: int) -> dict[str, Any]:
    """The JSON files that `read_pooling` reads."""
    if pooling.refusal:
        raise CheckpointError(f"{pooling.refusal} To write the model without them, remove modules.json.")
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(_MODULES[: 2 + pooling.normalize])
    ]
    flags = {flag: mode == pooling.mode for mode, (_, flag) in _MODES.items()}
    return {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": hidden_size, **flags},
        "sentence_bert_config.json": {"max_seq_length": pooling.max_tokens},
    }


def _optional(path: Path) -> Config:
    return Config.read(path) if path.exists() else Config({})


def _mode(config: Config) -> Literal["mean", "first", "last", "max"]:
    flags = [key for key in config.values if key.startswith("pooling_mode_") and config.flag(key)]
    asked = config.values.get("pooling_mode") or flags or "mean"
    for mode, (name, flag) in _MODES.items():
        if asked in (name, [name], [flag]):
            return mode
    raise CheckpointError(f"Unmoor does not implement the pooling {asked}. It knows mean, cls, lasttoken and max.")

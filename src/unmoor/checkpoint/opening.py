"""From a source to a Checkpoint: find the files, then the reader that knows them."""

from dataclasses import replace
from pathlib import Path

from unmoor.checkpoint.catalog import CATALOG
from unmoor.checkpoint.huggingface.reading import open_huggingface
from unmoor.checkpoint.quantized.reading import ADAPTER_REFUSAL, with_shared_inputs
from unmoor.checkpoint.record import Checkpoint, Supplied
from unmoor.checkpoint.sources import is_local, locate, open_tokenizer
from unmoor.errors import CheckpointError
from unmoor.model.graph import check_weights


def open_source(
    source: str | Path,
    tokenizer: str | Path | None,
    adapter: str | Path | None,
    heads: int | None,
    exact_merge: bool,
    fetch_tokenizer: bool,
) -> Checkpoint:
    path = locate(source)
    if not is_local(source) and (entry := CATALOG.get(str(source))) and entry.heads:
        tokenizer, heads = tokenizer or source, heads or entry.heads
    supplied = Supplied(open_tokenizer(tokenizer) if tokenizer else None, heads, exact_merge, fetch_tokenizer)
    checkpoint = _open_path(path, supplied, locate(adapter, "adapter") if adapter else None)
    if heads is not None and heads != checkpoint.spec.heads:
        raise CheckpointError(f"--heads is {heads}, but {source} records {checkpoint.spec.heads}. Leave the flag out.")
    check_weights(checkpoint.spec, checkpoint.weights)
    return with_shared_inputs(checkpoint)


def _open_path(path: Path, supplied: Supplied, adapter: Path | None) -> Checkpoint:
    folder = path.parent if path.name in ("config.json", "model.safetensors", "pytorch_model.bin") else path
    if (path.suffix.lower() == ".qnemo" and path.is_file()) or any(folder.glob("rank[0-9]*.safetensors")):
        from unmoor.checkpoint.quantized.trtllm.reading import open_trtllm

        if adapter:
            raise CheckpointError(ADAPTER_REFUSAL)
        return open_trtllm(folder, supplied.tokenizer)
    if (folder / "config.json").exists():
        checkpoint = open_huggingface(folder, adapter, supplied.exact_merge)
        if given := supplied.tokenizer:
            return replace(checkpoint, load_tokenizer=lambda: given, tokenizer_description=given.kind)
        return checkpoint
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{path} is a PEFT adapter. Name its base model, and pass this folder as --adapter.")

    from unmoor.checkpoint.megatron import open_megatron  # with YAML and the archives, which the above can do without

    if found := open_megatron(path, supplied, adapter):
        return found
    raise CheckpointError(
        f"{path} is not a checkpoint that Unmoor knows. It opens .nemo files, NeMo 2, Megatron-LM and Megatron-Bridge "
        "folders, TensorRT-LLM checkpoints, and Hugging Face folders with a config.json."
    )

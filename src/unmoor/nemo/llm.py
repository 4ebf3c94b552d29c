"""`nemo.collections.llm`'s functions."""

import json
from collections.abc import Sequence
from pathlib import Path

import unmoor
from unmoor.errors import UnmoorError
from unmoor.nemo.inference import InferenceRequest, SamplingParams, complete
from unmoor.nemo.layout import trainer_placement
from unmoor.nemo.lightning import Trainer, dtype_of
from unmoor.nemo.quantization import ExportConfig, QuantizationConfig, ptq
from unmoor.text_files import read_records

__all__ = ["ExportConfig", "QuantizationConfig", "generate", "ptq"]


def generate(
    path: str | Path,
    trainer: Trainer | None = None,
    prompts: list[str] | None = None,
    encoder_prompts: list[str] | None = None,
    input_dataset: str | Path | None = None,
    params_dtype: object = None,
    add_BOS: bool = False,
    max_batch_size: int = 4,
    random_seed: int | None = None,
    inference_batch_times_seqlen_threshold: int = 1000,
    inference_params: SamplingParams | None = None,
    text_only: bool = False,
    output_path: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    heads: int | None = None,
) -> Sequence[InferenceRequest | str | None]:
    """Continues `prompts`, or the `input` of each JSON line of `input_dataset`.

    `max_batch_size` and `inference_batch_times_seqlen_threshold` have no effect: the engine sizes its own batches.
    `tokenizer` and `heads` are for a checkpoint that lacks them, as in `unmoor.load`.
    """
    if encoder_prompts is not None:
        raise UnmoorError("encoder_prompts is for encoder-decoder models such as T5, which Unmoor does not run.")
    if input_dataset is not None and prompts is None:
        records = read_records(Path(input_dataset), "input")
    elif prompts is not None and input_dataset is None:
        records = [{"input": prompt} for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
    else:
        raise UnmoorError("Give either prompts or input_dataset.")
    if output_path is not None and (Path(output_path).is_dir() or not Path(output_path).parent.is_dir()):
        raise UnmoorError(f"output_path must name a file in a folder that exists, not {output_path}.")
    params = inference_params or SamplingParams(num_tokens_to_generate=512)
    unmoor.Settings(seed=random_seed, **params.settings())  # a mistake is reported before the model is loaded
    trainer = trainer or Trainer()
    dtype = dtype_of(params_dtype) or trainer.params_dtype
    with unmoor.load(path, tokenizer=tokenizer, dtype=dtype, heads=heads, **trainer_placement(trainer)) as model:
        requests = complete(model, [record["input"] for record in records], params, add_BOS, random_seed)

    if output_path is not None:
        for record, request in zip(records, requests, strict=True):
            if input_dataset is not None:
                record["label"] = record.pop("output", None)
            record["prediction"] = request.generated_text
        Path(output_path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return [request.generated_text if text_only else request for request in requests]

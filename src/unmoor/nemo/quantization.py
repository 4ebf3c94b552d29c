"""NeMo's post-training quantization: `ptq` and its two configs, with the names of early and late releases."""

from dataclasses import KW_ONLY, InitVar, dataclass
from pathlib import Path
from typing import TypeVar

import unmoor
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.quantized.export import Export, Format
from unmoor.checkpoint.quantized.writing import check_output
from unmoor.engine.request import whole_number
from unmoor.errors import UnmoorError
from unmoor.nemo.lightning import dtype_of
from unmoor.quantize.settings import Recipe
from unmoor.suggestions import unknown_name

T = TypeVar("T")

_FORMATS: dict[str, Format] = {
    "trtllm": "trtllm",
    "hf": "modelopt",
    "modelopt": "modelopt",
    "compressed-tensors": "compressed-tensors",
}
_GPT_TYPES = ("gpt", "gptnext")
_DECODER_TYPES = (*_GPT_TYPES, "llama", "qwen", "gemma", "phi3", "falcon")
_INPUT_FLOOR = 0.01  # NeMo's least scale for the inputs of a model of the gpt type
_SAMPLE_PROMPT = "Deep learning is"


@dataclass
class QuantizationConfig:
    algorithm: str | None = "fp8"  # None only exports
    awq_block_size: int = 128
    sq_alpha: float = 0.5
    enable_kv_cache: bool | None = None
    kv_cache_qformat: str = "fp8"
    calibration_dataset: str | None = None  # None has the model write its own text, so that no network is needed
    calibration_dataset_size: int = 512
    calibration_batch_size: int = 64
    calibration_seq_len: int = 128


@dataclass
class ExportConfig:
    path: str | Path
    export_format: str = "trtllm"
    dtype: object = "bf16"
    decoder_type: str | None = None
    inference_tp: int = 1
    inference_pp: int = 1
    generate_sample: bool = False
    _: KW_ONLY
    inference_tensor_parallel: InitVar[int | None] = None
    inference_pipeline_parallel: InitVar[int | None] = None

    def __post_init__(self, inference_tensor_parallel: int | None, inference_pipeline_parallel: int | None) -> None:
        self.inference_tp = _either(
            1, inference_tp=self.inference_tp, inference_tensor_parallel=inference_tensor_parallel
        )
        self.inference_pp = _either(
            1, inference_pp=self.inference_pp, inference_pipeline_parallel=inference_pipeline_parallel
        )


def ptq(
    model_path: str | Path | None = None,
    export_config: ExportConfig | None = None,
    calibration_tp: int = 1,
    calibration_pp: int = 1,
    num_layers_in_first_pipeline_stage: int | None = None,
    num_layers_in_last_pipeline_stage: int | None = None,
    devices: int | None = None,
    num_nodes: int | None = None,
    quantization_config: QuantizationConfig | None = None,
    forward_loop: object = None,
    tokenizer_path: str | Path | None = None,
    legacy_ckpt: bool = False,
    trust_remote_code: bool = False,
    *,
    nemo_checkpoint: str | Path | None = None,
    calib_tp: int | None = None,
    calib_pp: int | None = None,
    adapter: str | Path | None = None,
    heads: int | None = None,
    device: str = "auto",
) -> Path:
    """Quantizes a checkpoint, prints what that lost, and returns `export_config.path`.

    The stages' layers, `num_nodes`, `legacy_ckpt` and `trust_remote_code` have no effect: one process takes one block
    at a time, and no code of a checkpoint's is run. `adapter`, `heads` and `device` are as in `unmoor.load`.
    """
    from unmoor.quantize.pipeline import quantize

    if (source := _either(None, model_path=model_path, nemo_checkpoint=nemo_checkpoint)) is None:
        raise UnmoorError("model_path=... (or nemo_checkpoint=...) is required.")
    if export_config is None:
        raise UnmoorError("export_config.path=... is required.")
    if forward_loop is not None:
        raise UnmoorError(
            "forward_loop needs a Megatron model to call, and there is none. "
            "Put its text in a file, and name that as quantization_config.calibration_dataset."
        )
    tensor = whole_number("calibration_tp", _either(1, calibration_tp=calibration_tp, calib_tp=calib_tp), 1)
    pipeline = whole_number("calibration_pp", _either(1, calibration_pp=calibration_pp, calib_pp=calib_pp), 1)
    export, out = _export(export_config), Path(export_config.path).expanduser()
    settings = quantization_config or QuantizationConfig()
    _recipe(settings, is_gpt=False)  # mistakes are reported before any download
    check_output(out)
    if export_config.decoder_type is None:  # NeMo's gpt type has LayerNorm and one branch after the other
        spec = open_checkpoint(source, tokenizer_path, adapter, heads).spec
        is_gpt = spec.norm == "layer" and spec.block == "pre_norm"
    else:
        is_gpt = export_config.decoder_type in _GPT_TYPES

    report = quantize(
        source,
        out,
        _recipe(settings, is_gpt),
        format=export.format,
        tensor_parallel=export.tensor_parallel,
        pipeline_parallel=export.pipeline_parallel,
        dtype=export.dtype,
        device=device,
        most_devices=max(tensor * pipeline, 1 if devices is None else whole_number("devices", devices, 1)),
        tokenizer=tokenizer_path,
        adapter=adapter,
        heads=heads,
    )
    if report:
        print(report.table())
    if export_config.generate_sample:
        with unmoor.load(out, device=device) as model:
            print(_SAMPLE_PROMPT + model.generate([_SAMPLE_PROMPT], max_tokens=30, temperature=0)[0].text)
    return out


def _either(default: T, **spellings: T | None) -> T:
    """The value of a setting that has two names."""
    given = {name: value for name, value in spellings.items() if value is not None and value != default}
    if len(set(map(str, given.values()))) > 1:
        raise UnmoorError(f"{' and '.join(given)} are the same setting, but differ. Give only one.")
    return next(iter(given.values()), default)


def _export(config: ExportConfig) -> Export:
    if not str(config.path):
        raise UnmoorError("export_config.path is empty. Name a new folder.")
    if config.export_format == "nemo":
        raise UnmoorError(f"Unmoor does not write export_format=nemo. Choose from {', '.join(_FORMATS)}.")
    if config.export_format not in _FORMATS:
        raise UnmoorError(unknown_name("export_format", str(config.export_format), _FORMATS))
    if config.decoder_type not in (None, *_DECODER_TYPES):
        raise UnmoorError(unknown_name("decoder_type", str(config.decoder_type), _DECODER_TYPES))
    return Export(_FORMATS[config.export_format], config.inference_tp, config.inference_pp, dtype_of(config.dtype))


def _recipe(config: QuantizationConfig, is_gpt: bool) -> Recipe:
    algorithm = None if config.algorithm in ("no_quant", "none") else config.algorithm
    if config.kv_cache_qformat != "fp8":
        raise UnmoorError(f"kv_cache_qformat={config.kv_cache_qformat} is not implemented. Use fp8.")
    if algorithm is None:  # as in NeMo, the calibration's keys are then not read
        return Recipe(algorithm=None, kv_cache=bool(config.enable_kv_cache))
    by_default = "int8" not in str(algorithm) and not is_gpt
    return Recipe(
        algorithm=algorithm,
        calibration=config.calibration_dataset,
        samples=config.calibration_dataset_size,
        sequence_length=config.calibration_seq_len,
        batch_size=config.calibration_batch_size,
        group=config.awq_block_size if str(algorithm).endswith("awq") else None,
        smoothing_alpha=config.sq_alpha if algorithm == "int8_sq" else Recipe.smoothing_alpha,
        kv_cache=by_default if config.enable_kv_cache is None else config.enable_kv_cache,
        input_floor=_INPUT_FLOOR if is_gpt and algorithm in ("fp8", "int8_sq") else 0.0,
    )

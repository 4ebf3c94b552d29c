"""`unmoor quantize` and `unmoor evaluate`."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unmoor.checkpoint.quantized.export import Format
from unmoor.choices import DType
from unmoor.cli.checkpoints import AsJson
from unmoor.cli.options import AdapterOption, HeadsOption, Loading, Source, TokenizerOption, flattened

if TYPE_CHECKING:
    from unmoor.quantize.evaluation import Report


def _flag(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Recipe", **details)


@dataclass(frozen=True)
class RecipeFlags:
    """The fields of `Recipe`, which has the defaults."""

    algorithm: Annotated[str, _flag("int4, fp8, fp8_dynamic, int8, int8_sq, int4_awq, w4a8_awq or none.")] = "int4"
    calibration: Annotated[
        str | None,
        _flag(
            "Text, JSON, JSON Lines or Parquet; cnn_dailymail, wikitext or hf:ID. By default the model writes its own.",
            metavar="FILE",
        ),
    ] = None
    fast: Annotated[bool, _flag("Trade some accuracy for a much shorter run.", "--fast")] = False
    bits: Annotated[float | None, _flag("int4's budget for each weight of the blocks; by default 4.75.")] = None
    group: Annotated[int | None, _flag("Weights that share a scale; by default chosen by int4, 128 for AWQ.")] = None
    smoothing_alpha: Annotated[float | None, _flag("int8_sq's exponent; by default 0.5.")] = None
    kv_cache: Annotated[bool, _flag("Also calibrate scales for an FP8 KV cache.", "--kv-cache")] = False
    samples: Annotated[int | None, _flag("Samples to calibrate on; by default 32,768 tokens' worth.")] = None
    sequence_length: Annotated[int | None, _flag("The most tokens in a sample; by default 512.")] = None
    seed: Annotated[int, _flag("Decides which text is written or drawn.")] = 0


@flattened
def quantize(
    source: Source,
    out: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    flags: RecipeFlags,
    format: Annotated[Format, typer.Option(help="The layout of the files.")] = "compressed-tensors",
    tensor_parallel: Annotated[int, typer.Option(help="Ranks to split a trtllm checkpoint over.", min=1)] = 1,
    pipeline_parallel: Annotated[int, typer.Option(help="Stages to split a trtllm checkpoint into.", min=1)] = 1,
    dtype: Annotated[DType | None, typer.Option(help="The type of scales and unrounded tensors.")] = None,
    device: Annotated[str, typer.Option(help="Where to calibrate: auto, cpu or cuda[:N].")] = "auto",
    threads: Annotated[int | None, typer.Option(help="Threads on the CPU; by default, one per core.", min=1)] = None,
    as_json: AsJson = False,
    tokenizer: TokenizerOption = None,
    adapter: AdapterOption = None,
    heads: HeadsOption = None,
) -> None:
    """Write a calibrated checkpoint in fewer bits, and measure what it lost. Run it again to resume."""
    from unmoor.quantize import pipeline
    from unmoor.quantize.settings import Recipe

    given = {name: value for name, value in dataclasses.asdict(flags).items() if value is not None}
    given["algorithm"] = None if flags.algorithm == "none" else flags.algorithm
    report = pipeline.quantize(
        source,
        out,
        Recipe(**given),
        format=format,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        dtype=dtype,
        device=device,
        threads=threads,
        tokenizer=tokenizer,
        adapter=adapter,
        heads=heads,
    )
    if report:
        _print(report, as_json)


@flattened
def evaluate(
    source: Source,
    text: Annotated[Path, typer.Option(help="The text to predict.", metavar="FILE", show_default=False)],
    loading: Loading,
    against: Annotated[str | None, typer.Option(help="The original, to compare with.", metavar="SOURCE")] = None,
    samples: Annotated[int, typer.Option(help="The most windows to take from the start of the text.", min=1)] = 16,
    sequence_length: Annotated[int, typer.Option(help="Tokens in a window; its second half is scored.", min=2)] = 512,
    as_json: AsJson = False,
) -> None:
    """Measure a model's perplexity, size and speed, and how far its predictions are from its original's."""
    from unmoor.quantize import evaluation

    _print(
        evaluation.evaluate(source, text, against, samples=samples, length=sequence_length, **loading.keywords()),
        as_json,
    )


def _print(report: "Report", as_json: bool) -> None:
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else report.table())

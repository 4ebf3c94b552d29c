"""`quantize`: from a source to a written checkpoint, and the report of what it lost."""

import importlib.util
import logging
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

from unmoor.api import Source
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.quantized.export import Export, Format
from unmoor.checkpoint.quantized.writing import check_export, check_output, write_quantized
from unmoor.choices import DType
from unmoor.engine.request import whole_number
from unmoor.errors import UnmoorError
from unmoor.model.weights import is_quantized
from unmoor.quantize.documents import read_documents
from unmoor.quantize.evaluation import Report, require_decoder
from unmoor.quantize.settings import Recipe

logger = logging.getLogger(__name__)


def quantize(
    source: Source,
    out: Source,
    recipe: Recipe | None = None,
    *,
    format: Format = "compressed-tensors",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    dtype: DType | None = None,
    device: str = "auto",
    threads: int | None = None,
    most_devices: int = 1,
    tokenizer: Source | None = None,
    adapter: Source | None = None,
    heads: int | None = None,
) -> Report | None:
    """There is no report if the recipe only exports. The parallel sizes and `dtype` are those of the files written."""
    recipe, export = recipe or Recipe(), Export(format, tensor_parallel, pipeline_parallel, dtype)
    if recipe.algorithm and not importlib.util.find_spec("torch"):
        raise UnmoorError("Calibration needs PyTorch. Install it with: pip install 'unmoor[torch]'")
    if threads is not None:
        whole_number("threads", threads, 1)
    check_output(out := Path(out))  # these two come before the model's download
    documents = None if recipe.calibration is None else read_documents(recipe.calibration)
    checkpoint = open_checkpoint(source, tokenizer, adapter, heads)
    require_decoder(checkpoint, "calibrated")
    origin = {"source": _public_name(source), "adapter": adapter and _public_name(adapter)}
    if recipe.algorithm is None:
        check_export(checkpoint, out, export, algorithm=None)
        write_quantized(checkpoint, out, export, {**origin, "algorithm": None, **checkpoint.provenance})
        return None
    if is_quantized(checkpoint.weights):
        raise UnmoorError(f"{source} is quantized already. Start from the checkpoint that it was made from.")

    from unmoor.quantize.run import Run

    run = Run(checkpoint, documents, out, recipe, export, device, threads)
    if most_devices > 1:
        logger.info(
            "Calibrating on %s alone, not on %d devices: it takes one block at a time.", run.device, most_devices
        )
    calibration = "generated" if recipe.calibration is None else _public_name(recipe.calibration)
    return run.complete(origin | asdict(recipe) | {"calibration": calibration})


def _public_name(source: Source) -> str:
    """A checkpoint may be published, so it records neither local folders nor the key in a URL."""
    name = str(source)
    return name if name.startswith(("hf:", "ngc:")) else Path(urlsplit(name).path).name

"""`quantize`: from a source to a written checkpoint, and the report of what it lost."""

import importlib.util
import logging
from pathlib import Path

from unmoor.api import Source
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.quantized.export import DType, Export, Format
from unmoor.checkpoint.quantized.writing import check_export, check_output, write_quantized
from unmoor.errors import UnmoorError
from unmoor.model.weights import QuantizedTensor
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
    most_devices: int = 1,
    tokenizer: Source | None = None,
    adapter: Source | None = None,
    heads: int | None = None,
) -> Report | None:
    """There is no report if the recipe only exports. The parallel sizes and `dtype` are those of the files written."""
    recipe, export = recipe or Recipe(), Export(format, tensor_parallel, pipeline_parallel, dtype)
    if recipe.algorithm and not importlib.util.find_spec("torch"):
        raise UnmoorError("Calibration needs PyTorch. Install it with: pip install 'unmoor[torch]'")
    check_output(Path(out))  # before any download
    checkpoint = open_checkpoint(source, tokenizer, adapter, heads)
    require_decoder(checkpoint, "calibrated")
    if recipe.algorithm is None:
        check_export(checkpoint, Path(out), export, algorithm=None)
        write_quantized(checkpoint, Path(out), export, {"algorithm": None, "source": str(source)})
        return None
    if any(isinstance(tensor, QuantizedTensor) for tensor in checkpoint.weights.values()):
        raise UnmoorError(f"{source} is quantized already. Start from the checkpoint that it was made from.")

    from unmoor.quantize.run import Run

    run = Run(checkpoint, str(source), Path(out), recipe, export, device)
    if most_devices > 1:
        logger.info(
            "Calibrating on %s alone, not on %d devices: it takes one block at a time.", run.device, most_devices
        )
    return run.complete()

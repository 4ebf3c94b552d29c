"""The steps of a calibrated run, in order."""

import hashlib
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import unmoor
from unmoor.api import Model
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.cpu.machine import free_memory, trim_heap
from unmoor.backends.devices import place
from unmoor.backends.protocol import BackendOptions
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.quantized.export import Export
from unmoor.checkpoint.quantized.writing import check_export, write_quantized
from unmoor.checkpoint.record import Checkpoint
from unmoor.errors import UnmoorError
from unmoor.model.graph import build_graph
from unmoor.model.quantization import Scheme
from unmoor.quantize.calibration import Job
from unmoor.quantize.documents import Document
from unmoor.quantize.evaluation import Measures, Report, Scorer, sized, timed
from unmoor.quantize.model import Changes, planned_changes, quantize_graph
from unmoor.quantize.openings import DOCUMENTS
from unmoor.quantize.runner import Runner
from unmoor.quantize.samples import Samples, cut_samples, write_samples
from unmoor.quantize.schemes import AWQ_GROUP, choose_schemes
from unmoor.quantize.settings import ALGORITHMS, Recipe
from unmoor.quantize.workspace import Workspace, workspace_for

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.7  # of what is free, that a whole model may take


class Run:
    """Making one checks all that can be checked before the long work."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        documents: list[Document] | None,
        out: Path,
        recipe: Recipe,
        export: Export,
        device: str,
        threads: int | None,
    ) -> None:
        self.checkpoint, self.out, self.export, self.threads = checkpoint, out, export, threads
        self.device = torch.device(place(device).device_of(0))
        self.graph = build_graph(checkpoint.spec, checkpoint.weights)
        self.recipe = replace(recipe, sequence_length=min(recipe.sequence_length, checkpoint.spec.context_length))
        dtype = getattr(torch, export.dtype or checkpoint.weights["tokens.weight"].dtype.name)
        schemes = choose_schemes(self.graph, recipe, torch.finfo(dtype).bits)
        self.job = Job(self.recipe, schemes, dtype, export.holds_smoothing)
        check_export(self._with(planned_changes(self.graph, self.job)), out, export, algorithm=recipe.algorithm)
        _warn_of_other_groups(schemes.values(), recipe)
        self.tokenizer = checkpoint.load_tokenizer()
        self.given: tuple[Samples, Samples] | None = None
        if documents is not None:
            self.given = cut_samples(documents, self.tokenizer, self.recipe)
            if max(max(sample) for samples in self.given for sample in samples) >= checkpoint.spec.vocab_size:
                raise UnmoorError("The tokenizer gives tokens that the model lacks. Name its own with --tokenizer.")
        elif not _fits(sum(math.prod(tensor.shape) for tensor in checkpoint.weights.values())):
            raise UnmoorError(
                "The model cannot write its own calibration text, since it does not fit in memory even at 8 bits. "
                "Give a file or a data set as the calibration; all else takes one block at a time."
            )

    def complete(self, provenance: Mapping[str, Any]) -> Report:
        with _torch_threads(self.threads):
            held_out = self._write(provenance)
            logger.info("Wrote %s. Comparing it with the original, on held-out text...", self.out)
            return self._evaluate(held_out)

    def _write(self, provenance: Mapping[str, Any]) -> Samples:
        """Returns the samples that were held out."""
        with workspace_for(self.out, self._identity()) as workspace:
            samples, held_out = self.given or self._written_samples(workspace)
            runner = Runner(self.graph, self.device, _product_type(self.device))
            quantized = self._with(quantize_graph(runner, self.job, samples, workspace))
            used = {
                "samples": len(samples),
                "sequence_length": max(map(len, samples)),
                "tokens": sum(map(len, samples)),
            }
            write_quantized(quantized, self.out, self.export, {**provenance, **used})
        return held_out

    def _with(self, changes: Changes) -> Checkpoint:
        return replace(self.checkpoint, spec=changes.spec, weights={**self.checkpoint.weights, **changes.tensors})

    def _identity(self) -> str:
        """Tells this run from another one's leftovers. Every weight counts, since an adapter may change only a few."""
        text = self.given or self.tokenizer.encode("".join(DOCUMENTS))
        digest = hashlib.sha256(repr((unmoor.__version__, self.graph.spec, self.job, text)).encode())
        for name in sorted(self.graph.weights):
            digest.update(np.ascontiguousarray(self.graph.weights[name].read()).view(np.uint8).data)
        return digest.hexdigest()[:16]

    def _written_samples(self, workspace: Workspace) -> tuple[Samples, Samples]:
        if "samples" not in workspace:
            with self._engine(self.checkpoint, BackendOptions(quantize="int8")) as model:
                workspace.save("samples", write_samples(model, self.recipe))
        samples, held_out = workspace.load("samples")
        return samples, held_out

    def _engine(self, checkpoint: Checkpoint, options: BackendOptions) -> Model:
        trim_heap()
        graph = build_graph(checkpoint.spec, checkpoint.weights)
        return Model(CpuBackend(graph, replace(options, threads=self.threads)), self.tokenizer)

    @torch.no_grad()
    def _evaluate(self, samples: Samples) -> Report:
        """Judges the files as they were written, one block at a time. Only the timing needs a whole model."""
        written = open_checkpoint(self.out)
        results: list[Measures] = []
        with tempfile.TemporaryFile() as file:
            scorer = Scorer(samples, file)
            for checkpoint in (self.checkpoint, written):
                runner = Runner(build_graph(checkpoint.spec, checkpoint.weights), self.device, torch.float32)
                results.append(sized(scorer.score(runner.logits(samples), is_original=not results), checkpoint))
        original, measures = results
        if _fits(measures.weight_bytes or 0):
            with self._engine(written, BackendOptions(cache_tokens=4 * self.recipe.sequence_length + 256)) as model:
                measures = timed(measures, model, max(samples, key=len))
        else:
            logger.info("Its speed is left out, since the whole model does not fit in memory.")
        return Report(scorer.tokens, measures, original)


def _warn_of_other_groups(schemes: Iterable[Scheme], recipe: Recipe) -> None:
    wanted = recipe.group or AWQ_GROUP
    if ALGORITHMS[recipe.algorithm or ""].scales == "group" and (others := {s.group for s in schemes} - {wanted}):
        sizes = " or ".join(sorted(f"groups of {size}" if size else "a scale for each row" for size in others))
        logger.warning("Groups of %d do not divide every width of this model, so some matrices get %s.", wanted, sizes)


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fits(size: int) -> bool:
    return size < MEMORY_SHARE * free_memory()


def _product_type(device: torch.device) -> torch.dtype:
    """bfloat16 is exact enough to gather statistics in, and several times faster where the hardware has it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32

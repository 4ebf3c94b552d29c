"""What a model lost against its original, and what it gained. None of this needs PyTorch."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from unmoor.api import Model, Source, load
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.record import Checkpoint
from unmoor.engine.request import whole_number
from unmoor.errors import UnmoorError
from unmoor.model.weights import QuantizedTensor
from unmoor.quantize.progress import tracked
from unmoor.quantize.samples import Samples, windows
from unmoor.quantize.schemes import bits_of
from unmoor.text_files import read_text

TIMED_TOKENS = 32
_ROWS = 32  # of logits widened at once
_MOST_CHARACTERS = 32  # for each token, which bounds how much of a long text is tokenized


@dataclass(frozen=True)
class Measures:
    """One model's. What was not measured is None."""

    perplexity: float
    kl_divergence: float | None = None  # from the original's predictions, in nats for each token
    top1_agreement: float | None = None
    weight_bytes: int | None = None
    bits_per_weight: float | None = None  # in the blocks' matrices, scales and zero points included
    prompt_tokens_per_second: float | None = None
    output_tokens_per_second: float | None = None  # for one client


@dataclass(frozen=True)
class Report:
    tokens: int  # that were scored
    model: Measures
    original: Measures | None = None

    def table(self) -> str:
        rows: dict[str, tuple[str, Callable[[float], str]]] = {
            "perplexity": ("Perplexity", "{:.3f}".format),
            "kl_divergence": ("KL divergence", "{:.4f}".format),
            "top1_agreement": ("Top-1 agreement", "{:.1%}".format),
            "weight_bytes": ("Weights, MB", lambda size: f"{size / 1e6:,.1f}"),
            "bits_per_weight": ("Bits per weight in blocks", "{:.2f}".format),
            "prompt_tokens_per_second": ("Prompt tokens/s", "{:,.0f}".format),
            "output_tokens_per_second": ("Output tokens/s", "{:,.0f}".format),
        }
        columns = {"Original": self.original, "Model": self.model} if self.original else {"Model": self.model}
        lines = [[f"On {self.tokens:,} tokens", *columns]]
        for field, (label, show) in rows.items():
            values = [getattr(measures, field) for measures in columns.values()]
            if any(value is not None for value in values):
                lines.append([label, *("-" if value is None else show(value) for value in values)])
        return "\n".join(f"{label:<26}" + "".join(f" {cell:>11}" for cell in cells) for label, *cells in lines)


class Scorer:
    """Scores the second half of each sample, where every token has some context.

    The original's logits wait in `file`, so that the two models need not be in memory together.
    """

    def __init__(self, samples: Samples, file: IO[bytes]) -> None:
        self.samples, self._file = samples, file
        self.tokens = sum(len(sample[_scored(sample)]) for sample in samples)
        self._has_original = False

    def score(self, logits: Iterable[NDArray[Any]], is_original: bool = False) -> Measures:
        """`logits` has an array `[tokens, vocabulary]` for each sample."""
        surprise = divergence = agreed = 0.0
        self._file.seek(0)
        for sample, whole in zip(self.samples, logits, strict=True):
            rows, targets = whole[_scored(sample)], sample[_scored(sample).start + 1 :]
            original = np.load(self._file) if self._has_original else None
            if is_original:
                np.save(self._file, rows)
            for start in range(0, len(rows), _ROWS):
                got = _log_softmax(rows[start : start + _ROWS])
                surprise -= float(got[np.arange(len(got)), targets[start : start + _ROWS]].sum())
                if original is not None:
                    wanted = _log_softmax(original[start : start + _ROWS])
                    divergence += float((np.exp(wanted) * (wanted - got)).sum())
                    agreed += int((wanted.argmax(1) == got.argmax(1)).sum())
        compared = (divergence / self.tokens, agreed / self.tokens) if self._has_original else (None, None)
        self._has_original |= is_original
        return Measures(float(np.exp(surprise / self.tokens)), *compared)


def evaluate(
    source: Source, text: Source, against: Source | None = None, *, samples: int = 16, length: int = 512, **loading: Any
) -> Report:
    """Runs each model in the engine, on the first windows of a text. `loading` has the keywords of `unmoor.load`."""
    whole_number("samples", samples, 1)
    whole_number("length", length, 2)
    passage = read_text(Path(text))[: _MOST_CHARACTERS * samples * length]
    shared: dict[str, Any] = {
        key: loading[key] for key in ("tokenizer", "heads", "device", "threads") if key in loading
    }
    runs = [(source, loading)] if against is None else [(against, shared), (source, loading)]
    checkpoints = [
        open_checkpoint(name, own.get("tokenizer"), own.get("adapter"), own.get("heads")) for name, own in runs
    ]
    for checkpoint in checkpoints:
        require_decoder(checkpoint, "evaluated")
    length = min(length, *(checkpoint.spec.context_length for checkpoint in checkpoints))
    cut = [windows(checkpoint.load_tokenizer(), passage, length)[:samples] for checkpoint in checkpoints]
    if cut[0] != cut[-1] or checkpoints[0].spec.vocab_size != checkpoints[-1].spec.vocab_size:
        raise UnmoorError(f"{source} and {against} have different tokenizers, so their predictions cannot be compared.")
    if not passage.strip() or len(cut[0][0]) < 2:
        raise UnmoorError(f"{text} holds too little text to evaluate on.")

    results: list[Measures] = []
    with tempfile.TemporaryFile() as file:
        scorer = Scorer([window for window in cut[0] if len(window) > 1], file)
        for (name, own), checkpoint in zip(runs, checkpoints, strict=True):
            with load(name, **own) as model:
                logits = map(model.logits, tracked(f"Running {name}", scorer.samples))
                measures = scorer.score(logits, is_original=len(results) < len(runs) - 1)
                converted = own.get("quantize") or own.get("dtype")  # then the file's size is not the model's
                results.append(timed(measures if converted else sized(measures, checkpoint), model, scorer.samples[0]))
    return Report(scorer.tokens, *reversed(results))


def require_decoder(checkpoint: Checkpoint, verb: str) -> None:
    if not checkpoint.spec.causal or checkpoint.spec.head != "lm":
        raise UnmoorError(
            f"Only a model that generates text can be {verb}, and this {checkpoint.spec.family} model does not. "
            "It can be rounded as it loads, with --quantize int8."
        )


def sized(measures: Measures, checkpoint: Checkpoint) -> Measures:
    float_bits = 8 * checkpoint.weights["tokens.weight"].dtype.itemsize
    total = in_blocks = count = 0.0
    for name, tensor in checkpoint.weights.items():
        if isinstance(tensor, QuantizedTensor):
            bits = bits_of(tensor.scheme, tensor.shape, float_bits, tensor.read_stored().zeros is not None)
        else:
            bits = 8 * tensor.dtype.itemsize * math.prod(tensor.shape)
        total += bits
        if name.startswith("layers.") and len(tensor.shape) == 2:
            in_blocks, count = in_blocks + bits, count + math.prod(tensor.shape)
    return replace(measures, weight_bytes=round(total / 8), bits_per_weight=in_blocks / count)


def timed(measures: Measures, model: Model, sample: Sequence[int]) -> Measures:
    """The best of two tries, since the first also warms the model up."""
    new = min(TIMED_TOKENS, model.context_length // 2)
    prompt = list(sample)[: model.context_length - new]

    def seconds(ids: list[int], tokens: int, salt: str) -> float:
        started = time.perf_counter()
        model.generate([ids], max_tokens=tokens, ignore_eos=True, seed=0, cache_salt=salt)
        return time.perf_counter() - started

    return replace(
        measures,
        prompt_tokens_per_second=len(prompt) / min(seconds(prompt, 1, salt) for salt in "ab"),
        output_tokens_per_second=new / min(seconds(prompt[:1], new, salt) for salt in "ab"),
    )


def _scored(sample: Sequence[int]) -> slice:
    """The positions whose predictions count. The last has no next token to be judged by."""
    return slice((len(sample) - 1) // 2, len(sample) - 1)


def _log_softmax(rows: NDArray[Any]) -> NDArray[np.float64]:
    shifted = rows.astype(np.float64) - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))

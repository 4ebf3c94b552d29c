"""`load` and `Model`: Unmoor from Python."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.devices import place
from unmoor.backends.opening import open_backend
from unmoor.backends.protocol import Backend, BackendOptions
from unmoor.checkpoint.record import Checkpoint, Pooling
from unmoor.choices import DType, KvCache, Quantize
from unmoor.engine.channel import Channel, Reader, Stream
from unmoor.engine.core import Engine
from unmoor.engine.jobs import Embedding, Job, Scoring, generations
from unmoor.engine.prompts import PromptReader, Prompts, checked_ids, listed
from unmoor.engine.request import MAX_SEQUENCES, Output, Settings, real_number, whole_number
from unmoor.engine.sampling import Rules
from unmoor.engine.scheduler import Stats
from unmoor.errors import RequestError, UnmoorError
from unmoor.model.graph import Graph, build_graph
from unmoor.suggestions import unknown_name
from unmoor.text.tokenizer import Tokenizer

Source = str | Path
Messages = Sequence[Mapping[str, Any]]
Array = NDArray[np.float32]

_MOST_LOGITS_BYTES = 8 << 30


class Prediction(NamedTuple):
    """A candidate for a masked token."""

    text: str
    token_id: int
    probability: float


def load(
    source: Source,
    tokenizer: Source | None = None,
    adapter: Source | None = None,
    dtype: DType | None = None,
    quantize: Quantize | None = None,
    device: str = "auto",
    tensor_parallel: int = 1,
    *,
    pipeline_parallel: int = 1,
    threads: int | None = None,
    heads: int | None = None,
    chat_template: str | None = None,
    cache_tokens: int | None = None,
    kv_cache: KvCache | None = None,
    max_context: int | None = None,
    memory_share: float = 1.0,
    speculate: bool = True,
) -> "Model":
    """Opens a path, `hf:ID`, `ngc:ID` or catalog name, and readies it to run. docs/generating.md has the options."""
    from unmoor.checkpoint import open_checkpoint

    placement = place(device, tensor_parallel, pipeline_parallel)
    _check_choice("dtype", dtype, get_args(DType))
    _check_choice("quantize", quantize, get_args(Quantize))
    _check_choice("kv_cache", kv_cache, get_args(KvCache))
    for name, count in {"threads": threads, "heads": heads, "cache_tokens": cache_tokens}.items():
        if count is not None:
            whole_number(name, count, 1)
    real_number("memory_share", memory_share, 0.0001, 1)
    if chat_template is not None and not (isinstance(chat_template, str) and "{" in chat_template):
        # A file's name would be the whole prompt of every chat.
        raise UnmoorError(f"chat_template takes the text of a Jinja template, and {chat_template!r:.80} is none.")

    opener = partial(open_checkpoint, source, tokenizer, adapter, heads=heads, exact_merge=bool(dtype))
    checkpoint = opener()
    graph = _graph_of(checkpoint, max_context)
    with ThreadPoolExecutor(1) as helper:
        loading = helper.submit(checkpoint.load_tokenizer)
        if checkpoint.tokenizer_description is None:
            loading.result()  # says that there is none before the weights are read
        options = BackendOptions(dtype, quantize, threads, cache_tokens, memory_share, kv_cache)
        backend = open_backend(graph, partial(_open_graph, opener, max_context), options, placement)
    try:
        loaded = loading.result()
        return Model(
            backend,
            loaded if chat_template is None else loaded.replace(chat_template=chat_template),
            generation_config=checkpoint.generation_config,
            pooling=checkpoint.pooling,
            speculate=speculate,
            max_context=max_context,
        )
    except BaseException:
        backend.close()
        raise


def _graph_of(checkpoint: Checkpoint, max_context: int | None) -> Graph:
    """Back ends size their buffers by the graph's context, which only a table of positions fixes."""
    spec = checkpoint.spec
    context = _context_length(spec.context_length, max_context)
    return build_graph(dataclasses.replace(spec, context_length=context) if spec.rotary else spec, checkpoint.weights)


def _open_graph(opener: Callable[[], Checkpoint], max_context: int | None) -> Graph:
    return _graph_of(opener(), max_context)


class Model:
    """A running model. Any number of threads and event loops may call it at once; their work shares its steps."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        *,
        generation_config: Mapping[str, Any] | None = None,
        pooling: Pooling | None = None,
        speculate: bool = True,
        max_context: int | None = None,
        max_queued: int = 2 * MAX_SEQUENCES,
    ) -> None:
        self.spec, self.tokenizer = backend.spec, tokenizer
        self.generation_config = generation_config or {}
        self.pooling = pooling or Pooling("last" if self.spec.causal else "mean")
        self.context_length = _context_length(self.spec.context_length, max_context)
        configured = self.generation_config.get("eos_token_id")
        candidates = [tokenizer.eos_id, *(configured if isinstance(configured, list | tuple) else [configured])]
        self.eos_ids = frozenset(c for c in candidates if isinstance(c, int) and 0 <= c < self.spec.vocab_size)
        cache_tokens = backend.block_count * backend.block_size
        self._prompts = PromptReader(tokenizer, self.spec.vocab_size, self.context_length, cache_tokens)
        self._speculate, self._max_queued = speculate, max_queued
        self._engine = Engine(backend)
        weakref.finalize(self, self._engine.drop)

    def generate(self, prompts: Prompts, **settings: Any) -> list[Output]:
        """Continues one prompt or several, each a text or token ids. The keywords are the fields of `Settings`."""
        with self._generate(listed(prompts), _settings(settings), incremental=False) as stream:
            return sorted(stream, key=lambda output: output.index)

    def stream(self, prompts: Prompts, **settings: Any) -> Stream:
        """As `generate`, but in pieces as they are made. Leaving the loop stops the work."""
        return self._generate(listed(prompts), _settings(settings), incremental=True)

    def chat(self, messages: Messages, *, tools: Messages | None = None, **settings: Any) -> list[Output]:
        """Replies to a conversation, through the chat template. There is one Output for each of `n` samples."""
        return self.generate([self.chat_prompt(messages, tools)], **settings)

    def chat_prompt(self, messages: Messages, tools: Messages | None = None, **options: Any) -> list[int]:
        """The ids that `chat` continues. The options are those of `unmoor.text.chat.render_chat`."""
        from unmoor.text.chat import render_chat

        return render_chat(self.tokenizer, messages, tools=tools, **options)

    def embed(self, inputs: Prompts, normalize: bool | None = None) -> Array:
        """`[inputs, hidden size]`, pooled and by default normalized as the checkpoint says."""
        with self._embed(listed(inputs)) as reader:
            return self._stacked(reader, normalize)

    def embedding_prompts(self, inputs: Prompts) -> list[list[int]]:
        """The ids that `embed` reads. Texts are cut to a sentence-transformers model's own limit, if it has one."""
        if self.pooling.refusal:
            raise RequestError(self.pooling.refusal)
        prompts, most = listed(inputs), self.pooling.max_tokens
        if most:
            prompts = [self._prompts.truncated(p, most) if isinstance(p, str) else p for p in prompts]
        return self._prompts.read_all(prompts, "input")

    def logits(self, token_ids: Sequence[int], type_ids: Sequence[int] | None = None) -> Array:
        """`[tokens, vocabulary]`: for the next token, or from an encoder, for each token itself."""
        with self._score(token_ids, type_ids) as reader:
            [(_, logits)] = reader
        return logits

    def fill_mask(self, text: str, top: int = 5) -> list[list[Prediction]]:
        """For each mask token in the text, an encoder's likeliest tokens in its place."""
        ids = self._masked(text, top)
        return self._predictions(ids, self.logits(ids), top)

    def astream(self, prompts: Prompts, settings: Settings, incremental: bool = True) -> Stream:
        """For servers: `stream` for `async for`, within the limits on a request's size and on the queue."""
        return self._generate(_limited(prompts, settings.n), settings, incremental, self._max_queued)

    async def aembed(self, inputs: Prompts, normalize: bool | None = None) -> Array:
        with self._embed(_limited(inputs), self._max_queued) as reader:
            return self._stacked([item async for item in reader], normalize)

    async def alogits(self, token_ids: Sequence[int], type_ids: Sequence[int] | None = None) -> Array:
        with self._score(token_ids, type_ids, self._max_queued) as reader:
            [(_, logits)] = [item async for item in reader]
        return logits

    async def afill_mask(self, text: str, top: int = 5) -> list[list[Prediction]]:
        ids = self._masked(text, top)
        return self._predictions(ids, await self.alogits(ids), top)

    @property
    def healthy(self) -> bool:
        """False once the model is closed or its engine has failed."""
        return self._engine.healthy

    def stats(self) -> Stats:
        return self._engine.stats()

    def close(self) -> None:
        """Frees the model's memory and threads. Unfinished requests fail with EngineError."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self, prompts: list[Any], settings: Settings, incremental: bool, most_queued: int | None = None
    ) -> Stream:
        if not self.spec.causal or self.spec.head != "lm":
            raise RequestError(f"This {self.spec.family} model cannot generate text. Use it for embeddings.")
        new_tokens = 0 if settings.max_tokens == 0 else max(1, settings.min_tokens)
        prompt_ids = self._prompts.read_all(prompts, "prompt", new_tokens)
        rules = Rules(settings, self.tokenizer, self.spec.vocab_size, self.eos_ids)
        jobs = generations(prompt_ids, rules, self._prompts.room, incremental, self._speculate)
        stream = Stream(self._engine.submit(jobs, most_queued), self._cancel)
        stream.prompts = prompt_ids
        return stream

    def _embed(self, inputs: list[Any], most_queued: int | None = None) -> Reader[tuple[int, Array]]:
        prompts = self.embedding_prompts(inputs)
        return self._read([Embedding(index, ids, self.pooling) for index, ids in enumerate(prompts)], most_queued)

    def _stacked(self, results: Iterable[tuple[int, Array]], normalize: bool | None) -> Array:
        rows = [row for _, row in sorted(results, key=lambda result: result[0])]
        vectors = np.array(rows, np.float32).reshape(-1, self.spec.hidden_size)
        if not np.isfinite(vectors).all():
            raise RequestError("The model's hidden states for this input are not numbers. Try dtype float32.")
        if self.pooling.normalize if normalize is None else normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _score(
        self, token_ids: Sequence[int], type_ids: Sequence[int] | None, most_queued: int | None = None
    ) -> Reader[tuple[int, Array]]:
        if self.spec.head == "none":
            raise RequestError("This checkpoint has no output head, so it gives embeddings but no logits.")
        ids = self._prompts.read(token_ids, "input")
        if type_ids is not None:
            type_ids = checked_ids(type_ids, max(1, self.spec.token_types), "type_ids")
            if len(type_ids) != len(ids):
                raise RequestError(f"There are {len(type_ids)} type_ids for {len(ids)} tokens.", "type_ids")
            if self.spec.causal and any(type_ids):
                raise RequestError("Only an encoder takes type_ids.", "type_ids")
        if (size := 4 * len(ids) * self.spec.vocab_size) > _MOST_LOGITS_BYTES:
            raise RequestError(
                f"The logits of {len(ids)} tokens would take {size / 2**30:.1f} GiB; the limit is "
                f"{_MOST_LOGITS_BYTES >> 30} GiB. Shorten the input, or score it with prompt_logprobs."
            )
        job = Scoring(ids, None if self.spec.causal else type_ids, self.spec.vocab_size)
        return self._read([job], most_queued)

    def _masked(self, text: str, top: int) -> list[int]:
        whole_number("top", top, 1)
        if self.spec.head != "masked_lm":
            raise RequestError("This model has no masked-token head, so it cannot fill in masks.")
        ids = self._prompts.read(text, "text")
        if self.tokenizer.mask_id not in ids:
            raise RequestError("The text has no mask token, such as [MASK], to fill in.", "text")
        return ids

    def _predictions(self, ids: list[int], logits: Array, top: int) -> list[list[Prediction]]:
        logits = logits[[token == self.tokenizer.mask_id for token in ids]]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return [
            [
                Prediction(self.tokenizer.decode([token], skip_special_tokens=False), token, float(row[token]))
                for token in np.argsort(-row, kind="stable")[:top].tolist()
            ]
            for row in weights / weights.sum(1, keepdims=True)
        ]

    def _read(self, jobs: Sequence[Job], most_queued: int | None) -> Reader[tuple[int, Array]]:
        return Reader(self._engine.submit(jobs, most_queued), self._cancel)

    def _cancel(self, channel: Channel) -> None:
        """Readers hold this bound method, and so keep the model from being collected while they read."""
        self._engine.cancel(channel)


def _settings(keywords: dict[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in keywords.keys() - known:
        raise RequestError(unknown_name("setting", name, known), name)
    return Settings(**keywords)


def _limited(prompts: Prompts, samples: int = 1) -> list[Any]:
    items = listed(prompts)
    if len(items) * samples > MAX_SEQUENCES:
        raise RequestError(f"The request has {len(items) * samples} sequences; the limit is {MAX_SEQUENCES}.", "prompt")
    return items


def _context_length(own: int, asked: int | None) -> int:
    return own if asked is None else whole_number("max_context", asked, 1, own)


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UnmoorError(f"{name} takes {' or '.join(choices)}, not {value!r}.")

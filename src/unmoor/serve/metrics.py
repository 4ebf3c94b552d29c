"""Prometheus metrics. They are written here because Triton's counters lack the `_total` that libraries insist on."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import psutil
from starlette.requests import Request
from starlette.responses import Response

from unmoor.serve.http import Route
from unmoor.serve.registry import Registry
from unmoor.serve.served import Served
from unmoor.serve.statistics import BUCKET_SECONDS, FAILURE_REASONS, Histogram

Family = tuple[str, str, str]  # name, type, help
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def routes(registry: Registry) -> list[Route]:
    psutil.cpu_percent()  # starts the first interval

    async def metrics(request: Request, body: bytes) -> Response:
        families: defaultdict[Family, list[str]] = defaultdict(list)
        for family, sample in itertools.chain(*map(_model_samples, registry.served()), _host_samples()):
            families[family].append(f"{family[0]}{sample}\n")
        return Response(
            "".join(
                f"# HELP {name} {text}\n# TYPE {name} {kind}\n{''.join(samples)}"
                for (name, kind, text), samples in families.items()
            ),
            media_type="text/plain",
        )

    return [Route("GET", "/metrics", metrics, "nothing")]


def _model_samples(served: Served) -> Iterator[tuple[Family, str]]:
    counts, engine = served.statistics, served.model and served.model.stats()
    pending = counts.queued + (engine.waiting if engine else 0)
    values: list[tuple[str, str, str, float]] = [
        ("nv_inference_request_success", "counter", "Requests answered", counts.success.count),
        ("nv_inference_count", "counter", "Batch rows in the requests answered", counts.rows),
        ("nv_inference_exec_count", "counter", "Batches handed to the model", counts.executions),
        ("nv_inference_request_duration_us", "counter", "Time from arrival to answer", counts.success.ns // 1000),
        ("nv_inference_queue_duration_us", "counter", "Time waiting to join a batch", counts.queue.ns // 1000),
        ("nv_inference_compute_input_duration_us", "counter", "Not timed apart from the model", 0),
        ("nv_inference_compute_infer_duration_us", "counter", "Time in the model", counts.compute.ns // 1000),
        ("nv_inference_compute_output_duration_us", "counter", "Not timed apart from the model", 0),
        ("nv_inference_pending_request_count", "gauge", "Requests that have not started", pending),
    ]
    histograms = [("nv_inference_first_response_histogram_ms", "Time to the first reply", counts.first_response, 1000)]
    if engine:
        values += [
            ("vllm:prompt_tokens_total", "counter", "Prompt tokens", engine.prompt_tokens),
            ("vllm:generation_tokens_total", "counter", "Tokens generated", engine.generated_tokens),
            ("vllm:prefix_cache_hits_total", "counter", "Prompt tokens found in the cache", engine.cached_tokens),
            ("vllm:num_preemptions_total", "counter", "Sequences set aside for lack of cache", engine.preemptions),
            ("vllm:num_requests_running", "gauge", "Sequences being computed", engine.running),
            ("vllm:num_requests_waiting", "gauge", "Sequences in the queue", engine.waiting),
            (
                "vllm:kv_cache_usage_perc",
                "gauge",
                "Share of the KV cache in use, from 0 to 1",
                engine.cache_tokens_used / max(engine.cache_tokens_total, 1),
            ),
        ]
        histograms += [
            ("vllm:time_to_first_token_seconds", "Time to the first token", counts.first_token, 1),
            ("vllm:e2e_request_latency_seconds", "Time from arrival to answer", counts.latency, 1),
        ]
    model, version = f'model="{served.name.translate(_LABEL_ESCAPES)}"', f'version="{served.version}"'
    for name, kind, text, value in values:
        yield (name, kind, text), f"{{{model},{version}}} {value}"
    for reason in FAILURE_REASONS:
        sample = f'{{{model},reason="{reason}",{version}}} {counts.failures[reason]}'
        yield ("nv_inference_request_failure", "counter", "Requests that failed"), sample
    for name, text, histogram, per_second in histograms:
        for sample in _histogram_samples(histogram, f"{model},{version}", per_second):
            yield (name, "histogram", text), sample


def _histogram_samples(histogram: Histogram, labels: str, per_second: int) -> Iterator[str]:
    bounds = [f"{seconds * per_second:g}" for seconds in BUCKET_SECONDS] + ["+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(histogram.counts), strict=True):
        yield f'_bucket{{{labels},le="{bound}"}} {count}'
    yield f"_sum{{{labels}}} {histogram.seconds * per_second}"
    yield f"_count{{{labels}}} {sum(histogram.counts)}"


def _host_samples() -> Iterator[tuple[Family, str]]:
    memory = psutil.virtual_memory()
    yield ("nv_cpu_utilization", "gauge", "CPU use since the last scrape, 0 to 1"), f" {psutil.cpu_percent() / 100}"
    yield ("nv_cpu_memory_total_bytes", "gauge", "The machine's memory"), f" {memory.total}"
    yield ("nv_cpu_memory_used_bytes", "gauge", "The machine's memory in use"), f" {memory.total - memory.available}"

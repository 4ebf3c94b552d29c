"""`unmoor deploy` and `unmoor query`, with the flags of NeMo's deploy_triton.py and query.py."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from unmoor.cli.options import Loading, flattened
from unmoor.cli.serve import ApiKey, TlsCert, TlsKey
from unmoor.errors import UnmoorError
from unmoor.text_files import read_text

# NeMo's switches take a value, as in `-srs True`, and some of its lists take several.
DEPLOY_CONTEXT = {"allow_extra_args": True}
_NEMO_LENGTH = 256  # NeMo's default for both the longest input and the longest output


def _flag(names: str, text: str, **details: Any) -> Any:
    return typer.Option(*names.split(), help=text, **details)


def _harmless(names: str) -> Any:
    return typer.Option(*names.split(), hidden=True)


def _refused(names: str, remedy: str) -> Any:
    def refuse(value: str | None) -> None:
        if value is not None:
            raise UnmoorError(f"{names.split()[-1]} is not supported. {remedy}")

    return typer.Option(*names.split(), hidden=True, callback=refuse)


_NO_PROMPT_TABLES = "Unmoor does not run prompt tuning."
_MERGE_LORA = "To merge one LoRA adapter into the model, use --adapter."


@dataclass(frozen=True)
class EngineBuild:
    """Flags for building a TensorRT-LLM engine. Those that cannot change an answer are accepted."""

    model_type: Annotated[str | None, _harmless("-mt --model_type")] = None
    backend: Annotated[str | None, _harmless("-b --backend")] = None
    repository: Annotated[str | None, _harmless("-tmr --triton_model_repository")] = None
    request_timeout: Annotated[int | None, _harmless("-trt --triton_request_timeout")] = None
    openai_format: Annotated[bool, _harmless("-ofr --openai_format_response")] = False
    max_num_tokens: Annotated[int | None, _harmless("-mnt --max_num_tokens")] = None
    opt_num_tokens: Annotated[int | None, _harmless("-ont --opt_num_tokens")] = None
    table_size: Annotated[int | None, _harmless("-mpet --max_prompt_embedding_table_size")] = None
    max_lora_rank: Annotated[int | None, _harmless("--max_lora_rank")] = None
    no_paging: Annotated[bool, _harmless("-npkc --no_paged_kv_cache")] = False
    padding: Annotated[bool, _harmless("-drip --disable_remove_input_padding")] = False
    parallel_embedding: Annotated[bool, _harmless("-upe --use_parallel_embedding")] = False
    multi_block: Annotated[bool, _harmless("-mbm --multi_block_mode")] = False
    cpp_runtime: Annotated[bool, _harmless("-ucr --use_cpp_runtime")] = False
    ptuning: Annotated[str | None, _refused("-ptnc --ptuning_nemo_checkpoint", _NO_PROMPT_TABLES)] = None
    task_ids: Annotated[str | None, _refused("-ti --task_ids", _NO_PROMPT_TABLES)] = None
    lora: Annotated[str | None, _refused("-lc --lora_ckpt", _MERGE_LORA)] = None
    lora_plugin: Annotated[str | None, _refused("--use_lora_plugin", _MERGE_LORA)] = None
    lora_modules: Annotated[str | None, _refused("--lora_target_modules", _MERGE_LORA)] = None


@flattened
def deploy(
    context: typer.Context,
    checkpoint: Annotated[
        str, _flag("-nc --nemo_checkpoint -mc --megatron_checkpoint", "The model.", metavar="SOURCE")
    ],
    name: Annotated[str, _flag("-tmn --triton_model_name", "The name that clients ask for.")],
    loading: Loading,
    engine_build: EngineBuild,
    version: Annotated[int, _flag("-tmv --triton_model_version", "The model's version.", min=1)] = 1,
    port: Annotated[int, _flag("-trp --triton_port", "The HTTP port.", min=0, max=65535)] = 8000,
    address: Annotated[str, _flag("-tha --triton_http_address", "The address to listen on.")] = "127.0.0.1",
    grpc_port: Annotated[int | None, _flag("--grpc-port", "8001 if that is free.", min=0, max=65535)] = None,
    metrics_port: Annotated[int | None, _flag("--metrics-port", "8002 if that is free.", min=0, max=65535)] = None,
    gpus: Annotated[int, _flag("-ng --num_gpus", "Devices to split the model over.", min=1)] = 1,
    tensor_split: Annotated[int | None, _flag("-tps --tensor_parallelism_size", "As --tensor-parallel.", min=1)] = None,
    stages: Annotated[int | None, _flag("-pps --pipeline_parallelism_size", "As --pipeline-parallel.", min=1)] = None,
    precision: Annotated[
        Literal["float32", "bfloat16", "float16", "int8"] | None, _flag("-dt", "As --dtype, or --quantize int8.")
    ] = None,
    max_input: Annotated[int | None, _flag("-mil --max_input_len", "With -mol, caps the context.", min=1)] = None,
    max_output: Annotated[int | None, _flag("-mol --max_output_len", "With -mil, caps the context.", min=1)] = None,
    max_batch_size: Annotated[int, _flag("-mbs --max_batch_size", "The most prompts in one request.", min=1)] = 8,
    streaming: Annotated[bool, _flag("-es --enable_streaming", "Send the text as it grows.")] = False,
    rest: Annotated[bool, _flag("-srs --start_rest_service", "Answer HTTP on a second port too.")] = False,
    rest_address: Annotated[str, _flag("-sha --service_http_address", "That port's address.")] = "127.0.0.1",
    rest_port: Annotated[int, _flag("-sp --service_port", "That port.", min=0, max=65535)] = 8080,
    debug: Annotated[bool, _flag("-dm --debug_mode", "Log details.")] = False,
    api_key: ApiKey = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Serve a model with NeMo's tensors, as NeMo's deploy_triton.py does."""
    if stray := [word for word in context.args if word.lower() != "true"]:
        raise UnmoorError(f"Unexpected argument {stray[0]!r}. To turn a switch off, leave it out.")
    from unmoor.nemo.deploy import DeployPyTriton
    from unmoor.nemo.deployable import MegatronLLMDeployable

    if debug:
        logging.getLogger("unmoor").setLevel(logging.DEBUG)
    if precision:
        loading = replace(loading, quantize=precision) if precision == "int8" else replace(loading, dtype=precision)
    longest = (max_input or _NEMO_LENGTH) + (max_output or _NEMO_LENGTH) if max_input or max_output else None
    splits: dict[str, Any] = {"tensor_model_parallel_size": tensor_split, "pipeline_model_parallel_size": stages}
    deployable = MegatronLLMDeployable(
        checkpoint, gpus, inference_max_seq_length=longest, **splits, **loading.keywords()
    )
    shared: dict[str, Any] = {"model": deployable, "max_batch_size": max_batch_size, "streaming": streaming}
    shared |= {"api_key": api_key, "tls_cert": tls_cert, "tls_key": tls_key}
    with deployable.model, contextlib.ExitStack() as stack:
        if rest:
            second = DeployPyTriton(
                name, version, port=rest_port, address=rest_address, allow_grpc=False, allow_metrics=False, **shared
            )
            second.deploy()
            second.run()
            stack.callback(second.stop)
        main = DeployPyTriton(
            name, version, port=port, address=address, grpc_port=grpc_port, metrics_port=metrics_port, **shared
        )
        main.deploy()
        main.serve()


def query(
    name: Annotated[str, _flag("-mn --model_name", "The model to ask.")],
    url: Annotated[str, _flag("-u --url", "HOST[:PORT] for HTTP, or grpc://HOST[:PORT].")] = "127.0.0.1",
    prompt: Annotated[str | None, _flag("-p --prompt", "The text to continue.")] = None,
    prompt_file: Annotated[Path | None, _flag("-pf --prompt_file", "A file that holds that text.")] = None,
    max_output_len: Annotated[int, _flag("-mol --max_output_len", "The most new tokens.")] = 128,
    top_k: Annotated[int, _flag("-tk --top_k", "Choose among this many tokens; 0 is off.")] = 1,
    top_p: Annotated[float, _flag("-tpp --top_p", "Choose within this probability; 0 is off.")] = 0.0,
    temperature: Annotated[float, _flag("-t --temperature", "Divides the logits.")] = 1.0,
    stop_words: Annotated[list[str] | None, _flag("-swl --stop_words_list", "Stop at this; repeatable.")] = None,
    bad_words: Annotated[list[str] | None, _flag("-bwl --bad_words_list", "Never write this; repeatable.")] = None,
    ngram: Annotated[int | None, _flag("-nrns --no_repeat_ngram_size", "For NeMo's own servers.")] = None,
    task_id: Annotated[str | None, _flag("-ti --task_id", "For NeMo's own servers.")] = None,
    lora_uids: Annotated[list[str] | None, _flag("-lt --lora_task_uids", "For NeMo's own servers.")] = None,
    streaming: Annotated[bool, _flag("-es --enable_streaming", "Print the text as it grows.")] = False,
    init_timeout: Annotated[float, _flag("-it --init_timeout", "Seconds to wait for the server to start.")] = 60.0,
    api_key: ApiKey = None,
) -> None:
    """Ask a deployed model to continue a prompt, as NeMo's query.py does."""
    if prompt_file is not None and prompt is None:
        prompt = read_text(prompt_file)
    elif prompt_file is not None or prompt is None:
        raise UnmoorError("Give either --prompt or --prompt_file.")
    from unmoor.nemo.query import NemoQueryLLM

    # A model that does not stream gives one reply to the same request.
    replies = NemoQueryLLM(url, name, api_key=api_key).query_llm_streaming(
        [prompt], stop_words, bad_words, ngram, max_output_len, top_k, top_p, temperature,
        task_id=task_id, lora_uids=lora_uids, init_timeout=init_timeout,
    )  # fmt: skip
    printed = ""
    for reply in replies if streaming else list(replies)[-1:]:
        print(reply[0, 0].removeprefix(printed), end="", flush=True)
        printed = reply[0, 0]
    print()

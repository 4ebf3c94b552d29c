"""`unmoor profile`."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from unmoor.choices import DialectName
from unmoor.cli.options import flattened
from unmoor.cli.triton_client import Location
from unmoor.cli.triton_repository import ModelName, RepositoryPath
from unmoor.errors import RequestError, ServerError, UnmoorError
from unmoor.serve.repository.folder import Repository

if TYPE_CHECKING:
    from unmoor.client.profile.results import Profile
    from unmoor.client.profile.targets import Target
    from unmoor.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def _length(text: str, *names: str) -> Any:
    return typer.Option(*names, min=1, help=text, show_default="128, or less to fit the context")


@flattened
def profile(
    model: ModelName,
    location: Location,
    protocol: Annotated[
        Literal["grpc", "http", "openai"] | None,
        typer.Option("--protocol", "-i", case_sensitive=False, show_default="grpc"),
    ] = None,
    concurrency: Annotated[
        str,
        typer.Option(
            "--batch-size", "--concurrency", "-b", metavar="N[,N...]", help="Requests in flight; a list sweeps."
        ),
    ] = "1",
    input_length: Annotated[
        int | None, _length("Tokens in each prompt.", "--input-length", "--synthetic-input-tokens-mean")
    ] = None,
    output_length: Annotated[
        int | None, _length("Tokens in each answer.", "--output-length", "--output-tokens-mean")
    ] = None,
    profile_mode: Annotated[
        Literal["online", "offline"], typer.Option(help="online streams the answers, and offline waits for them whole.")
    ] = "online",
    backend: Annotated[
        DialectName | None,
        typer.Option(help="The tensors that the model must have.", show_default="read from its config"),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="With -i openai, use the chat route.")] = False,
    requests: Annotated[
        int | None,
        typer.Option(
            "--requests", "--request-count", min=1, help="Requests to time.", show_default="3 or more a client"
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The model's tokenizer, if it is not in the repository.")
    ] = None,
    repo: RepositoryPath = None,
    output_format: Annotated[Literal["table", "json", "csv"], typer.Option("--format")] = "table",
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    report: Annotated[
        Path | None, typer.Option("--report", "--html", dir_okay=False, help="Also write an HTML page with plots.")
    ] = None,
) -> None:
    """Measure a served model's latency and throughput."""
    from unmoor.client.profile.profiler import Profiler, Workload, fitted_lengths
    from unmoor.client.profile.report import as_html
    from unmoor.client.profile.targets import OpenAiTarget, TritonTarget

    online, address = profile_mode == "online", location.address(protocol)
    if report and not report.parent.is_dir():
        raise RequestError(f"There is no folder {report.parent} to write the report in.")
    if (chat and protocol != "openai") or (backend and protocol == "openai"):
        raise RequestError("--chat goes with -i openai, and --backend with -i grpc or -i http.")
    if protocol == "openai":
        target: OpenAiTarget | TritonTarget = OpenAiTarget(address, model, online, chat)
    else:
        target = TritonTarget(address, model, online, backend)
    input_length, output_length = fitted_lengths(input_length, output_length, target.context_length)
    workload = Workload(
        concurrencies=_numbers(concurrency),
        input_length=input_length,
        output_length=output_length,
        requests=requests,
        online=online,
    )
    result = Profiler(target, workload, _tokenizer(tokenizer, target, Repository(repo))).run()
    _print(result, "json" if as_json else output_format)
    if report:
        report.write_text(as_html(result), encoding="utf-8")
        logger.info("Wrote %s", report)
    if result.first_error:
        failed = sum(run.failed for run in result.runs)
        raise ServerError(f"{failed} requests failed, and are left out of the figures. {result.first_error}")


def _tokenizer(source: str | None, target: "Target", repository: Repository) -> "Tokenizer | None":
    """The one named. Failing that, a server on this machine is taken to serve the model in the repository."""
    from unmoor.checkpoint import open_checkpoint
    from unmoor.checkpoint.sources import open_tokenizer

    if source:
        return open_tokenizer(source)
    if target.address.host not in ("127.0.0.1", "localhost", "::1"):
        return None
    try:
        stored = repository.read(target.model)[-1]
        options = stored.options
        return open_checkpoint(stored.source, options.get("tokenizer"), heads=options.get("heads")).load_tokenizer()
    except UnmoorError as error:
        logger.debug("The repository gives no tokenizer: %s", error)
        return None


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise RequestError(f"-b takes a number, or several such as 1,4,16, not '{text}'.") from None


def _print(result: "Profile", output_format: str) -> None:
    from rich.console import Console

    from unmoor.client.profile.report import as_csv, as_json, as_table

    if output_format == "table":
        Console().print(as_table(result))
    else:
        sys.stdout.write(as_json(result) if output_format == "json" else as_csv(result))

"""`unmoor generate`, `unmoor chat` and `unmoor llm generate`."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import unmoor
from unmoor.cli.assignments import parse_assignments
from unmoor.cli.options import Loading, Source, flattened
from unmoor.errors import RequestError, UnmoorError
from unmoor.text_files import numbered_lines, read_records, read_text

if TYPE_CHECKING:
    from unmoor.engine.request import Output

logger = logging.getLogger(__name__)

COMPLETION_TOKENS = 256  # a base model seldom stops by itself


def _sampling_flag(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Sampling", **details)


@dataclass(frozen=True)
class Sampling:
    max_tokens: Annotated[
        int | None, _sampling_flag(f"The most tokens to add; by default {COMPLETION_TOKENS}, or in a chat no limit.")
    ] = None
    min_tokens: Annotated[int, _sampling_flag("The fewest tokens to add.")] = 0
    temperature: Annotated[float, _sampling_flag("0 always takes the likeliest token.")] = 1.0
    top_k: Annotated[int, _sampling_flag("Draw from this many of the likeliest tokens; 0 is off.")] = 0
    top_p: Annotated[float, _sampling_flag("Draw from the likeliest tokens that add up to this probability.")] = 1.0
    min_p: Annotated[float, _sampling_flag("Drop tokens less likely than this share of the likeliest.")] = 0.0
    seed: Annotated[int | None, _sampling_flag("Makes the answer repeatable.")] = None
    repetition_penalty: Annotated[float, _sampling_flag("Above 1, weakens tokens of the prompt and the answer.")] = 1.0
    presence_penalty: Annotated[float, _sampling_flag("Taken from the logit of each token in the answer.")] = 0.0
    frequency_penalty: Annotated[float, _sampling_flag("The same, for each time that it occurs.")] = 0.0
    stop: Annotated[list[str] | None, _sampling_flag("End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, _sampling_flag("Go on past the model's end token.", "--ignore-eos")] = False
    json_schema: Annotated[Path | None, _sampling_flag("Answer in JSON that fits this schema.", metavar="FILE")] = None
    regex: Annotated[str | None, _sampling_flag("Answer with text that matches this pattern.")] = None

    def keywords(self, **more: Any) -> dict[str, Any]:
        """Settings for the model, checked before it is loaded."""
        keywords: dict[str, Any] = dataclasses.asdict(self) | {"stop": self.stop or ()} | more
        schema, pattern = keywords.pop("json_schema"), keywords.pop("regex")
        if schema and pattern:
            raise UnmoorError("Give --json-schema or --regex, not both.")
        if schema or pattern:
            grammar = unmoor.Grammar
            keywords["grammar"] = grammar.json_schema(read_text(schema)) if schema else grammar.regex(pattern)
        unmoor.Settings(**keywords)
        return keywords


System = Annotated[str | None, typer.Option(help="A system message to open the chat with.")]


@flattened
def generate(
    source: Source,
    sampling: Sampling,
    loading: Loading,
    prompt: Annotated[list[str] | None, typer.Option("--prompt", "-p", help="Text to continue. Repeatable.")] = None,
    prompts_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help='A prompt a line; in a .jsonl file, {"prompt": "..."} a line.')
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: System = None,
    n: Annotated[int, _sampling_flag("Answers to each prompt.", "--n", "-n")] = 1,
    logprobs: Annotated[int | None, _sampling_flag("With --json, score each token and this many others.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object a line, one for each answer.")] = False,
) -> None:
    """Continue text, and print just the continuation."""
    prompts = [*(prompt or ()), *(_read_prompts(prompts_file) if prompts_file else ())]
    if not prompts:
        raise UnmoorError("There is no prompt. Give --prompt TEXT, or --prompts-file with at least one line of text.")
    if system is not None and not chat:
        raise UnmoorError("--system needs --chat.")
    if logprobs is not None and not as_json:
        raise UnmoorError("--logprobs needs --json.")
    settings = sampling.keywords(n=n, logprobs=logprobs)
    if sampling.max_tokens is None and not chat:
        settings["max_tokens"] = max(COMPLETION_TOKENS, sampling.min_tokens)
    with loading.load(source) as model:
        inputs = [model.chat_prompt([*_opening(system), _turn("user", text)]) if chat else text for text in prompts]
        with model.stream(inputs, **settings) as pieces:
            for output in _in_order(pieces, whole=as_json):
                if as_json:
                    print(json.dumps({"prompt": prompts[output.index // n], **dataclasses.asdict(output)}), flush=True)
                else:
                    print(output.text, end="\n" if output.finish_reason else "", flush=True)


@flattened
def chat(source: Source, sampling: Sampling, loading: Loading, system: System = None) -> None:
    """Talk with a model. /clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."""
    settings, messages = sampling.keywords(), _opening(system)
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    with loading.load(source) as model:
        model.chat_prompt([*messages, _turn("user", "Hello")])  # a model that cannot chat says so at once
        if at_terminal:
            logger.info("/clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
        while (line := _read_line("> " if at_terminal else "")) not in ("/exit", "/quit"):
            if line == "/clear":
                messages = _opening(system)
            elif line:
                asked = [*messages, _turn("user", line)]
                try:
                    with model.stream([model.chat_prompt(asked)], **settings) as pieces:
                        messages = [*asked, _turn("assistant", _print_reply(pieces, at_terminal))]
                except RequestError as error:
                    if not at_terminal:
                        raise
                    logger.error("%s /clear forgets the chat so far.", error)


def llm_generate(
    assignments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="The arguments of llm.generate.")],
) -> None:
    """NeMo's `llm generate`: path=SOURCE 'prompts=["Hello"]' inference_params.num_tokens_to_generate=20"""
    from unmoor.nemo import llm

    arguments = parse_assignments(llm.generate, assignments)
    arguments["text_only"] = True
    for text in llm.generate(**arguments):
        print(text)


def _read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return [record["prompt"] for record in read_records(path, "prompt")]
    # A stray space at the end of a prompt is invisible in an editor, yet spoils the next token.
    return [line.rstrip() for _, line in numbered_lines(path)]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [_turn("system", system)]


def _in_order(pieces: Iterable["Output"], whole: bool) -> Iterator["Output"]:
    """Gives the first unfinished answer as it comes, or once it is whole, and holds later ones until their turn."""
    held: dict[int, Output] = {}
    current = 0
    for piece in pieces:
        if held.setdefault(piece.index, piece) is not piece:
            held[piece.index].extend(piece)
        while current in held and (held[current].finish_reason or not whole):
            yield (output := held.pop(current))
            current += output.finish_reason is not None


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).removeprefix("\ufeff").strip()  # a file may be piped in
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise UnmoorError(f"The input is not {error.encoding} text.") from None


def _print_reply(pieces: Iterable["Output"], at_terminal: bool) -> str:
    texts = []
    try:
        for piece in pieces:
            texts.append(piece.text)
            print(piece.text, end="", flush=True)
    except KeyboardInterrupt:
        if not at_terminal:
            raise
    print(flush=True)
    return "".join(texts)

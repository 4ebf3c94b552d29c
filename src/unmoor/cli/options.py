"""Flags that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

import unmoor
from unmoor.choices import DType, KvCache, Quantize
from unmoor.text_files import read_text

if TYPE_CHECKING:
    from unmoor.api import Model


def _model_flag(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model", **details)


Source = Annotated[str, typer.Argument(help="A path, hf:ID, ngc:ID or a catalog name.", show_default=False)]
TokenizerOption = Annotated[
    str | None, _model_flag("A tokenizer to use in place of the checkpoint's.", metavar="SOURCE")
]
AdapterOption = Annotated[str | None, _model_flag("A LoRA adapter to merge into the weights.", metavar="PATH")]
HeadsOption = Annotated[int | None, _model_flag("The number of attention heads, if the checkpoint lacks it.", min=1)]


@dataclass(frozen=True)
class Loading:
    """The flags of every command that loads a model. They are `unmoor.load`'s keywords."""

    tokenizer: TokenizerOption = None
    adapter: AdapterOption = None
    dtype: Annotated[DType | None, _model_flag("Convert the weights to this type.")] = None
    quantize: Annotated[Quantize | None, _model_flag("Round the weights as they are loaded.")] = None
    device: Annotated[str, _model_flag("auto, cpu, cuda, cuda:N or torch:cpu.")] = "auto"
    tensor_parallel: Annotated[int, _model_flag("Devices to split each layer over.", min=1)] = 1
    pipeline_parallel: Annotated[int, _model_flag("Stages to split the layers into.", min=1)] = 1
    threads: Annotated[int | None, _model_flag("Threads for the kernels; by default, one per core.", min=1)] = None
    heads: HeadsOption = None
    chat_template: Annotated[
        Path | None, _model_flag("A Jinja chat template to use in place of the checkpoint's.", metavar="FILE")
    ] = None
    cache_tokens: Annotated[
        int | None, _model_flag("Room in the KV cache; by default, sized from free memory.", min=1)
    ] = None
    kv_cache: Annotated[KvCache | None, _model_flag("How keys and values are cached.")] = None
    max_context: Annotated[int | None, _model_flag("A context length below the model's own.", min=1)] = None
    speculate: Annotated[
        bool, _model_flag("Draft tokens from the prompt; output is unchanged.", "--speculation/--no-speculation")
    ] = True

    def keywords(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"chat_template": self.chat_template and read_text(self.chat_template)}

    def load(self, source: str) -> "Model":
        return unmoor.load(source, **self.keywords())


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a command's dataclass parameters, so that a group of flags is declared once."""
    hints = get_type_hints(command)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if dataclasses.is_dataclass(hint)}
    members = {name: inspect.signature(group, eval_str=True).parameters for name, group in groups.items()}
    parameters = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(command, eval_str=True).parameters.items()
        for member in members.get(name, {name: parameter}).values()
    ]

    @functools.wraps(command)
    def regrouped(**values: Any) -> None:
        grouped = {name: group(**{key: values.pop(key) for key in members[name]}) for name, group in groups.items()}
        command(**values, **grouped)

    regrouped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return regrouped

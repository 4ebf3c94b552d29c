"""Constraints on what a model may write."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json_schema", "regex", "lark"]
    source: str

"""`unmoor llm ptq`."""

import logging
from typing import Annotated

import typer

from unmoor.cli.assignments import parse_assignments


def llm_ptq(
    assignments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="The arguments of llm.ptq.")],
) -> None:
    """NeMo's `llm ptq`: model_path=SOURCE export_config.path=OUT quantization_config.algorithm=int4_awq"""
    from unmoor.nemo.quantization import ptq

    logging.getLogger(__name__).info("The checkpoint is in %s.", ptq(**parse_assignments(ptq, assignments)))

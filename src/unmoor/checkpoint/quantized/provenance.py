"""How a quantized checkpoint was made. It has its own file, since other loaders refuse keys that they do not know."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from unmoor.checkpoint.containers.plain_json import load_json
from unmoor.checkpoint.containers.tree import Tree
from unmoor.checkpoint.quantized.export import Export

PROVENANCE_FILE = "unmoor_quantization.json"
FORMAT_VERSION = 1


def producer() -> dict[str, str]:
    return {"name": "unmoor", "version": metadata.version("unmoor")}


def provenance_document(facts: Mapping[str, Any], export: Export) -> dict[str, Any]:
    return {**facts, "format_version": FORMAT_VERSION, "producer": producer(), "export": asdict(export)}


def read_provenance(tree: Tree) -> dict[str, Any]:
    """No weight depends on it, so a version that is not known is passed over."""
    if PROVENANCE_FILE not in tree:
        return {}
    document = load_json(tree.file(PROVENANCE_FILE), dict)
    if document.get("format_version") != FORMAT_VERSION:
        logging.getLogger(__name__).warning(
            "%s is not of version %d, and is not read.", PROVENANCE_FILE, FORMAT_VERSION
        )
        return {}
    return document

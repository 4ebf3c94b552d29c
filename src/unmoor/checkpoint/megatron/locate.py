"""Finds the checkpoint that a path leads to: one inside it, or the one that it is part of."""

import re
from dataclasses import dataclass
from pathlib import Path

from unmoor.checkpoint.containers.region import Region, damaged
from unmoor.checkpoint.containers.tree import Tree, is_archive, open_tree
from unmoor.checkpoint.megatron.gather import RANK_FOLDER
from unmoor.errors import CheckpointError

RANK_FILE, _TRACKER = "model_optim_rng.pt", "latest_checkpointed_iteration.txt"
_ITERATION = re.compile(r"iter_\d+|release")
_INNER_FOLDER = re.compile(rf"context|weights|model_weights|{RANK_FOLDER.pattern}")
_INNER_FILE = re.compile(
    rf"{RANK_FILE}|{_TRACKER}|model_weights\.ckpt|(model|model_config|run_config)\.yaml"
    r"|(io|metadata|adapter_metadata)\.json|common\.pt|\.metadata|.*\.distcp"
)
_ARCHIVE_SUFFIXES = (".nemo", ".zip", ".tar", ".tgz", ".gz")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Place:
    tree: Tree
    run: Tree | None = None  # the folder that holds an iteration, where its vocabulary files may lie too
    rank_file: Region | None = None  # a Megatron-LM file that was taken out of its folder


def locate(path: Path) -> Place | None:
    path = path.absolute()  # not resolved: files in a download cache are links to blobs
    if path.is_dir():
        if _INNER_FOLDER.fullmatch(path.name) and _is_checkpoint(open_tree(path.parent)):
            path = path.parent
        run = open_tree(path.parent) if _ITERATION.fullmatch(path.name) else None
        return _search(open_tree(path), run, path)
    if path.suffix == ".pt" and path.name != "common.pt" and not RANK_FOLDER.fullmatch(path.parent.name):
        return Place(open_tree(path.parent), rank_file=Region.of(path))
    if _INNER_FILE.fullmatch(path.name) and path.exists():
        return locate(path.parent)
    if path.suffix.lower() not in _ARCHIVE_SUFFIXES and not (path.is_file() and is_archive(path)):
        return None
    place = _search(open_tree(path), None, None)
    if place is None and path.suffix.lower() == ".nemo":
        raise damaged(str(path), "it has no model_config.yaml")
    return place


def _is_checkpoint(tree: Tree) -> bool:
    names = set(tree.names())
    return (
        "model_config.yaml" in names
        or ("context" in names and ("weights" in names or "context/model.yaml" in tree))
        or ".metadata" in names
        or {"metadata.json", "common.pt"} <= names
        or any(map(RANK_FOLDER.fullmatch, names))
    )


def _search(tree: Tree, run: Tree | None, path: Path | None, depth: int = 0) -> Place | None:
    """`path` is the tree's own, unless it is in an archive."""
    if _is_checkpoint(tree):
        return Place(tree, run)
    names = [name for name in tree.names() if not name.startswith((".", "__MACOSX"))]
    if iteration := _iteration(tree, names):
        return Place(tree.under(iteration), tree)
    if depth == _MAX_DEPTH:
        return None
    found = [name for name in names if (path and name.endswith(".nemo")) or _is_checkpoint(tree.under(name))]
    if len(found) > 1 and len(last := [name for name in found if name.endswith("-last")]) == 1:
        found = last  # NeMo's trainer marks its newest checkpoint so
    if len(found) > 1:
        raise CheckpointError(f"{tree.name} holds several checkpoints. Name one of them: {', '.join(found[:10])}.")
    wrappers = ["checkpoints"] if "checkpoints" in names else [name for name in names if tree.names(name)]
    if len(inner := found or wrappers) != 1:
        return None
    if path and (path / inner[0]).is_file():
        return locate(path / inner[0])
    return _search(tree.under(inner[0]), None, path and path / inner[0], depth + 1)


def _iteration(tree: Tree, names: list[str]) -> str | None:
    if _TRACKER not in names:
        return max(filter(_ITERATION.fullmatch, names), default=None)
    tracker = tree.file(_TRACKER)
    latest = tracker.view()[:32].tobytes().decode("utf-8-sig", "replace").strip()
    if latest != "release" and not latest.isdecimal():
        raise damaged(tracker.name, "it holds neither a number nor `release`")
    folder = latest if latest == "release" else f"iter_{int(latest):07}"
    if folder not in names:
        raise CheckpointError(f"{tracker.name} names {folder}, which is missing. Give the path of another iteration.")
    return folder

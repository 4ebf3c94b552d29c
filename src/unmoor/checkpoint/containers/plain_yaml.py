"""YAML as plain data, whatever its tags ask for."""

from typing import Any

import yaml

from unmoor.checkpoint.containers.region import Region, damaged, parsing
from unmoor.errors import CheckpointError

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 16 << 20, 500_000, 64


class _Loader(yaml.CSafeLoader):
    def construct_untagged(self, _tag: str, node: yaml.Node) -> Any:
        """Configs tag tuples and paths with their Python classes."""
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_multi_constructor("", _Loader.construct_untagged)


def load_yaml(region: Region) -> dict[Any, Any]:
    with parsing(region.name, yaml.YAMLError):
        text = region.bytes(_MAX_BYTES)
        try:
            _check_size(text)
            config = yaml.load(text, _Loader)
        except yaml.MarkedYAMLError as error:  # usually from an edit by hand
            line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise CheckpointError(
                f"{region.name} is not valid YAML ({error.problem}{line}). Repair it or download it again."
            ) from error
    if not isinstance(config, dict):
        raise damaged(region.name, "it holds no settings")
    return config


def _check_size(text: bytes) -> None:
    """Counts values as if aliases were written out, since a few lines of them can stand for billions."""
    count = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MAX_VALUES or len(unclosed) > _MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_VALUES} values or {_MAX_DEPTH} levels")

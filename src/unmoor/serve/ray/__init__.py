"""Replicas on Ray Serve. `unmoor.serve.ray.replicas:application` is the import path for `serve run` and KubeRay."""

from importlib.util import find_spec

from unmoor.errors import ServerError

if not all(map(find_spec, ("ray", "fastapi"))):
    raise ServerError("Replicas run on Ray Serve, which is not installed. Run: pip install 'unmoor[ray]'")

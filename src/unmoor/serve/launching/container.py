"""Runs the server in a container, from the image that the project's Dockerfile builds."""

import csv
import io
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import unmoor
from unmoor.errors import ServerError
from unmoor.paths import cache_folder

logger = logging.getLogger(__name__)

_STOP_SECONDS = 40  # longer than the server drains
_PASSED_ON = ("UNMOOR_API_KEY", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "NGC_API_KEY")


def run_container(
    image: str | None,
    arguments: Sequence[str],
    host: str,
    ports: Sequence[int],
    readable: Iterable[Path],
    environment: Mapping[str, str],
) -> None:
    """Runs `unmoor ARGUMENTS` until it ends or this process is told to. Files appear at the paths they have here."""
    if not shutil.which("docker"):
        raise ServerError("There is no `docker` command. Install Docker, or use --mode local.")
    if not all(ports):
        raise ServerError("A container's ports are chosen before it starts, so none may be 0.")
    if image and image.startswith("-"):
        raise ServerError(f"'{image}' is not the name of an image.")
    name, environment = f"unmoor-{uuid.uuid4().hex[:12]}", {**os.environ, **environment}
    command = ["docker", "run", "--rm", "--init", "--name", name, *_publishing(host, ports), *_sharing(readable)]
    # Given by name alone, a secret stays out of the process list.
    command += [f"--env={variable}" for variable in _PASSED_ON if variable in environment]
    command += [image or _our_image(), "unmoor", *arguments]
    logger.debug("Running %s", command)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment) as container:
        try:
            if status := container.wait():
                raise ServerError(f"The container ended with status {status}; its log is above.")
        except KeyboardInterrupt:
            subprocess.run(["docker", "stop", "-t", str(_STOP_SECONDS), name], capture_output=True, check=False)
            container.terminate()  # it may still be pulling the image
        finally:
            signal.signal(signal.SIGTERM, previous)


def _publishing(host: str, ports: Sequence[int]) -> list[str]:
    address = f"[{host}]" if ":" in host else socket.gethostbyname(host)
    return [f"--publish={address}:{port}:{port}" for port in ports]


def _sharing(readable: Iterable[Path]) -> list[str]:
    """Shares the caches too, and runs as this user, so that downloads outlive the container and stay the user's."""
    from huggingface_hub import constants

    caches = {"UNMOOR_CACHE": cache_folder(""), "HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    flags = ["--env=HOME=/tmp", f"--user={os.getuid()}:{os.getgid()}"]
    mounts = {path.absolute(): ["readonly"] for path in readable}
    for variable, place in caches.items():
        folder = Path(str(place)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        mounts[folder] = []
        flags.append(f"--env={variable}={folder}")
    for path, access in mounts.items():
        fields = io.StringIO()  # Docker reads the value as a row of CSV
        csv.writer(fields, lineterminator="").writerow(["type=bind", f"source={path}", f"target={path}", *access])
        flags.append(f"--mount={fields.getvalue()}")
    return flags


def _our_image() -> str:
    """Never pulled: a registry's image of this name would be a stranger's."""
    image = f"unmoor:{unmoor.__version__}"
    if not subprocess.run(["docker", "image", "inspect", image], capture_output=True, check=False).returncode:
        return image
    origin = urlsplit(json.loads(distribution("unmoor").read_text("direct_url.json") or "{}").get("url", ""))
    checkout = Path(url2pathname(origin.path))
    if origin.scheme != "file" or not (checkout / "Dockerfile").is_file():
        raise ServerError(f"Docker has no image {image}. In a checkout of Unmoor, run: docker build -t {image} .")
    logger.info("Building %s from %s", image, checkout)
    if subprocess.run(["docker", "build", "-t", image, checkout], stdout=sys.stderr, check=False).returncode:
        raise ServerError(f"Docker could not build {image}; its log is above.")
    return image

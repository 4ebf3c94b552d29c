"""One view of the files in a folder, a tar or a zip. An archive's members are read where they lie."""

import gzip
import logging
import posixpath
import struct
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from unmoor.checkpoint.containers.region import Region, damaged, parsing
from unmoor.errors import CheckpointError

ZIP_MAGIC, _GZIP_MAGIC, _TAR_MAGIC = b"PK\x03\x04", b"\x1f\x8b", b"ustar"
# Weights hardly compress, so an archive that grows more than this is not a checkpoint.
_MAX_GROWTH, _GROWTH_ALLOWANCE = 20, 16 << 20
_SLOW_GZIP_BYTES = 256 << 20
_MAX_NAME_LENGTH, _MAX_NAME_PARTS = 4096, 32


class Tree(ABC):
    """Names use `/`, and never lead out of the tree."""

    name: str  # for messages

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether there is such a file or folder."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What a folder holds, sorted; nothing if there is no such folder."""

    @abstractmethod
    def under(self, folder: str) -> "Tree": ...

    @abstractmethod
    def file(self, name: str) -> Region: ...


def open_tree(path: Path) -> Tree:
    if path.is_dir():
        return _Folder(path)
    region = Region.of(path)
    if region.starts_with(ZIP_MAGIC):
        return open_zip(region)
    if not is_archive(path):
        raise damaged(region.name, "it is neither a tar nor a zip archive")
    with parsing(region.name, tarfile.TarError, zlib.error):
        if region.starts_with(_GZIP_MAGIC):
            if region.size > _SLOW_GZIP_BYTES:
                logging.getLogger(__name__).warning("Decompressing %s. It opens at once if you unpack it.", path)
            with gzip.open(path) as stream:
                region = _Spool(region).add(stream, region.name)
        return _open_tar(region)


def is_archive(path: Path) -> bool:
    start = Region.of(path).view()[:262].tobytes()
    return start.startswith((ZIP_MAGIC, _GZIP_MAGIC)) or start[257:] == _TAR_MAGIC


def _inside(name: str) -> str:
    """`name` as if the tree were the root of the file system."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


class _Folder(Tree):
    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)

    def __contains__(self, name: str) -> bool:
        with parsing(self.name):
            return (self._path / _inside(name)).exists()

    def names(self, folder: str = "") -> list[str]:
        path = self._path / _inside(folder)
        with parsing(self.name):
            return sorted(child.name for child in path.iterdir()) if path.is_dir() else []

    def under(self, folder: str) -> Tree:
        return _Folder(self._path / _inside(folder))

    def file(self, name: str) -> Region:
        return Region.of(self._path / _inside(name))


@dataclass(frozen=True)
class _Archive(Tree):
    name: str
    files: Mapping[str, Callable[[], Region]]
    folders: Mapping[str, set[str]]
    prefix: str = ""

    @classmethod
    def of(cls, name: str, files: Mapping[str, Callable[[], Region]]) -> "_Archive":
        folders = defaultdict(set)
        for path in files:
            if len(path) > _MAX_NAME_LENGTH or path.count("/") >= _MAX_NAME_PARTS:
                raise damaged(
                    name, f"a member's name has over {_MAX_NAME_LENGTH} characters or {_MAX_NAME_PARTS} parts"
                )
            while path:
                path, _, child = path.rpartition("/")
                folders[path].add(child)
        return cls(name, files, dict(folders))

    def __contains__(self, name: str) -> bool:
        return (path := self._path(name)) in self.files or path in self.folders

    def names(self, folder: str = "") -> list[str]:
        return sorted(self.folders.get(self._path(folder), ()))

    def under(self, folder: str) -> Tree:
        return _Archive(f"{self.name}/{folder}", self.files, self.folders, self._path(folder))

    def file(self, name: str) -> Region:
        if (member := self.files.get(self._path(name))) is None:
            raise CheckpointError(f"{self.name}/{name} is missing, or is not a file.")
        return member().real()

    def _path(self, name: str) -> str:
        return f"{self.prefix}/{_inside(name)}".strip("/")


class _Spool:
    """A nameless temporary file that takes what is decompressed from one archive."""

    def __init__(self, archive: Region) -> None:
        self._archive = archive
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (each of its regions keeps this spool, and so the file, alive)
        weakref.finalize(self, file.close)
        return file

    def fileno(self) -> int:
        return self._file.fileno()

    def add(self, stream: IO[bytes] | BufferedIOBase, name: str) -> Region:
        with self._lock:
            start = self._file.tell()
            while block := stream.read(1 << 20):
                if self._file.tell() > _MAX_GROWTH * self._archive.size + _GROWTH_ALLOWANCE:
                    raise CheckpointError(
                        f"{self._archive.name} expands to over {_MAX_GROWTH} times its size, which weights do not. "
                        "If you trust it, unpack it and open the folder."
                    )
                try:
                    self._file.write(block)
                    self._file.flush()
                except OSError as error:
                    raise CheckpointError(
                        f"Cannot decompress {name} in {tempfile.gettempdir()}: {error.strerror}. "
                        "Set TMPDIR to a folder with more room."
                    ) from error
            return Region(name, self, start, self._file.tell() - start)


def _open_tar(region: Region) -> Tree:
    files: dict[str, Callable[[], Region]] = {}
    with tarfile.open(fileobj=region.open(), mode="r:") as tar:
        for member in tar:
            name = _inside(member.name)
            if member.size < 0 or member.issparse():
                raise CheckpointError(f"{region.name}/{name} cannot be read in place. Unpack it and open the folder.")
            if member.isfile():
                files[name] = partial(region.slice, member.offset_data, member.size, f"{region.name}/{name}")
            elif member.islnk() and _inside(member.linkname) in files:
                files[name] = files[_inside(member.linkname)]
        # tarfile takes a missing or unreadable header for the end of the archive.
        if any(region.slice(tar.offset, tarfile.BLOCKSIZE).bytes()):
            raise damaged(region.name, f"no tar header at offset {tar.offset}")
    return _Archive.of(region.name, files)


def open_zip(region: Region) -> Tree:
    spool = _Spool(region)
    errors = (zipfile.BadZipFile, zlib.error, RuntimeError, struct.error)  # RuntimeError: encryption, unknown methods

    @cache
    def locate(member: zipfile.ZipInfo) -> Region:
        name = f"{region.name}/{member.filename}"
        with parsing(name, *errors):
            if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
                with zipfile.ZipFile(region.open()) as archive, archive.open(member) as stream:
                    return spool.add(stream, name)
            header = struct.Struct("<4s22xHH")
            magic, name_size, extra_size = header.unpack(region.slice(member.header_offset, header.size).view())
            if magic != ZIP_MAGIC:
                raise damaged(name, "no zip header")
            return region.slice(member.header_offset + header.size + name_size + extra_size, member.file_size, name)

    with parsing(region.name, *errors), zipfile.ZipFile(region.open()) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    return _Archive.of(region.name, {_inside(member.filename): partial(locate, member) for member in members})

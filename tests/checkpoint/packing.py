"""Archives to read, and checkpoints to change."""

import io
import pickle
import shutil
import tarfile
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

from tests.fixtures import checkpoint_path


def unpack(name, folder):
    """A fixture's checkpoint as a folder that a test may change."""
    if (source := checkpoint_path(name)).is_dir():
        return shutil.copytree(source, folder)
    with tarfile.open(source) as tar:
        tar.extractall(folder, filter="data")
    return folder


class _WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        return SimpleNamespace if module.startswith("megatron.") else super().find_class(module, name)


@contextmanager
def edit_index(folder):
    """Gives the index of one of our own torch_dist fixtures as PyTorch's objects, and then saves it."""
    index = _WithoutMegatron(io.BytesIO((folder / ".metadata").read_bytes())).load()
    yield index
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def tar_of(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
            else:
                member.size = len(content)
            tar.addfile(member, io.BytesIO(content) if member.size else None)
    return buffer.getvalue()


def zip_of(members, method):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()

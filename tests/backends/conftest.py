import pytest

from tests.backends.targets import SIBLINGS
from unmoor.backends.cpu import library


@pytest.fixture(scope="package", autouse=True)
def _borrowed_kernels():
    """Compiling takes most of these tests' time, so a target compiles only what it does not share with its sibling."""
    compile_objects = library.compile_objects

    def borrowing(target, names):
        if target not in SIBLINGS:
            return compile_objects(target, names)
        lent, formats = library.cached_objects(SIBLINGS[target]), library.kernel_formats(target)
        own = [name for name in names if name not in lent or (formats[name] and formats[name].inputs == "i8")]
        return lent | compile_objects(target, own)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "compile_objects", borrowing)
        yield

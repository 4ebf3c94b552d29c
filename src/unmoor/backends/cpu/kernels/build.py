"""Compiles the kernels that its arguments name, and writes an archive of object files to standard output."""

import gc
import sys
from typing import Any, get_type_hints

from llvmlite import binding as llvm
from numba import cfunc, types

from unmoor.backends.cpu.kernels import attention, crew, matmul, mixture, pack, rows, sample
from unmoor.backends.cpu.kernels.language import OPTIONS, TARGET, PointerType, inline
from unmoor.backends.cpu.kernels.pointer import reader
from unmoor.backends.cpu.library import kernel_formats, target_machine, write_objects


def _kernel(name: str) -> Any:
    modules = attention, crew, matmul, mixture, pack, rows, sample
    return next(found for module in modules if callable(found := getattr(module, name, None)))


def compile_kernel(name: str) -> llvm.ModuleRef:
    """A module whose one public function is `name(record, task, scratch)`."""
    kernel = inline(_kernel(name.partition(".")[0]))
    read = reader(next(iter(get_type_hints(kernel).values())), kernel_formats(TARGET)[name])

    def entry(slots: Any, task: int, scratch: Any) -> None:
        kernel(read(slots), task, scratch)

    compiled = cfunc(types.void(PointerType("i64"), types.int64, PointerType("f32")), **OPTIONS)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = name
        elif not value.is_declaration:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # the vectors are written out
    passes = llvm.create_pass_builder(target_machine(TARGET), tuning)
    passes.getModulePassManager().run(module, passes)
    return module


if __name__ == "__main__":
    gc.disable()  # Numba makes many objects and frees few
    machine = target_machine(TARGET)
    write_objects(sys.stdout.buffer, {name: machine.emit_object(compile_kernel(name)) for name in sys.argv[1:]})

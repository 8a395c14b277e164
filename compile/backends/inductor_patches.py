"""Patches of Inductor's private code, which hold while a block compiles. Each has a test that fails once it is moot."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def arrays_always_declared() -> Iterator[None]:
    """A patch for torch 2.11 to 2.14, which remembers where it declared a C array by the `id` of a short-lived object.

    When another object takes that address, the C++ does not compile. So this keeps all of them alive. It is harmless
    from 2.8 on.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    if not hasattr(CppWrapperCpu, "codegen_int_array_var"):
        yield
        return
    declare, kept = CppWrapperCpu.codegen_int_array_var, []

    def keeping(*arguments: Any, **keywords: Any) -> str:
        kept.append((arguments, keywords))
        return declare(*arguments, **keywords)

    with mock.patch.object(CppWrapperCpu, "codegen_int_array_var", keeping):
        yield


@contextmanager
def scratch_for_every_program() -> Iterator[None]:
    """A patch for torch 2.11, which gives a whole grid the scratch memory of one program's TMA descriptors.

    It changes nothing in 2.14, which has mended that. Our kernels use no TMA before 2.11.
    """
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    declare: Any = getattr(CUDADeviceOpOverrides, "cpp_scratch", None)

    def for_the_grid(*arguments: Any, **keywords: Any) -> tuple[list[str], str]:
        lines, name = declare(*arguments, **keywords)
        one, every = r"_size\[\] = \{(\d+)\}", r"_size[] = {static_cast<int64_t>(\1) * grid_0 * grid_1 * grid_2}"
        return [re.sub(one, every, line) for line in lines], name

    with mock.patch.object(CUDADeviceOpOverrides, "cpp_scratch", for_the_grid, create=True):
        yield


@contextmanager
def register_limits() -> Iterator[None]:
    """A patch for torch 2.8 to 2.14, which has no way to pass Triton's `maxnreg` to one of our kernels.

    So a kernel states its limit as the constant REGISTERS, which this turns into the option.
    """
    import triton

    compile_kernel = triton.compile

    def limited(source: Any, target: Any = None, options: Any = None) -> Any:
        names = source.fn.arg_names
        if "REGISTERS" in names and (limit := source.constants[(names.index("REGISTERS"),)]):
            options = {**options, "maxnreg": limit}
        return compile_kernel(source, target, options)

    with mock.patch.object(triton, "compile", limited):
        yield


@contextmanager
def assembly_writes_no_input() -> Iterator[None]:
    """A patch for torch 2.8 to 2.14, which takes a kernel with impure inline assembly to write to all of its inputs.

    It would then copy the weights. Our kernels use assembly to write only to buffers that they also `tl.store` to.
    """
    from torch._higher_order_ops.triton_kernel_wrap import Op, log

    always = property(lambda _: True, lambda *_: None)
    quiet = [*log.filters, lambda record: "Skipping pure" not in record.msg]  # torch 2.8 warns of each instruction.
    with mock.patch.object(Op, "is_pure", always), mock.patch.object(log, "filters", quiet):
        yield

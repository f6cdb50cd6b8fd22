"""Just-in-time compilation of LLVM IR text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from llvmlite import binding

LOAD_INT_FUNCTION = """
define internal i64 @load_int(i64* %array, i64 %index) {
  %pointer = getelementptr i64, i64* %array, i64 %index
  %value = load i64, i64* %pointer
  ret i64 %value
}"""


class Processor(NamedTuple):
    name: str
    features: str
    """The feature list in LLVM's format, such as "+avx2,-avx512f"."""


class CompiledFunction(NamedTuple):
    address: int
    engine: binding.ExecutionEngine
    """The owner of the machine code. `address` is valid only while `engine` is alive."""


@functools.cache
def get_host_processor() -> Processor:
    return Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


def compile_function(source: str, function_name: str, symbols: Mapping[str, int] = {}) -> CompiledFunction:
    """Compile the module `source`, and return its function `function_name`.

    `symbols` has the addresses of the external functions that the module declares. The source is vectorized already,
    so optimization level 1 suffices: it only has to inline small functions.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for symbol, address in symbols.items():
        binding.add_symbol(symbol, address)
    module = binding.parse_assembly(source)
    module.verify()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(*get_host_processor(), opt=2)
    pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
    pass_builder.getModulePassManager().run(module, pass_builder)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return CompiledFunction(int(engine.get_function_address(function_name)), engine)


def wrap_function(compiled: CompiledFunction, prototype: Any) -> Callable[..., Any]:
    """Return a callable with the ctypes `prototype`, which keeps the machine code alive."""
    function = prototype(compiled.address)
    function.engine = compiled.engine
    return cast(Callable[..., Any], function)

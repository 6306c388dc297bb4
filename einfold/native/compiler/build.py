"""From Python functions to an object file."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding

from einfold.native.compiler.entries import translate_entries
from einfold.native.functions import functions_of
from einfold.native.library import target_machine


def build(module: str) -> bytes:
    """The code of a module's `compiled` functions."""
    return compile_functions(functions_of(module))


def compile_functions(functions: Iterable[Callable[..., Any]]) -> bytes:
    target, parsed = target_machine(), binding.parse_assembly(translate_entries(functions))
    parsed.triple, parsed.data_layout = target.triple, str(target.target_data)
    parsed.verify()
    # Lists are short, and the code is cold when a call needs it, so small code is the quicker.
    tuning = binding.PipelineTuningOptions(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(parsed, passes)
    code: bytes = target.emit_object(parsed)
    return code

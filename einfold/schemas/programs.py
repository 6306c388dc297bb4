"""A program's outputs in safetensors. Their keys are their positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from einfold.errors import RequestError
from einfold.planner.form import Form
from einfold.program.pytree import LEAF, PyTree
from einfold.program.stored import read_pytree, write_pytree
from einfold.schemas.binary import PREFIX_BYTES, header_length, read_header, write_header
from einfold.schemas.forms import HostArray
from einfold.schemas.text import json_chunks


def outputs_header(forms: Sequence[Form], results: PyTree) -> bytes:
    """The header of the outputs. It says how they nest, for a client that has only a job's id."""
    keyed = {str(position): form for position, form in enumerate(forms)}
    outputs = [{"tensor": key} for key in keyed]
    return write_header(keyed, {"outputs": outputs, "results": write_pytree(results)})


def decode_results(file: memoryview) -> tuple[list[HostArray], PyTree]:
    """The tensors of a reply to a program or to an einsum, and how they nest."""
    offset = PREFIX_BYTES + header_length(file)
    forms, content = read_header(bytes(file[PREFIX_BYTES:offset]))
    if content is None or offset + sum(form.nbytes for form in forms.values()) != len(file):
        raise RequestError("the reply does not hold whole tensors")
    arrays = []
    for form in forms.values():
        view: Any = np.ndarray(form.shape, form.dtype, file, offset)
        arrays.append(np.require(view, requirements="A"))  # The format allows no padding.
        offset += form.nbytes
    return arrays, read_pytree(content["results"], "results") if "results" in content else LEAF


def outputs_as_json(arrays: Sequence[HostArray]) -> Iterator[str]:
    yield '{"outputs":['
    for position, array in enumerate(arrays):
        yield "," * bool(position)
        yield from json_chunks(array)
    yield "]}"

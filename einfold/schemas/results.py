"""The results of einsums and programs, in safetensors and in JSON.

An einsum has the key `result`, and a scaled one `exponent` too. The keys of a program's outputs are
their positions. An output that stayed on the server has no tensor, only its description.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from einfold.planner.form import Form
from einfold.program.pytree import LEAF, PyTree, row
from einfold.program.stored import read_pytree, write_pytree
from einfold.schemas.binary import Encoded, decode, sole_header, write_header
from einfold.schemas.forms import HostTensor, TensorForm, form_of, write_form
from einfold.schemas.text import json_chunks, write_json

Stored: TypeAlias = dict[str, Any]
"""The description of a resident tensor."""
EXPONENT = Form((), np.dtype(np.int64))


def describe_form(form: TensorForm) -> Stored:
    """The part of a resident tensor's description that its form gives."""
    return {**write_form(form), "nbytes": form.nbytes}


def einsum_header(forms: Sequence[TensorForm]) -> bytes:
    if len(forms) == 1:
        return sole_header("result", *forms)
    keyed = dict(zip(("result", "exponent"), forms))
    return write_header(keyed, {key: {"tensor": key} for key in keyed})


def einsum_as_json(arrays: Sequence[HostTensor]) -> Iterator[str]:
    yield '{"result":'
    yield from json_chunks(arrays[0])
    yield f',"exponent":{arrays[1]}}}' if arrays[1:] else "}"


def outputs_header(outputs: Sequence[TensorForm | Stored], results: PyTree) -> bytes:
    """The header of the outputs. It says how they nest, for a client that has only a job's id."""
    keyed = {str(at): each for at, each in enumerate(outputs) if not isinstance(each, dict)}
    listed = [x if isinstance(x, dict) else {"tensor": str(at)} for at, x in enumerate(outputs)]
    return write_header(keyed, {"outputs": listed, "results": write_pytree(results)})


def encode_outputs(outputs: Sequence[HostTensor | Stored], results: PyTree) -> Encoded:
    header = outputs_header([x if isinstance(x, dict) else form_of(x) for x in outputs], results)
    return Encoded(header, [each for each in outputs if not isinstance(each, dict)])


def decode_results(file: memoryview) -> tuple[list[HostTensor | Stored | int], PyTree]:
    """The outputs in a reply to a program or to an einsum, and how they nest."""
    arrays, content = decode(file)
    if "exponent" in content:
        return [arrays["result"], int(np.asarray(arrays["exponent"]))], row(2)
    if "outputs" not in content:
        return [*arrays.values()], LEAF
    outputs = [arrays[each["tensor"]] if "tensor" in each else each for each in content["outputs"]]
    return outputs, read_pytree(content["results"], "results")


def outputs_as_json(outputs: Sequence[HostTensor | Stored]) -> Iterator[str]:
    yield '{"outputs":['
    for position, output in enumerate(outputs):
        yield "," * bool(position)
        yield from [write_json(output)] if isinstance(output, dict) else json_chunks(output)
    yield "]}"

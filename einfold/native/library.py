"""Linking an object file into this process, and making its functions callable from Python."""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding

PYTHON = ctypes.PyDLL(None)  # Not `ctypes.pythonapi`, whose prototypes others may set.
PYTHON.PyCFunction_NewEx.restype = ctypes.py_object
_METH_FASTCALL = 0x80

binding.initialize_native_target()
binding.initialize_native_asmprinter()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def target_machine(cpu: str = "", features: str = "") -> binding.TargetMachine:
    target = binding.Target.from_triple(binding.get_process_triple())
    # By default x86 would make every call through a register, which cold code mispredicts.
    model = {"reloc": "pic", "codemodel": "small"} if target.name == "x86-64" else {}
    return target.create_target_machine(cpu, features, opt=2, jit=True, **model)


def keep_for_ever(anything: object) -> None:
    """Workers, and results that are freed late, may need it after every module has gone."""
    PYTHON.Py_IncRef(ctypes.py_object(anything))


class LinkedCode:
    """Linked machine code, which stays for the life of the process."""

    def __init__(self, code: bytes) -> None:
        # llvmlite's own memory manager keeps code and data within reach of each other.
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, target_machine(), use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._definitions: dict[str, _MethodDefinition] = {}
        self.address: Callable[[str], int] = self._engine.get_function_address
        keep_for_ever(self)

    def built_in(self, name: str, *closure: object) -> Callable[..., Any]:
        """A built-in function that calls `name(closure, arguments, count)`."""
        if name not in self._definitions:
            made = _MethodDefinition(name.encode(), self.address(name), _METH_FASTCALL, None)
            self._definitions.setdefault(name, made)
        function: Callable[..., Any] = PYTHON.PyCFunction_NewEx(
            ctypes.byref(self._definitions[name]), ctypes.py_object(closure), None
        )
        return function

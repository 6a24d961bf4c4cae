"""Turning LLVM text into machine code, through a cache in memory and one on disk."""

import ctypes
import hashlib
import os
import re
import sys
import threading
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from devfw import cache as disk
from devfw_cpu.codegen.function import ENTRY, Function
from devfw_cpu.isa import Isa, architecture

_NAMESPACE = "cpu"
_RECIPE = 2  # Raise this when the same text would be compiled in another way.
_KEPT_ROUTINES = 2048

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Routine:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, machine_code: bytes) -> None:
        # An engine frees its code only all at once, so each routine has its own.
        with llvm.parse_assembly("") as placeholder:
            self._engine = llvm.create_mcjit_compiler(placeholder, _new_machine(""))
            self._engine.remove_module(placeholder)  # Or it would be compiled.
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


def _new_machine(cpu: str) -> Any:
    """The loader may map code and its constants gigabytes apart, and aborts if an offset cannot span that.

    So the code model must stay the JIT's default, which has 64-bit addresses on x86. On Arm, llvmlite keeps the two in
    one block.
    """
    relocations = "static" if architecture() == "x86_64" else "default"
    return _target().create_target_machine(cpu=cpu, opt=2, reloc=relocations, codemodel="jitdefault", jit=True)


_machine = cache(_new_machine)


def machine_code(text: str, isa: Isa) -> bytes:
    machine = _machine(isa.llvm_cpu)
    # A context of its own takes the module's types and constants away with it.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        code: bytes = machine.emit_object(module)
    return code


def _bind_to_universal_runtime(text: str) -> None:
    """Windows has several C libraries, and LLVM would take each function from whichever was loaded last."""
    runtime = ctypes.CDLL("ucrtbase")
    for name in re.findall(r"^declare [^@]*@(\w+)\(", text, re.MULTILINE):
        if hasattr(runtime, name):
            llvm.add_symbol(name, ctypes.cast(runtime[name], ctypes.c_void_p).value)


@lru_cache(_KEPT_ROUTINES)
def _load(text: str, isa: Isa) -> Routine:
    build = (_RECIPE, llvmlite.__version__, llvm.get_process_triple(), isa.llvm_cpu)
    key = hashlib.blake2b(f"{build}{text}".encode(), digest_size=20).hexdigest()
    code = disk.read(_NAMESPACE, key)
    if code is None:
        code = machine_code(text, isa)
        disk.write(_NAMESPACE, key, code)
    if sys.platform == "win32":
        _bind_to_universal_runtime(text)
    return Routine(code)


def load(function: Function) -> Routine:
    """The function's machine code. Functions with the same text share it."""
    with _lock:
        return _load(function.text(), function.isa)

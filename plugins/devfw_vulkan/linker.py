"""Filling in a prebuilt SPIR-V module's hooks.

A hook's new body is a straight line of calls to functions that the module already has, so all that is written here is
OpFunctionCall and OpConstant. The driver inlines the calls, and sees the code as if it had been written out.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple, TypeAlias

Value: TypeAlias = tuple[int]  # The number of a hook's parameter, or from FIRST_CALL on of one of its calls.
Operand: TypeAlias = Value | int  # An int is a 32-bit unsigned literal.
Call: TypeAlias = tuple[str, tuple[Operand, ...]]
Instruction: TypeAlias = "array[int]"

FIRST_CALL = 2
MAX_PUSH_WORDS = 64

# Opcodes and enumerants, from the SPIR-V specification.
_NAME, _MEMBER_NAME, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY, _TYPE_VOID, _TYPE_INT = 5, 6, 15, 16, 17, 19, 21
_CONSTANT, _FUNCTION, _PARAMETER, _FUNCTION_END, _FUNCTION_CALL, _DECORATE = 43, 54, 55, 56, 57, 71
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _LABEL, _RETURN, _RETURN_VALUE = 48, 49, 50, 248, 253, 254
_SPEC_ID, _PRESERVE_CAPABILITY, _PRESERVE_MODE = 1, 4466, 4461


class Shader(NamedTuple):
    """All that makes one pipeline differ from another. A hook gives the result of its last call."""

    name: str
    constants: tuple[tuple[str, int], ...]
    hooks: tuple[tuple[str, tuple[Call, ...]], ...]
    subgroup_size: int
    preserves_inf_nan: bool


def _instruction(opcode: int, *operands: int) -> Instruction:
    return array("I", [(len(operands) + 1) << 16 | opcode, *operands])


def _opcode(instruction: Instruction) -> int:
    return instruction[0] & 0xFFFF


def _instructions(words: array[int]) -> Iterator[Instruction]:
    at = 5  # Past the header.
    while at < len(words):
        yield words[at : at + (words[at] >> 16)]
        at += words[at] >> 16


class _Function:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.type, self.id = instructions[0][1:3]
        self.head = [part for part in instructions if _opcode(part) in (_FUNCTION, _PARAMETER)]
        self.callees = {part[3] for part in instructions if _opcode(part) == _FUNCTION_CALL}
        self.mentioned = {part[2] for part in instructions if len(part) > 2}  # Every id that it defines is among them.
        self.code = array("I", b"".join(instructions))


class _Module:
    def __init__(self, name: str) -> None:
        words = array("I", (resources.files(__package__) / "spirv" / f"{name}.spv").read_bytes())
        instructions = list(_instructions(words))
        first = next(index for index, part in enumerate(instructions) if _opcode(part) == _FUNCTION)
        self.header = words[:5]
        self.preamble = [part for part in instructions[:first] if _opcode(part) not in (_NAME, _MEMBER_NAME)]
        self.global_ids = {word for part in self.preamble if _opcode(part) != _DECORATE for word in part[1:3]}
        self.functions: dict[int, _Function] = {}
        for index, part in enumerate(instructions[first:], first):
            if _opcode(part) == _FUNCTION_END:
                self.functions[instructions[first][2]] = _Function(instructions[first : index + 1])
                first = index + 1
        names = {
            part[1]: part[2:].tobytes().partition(b"\0")[0].decode().partition("(")[0]
            for part in instructions
            if _opcode(part) == _NAME
        }
        self.by_name = {names[key]: function for key, function in self.functions.items()}
        numbers = {part[1]: part[3] for part in self._find(_DECORATE) if part[2] == _SPEC_ID}
        # The workgroup's size is a second, nameless constant with the number of THREADS.
        self.constants = {
            names[key]: [other for other in numbers if numbers[other] == numbers[key]] for key in numbers.keys() & names
        }
        self.void = self._find(_TYPE_VOID)[0][1]
        self.uint = next(part[1] for part in self._find(_TYPE_INT) if list(part[2:]) == [32, 0])

    def _find(self, opcode: int) -> list[Instruction]:
        return [part for part in self.preamble if _opcode(part) == opcode]


_module = functools.cache(_Module)


class _Link:
    def __init__(self, shader: Shader) -> None:
        self.module = _module(shader.name)
        self.bound = self.module.header[3]
        self.literals: dict[int, int] = {}
        self.functions = dict(self.module.functions)
        for name, calls in shader.hooks:
            hook = self.module.by_name[name]
            self.functions[hook.id] = self._filled(hook, calls)

    def _new_id(self) -> int:
        self.bound += 1
        return self.bound - 1

    def _literal(self, value: int) -> int:
        if value not in self.literals:
            self.literals[value] = self._new_id()
        return self.literals[value]

    def _filled(self, hook: _Function, calls: tuple[Call, ...]) -> _Function:
        ids = [part[2] for part in hook.head[1:]]
        ids += [0] * (FIRST_CALL - len(ids))
        body = [*hook.head, _instruction(_LABEL, self._new_id())]
        for name, operands in calls:
            callee = self.module.by_name[name]
            arguments = [ids[x[0]] if isinstance(x, tuple) else self._literal(x) for x in operands]
            ids.append(self._new_id())
            body.append(_instruction(_FUNCTION_CALL, callee.type, ids[-1], callee.id, *arguments))
        end = _instruction(_RETURN) if hook.type == self.module.void else _instruction(_RETURN_VALUE, ids[-1])
        return _Function([*body, end, _instruction(_FUNCTION_END)])

    def reachable(self) -> list[_Function]:
        """Most of the library goes uncalled, and a driver need not read it."""
        found, pending = set(), [self.module.by_name["main"].id]
        while pending:
            found.add(key := pending.pop())
            pending += self.functions[key].callees - found
        return [function for key, function in self.functions.items() if key in found]


def _specialized(constant: Instruction, value: int) -> Instruction:
    if _opcode(constant) == _SPEC_CONSTANT:
        return _instruction(_SPEC_CONSTANT, *constant[1:3], value)
    return _instruction(_SPEC_TRUE if value else _SPEC_FALSE, *constant[1:3])


def link(shader: Shader) -> array[int]:
    """The finished module. Its constants have their values as defaults: MoltenVK before 1.3 sizes arrays by those."""
    linked = _Link(shader)
    module, functions = linked.module, linked.reachable()
    alive = module.global_ids.union(*(function.mentioned for function in functions))
    values = {key: value for name, value in shader.constants for key in module.constants[name]}
    code = array("I", module.header)
    code[3] = linked.bound
    if shader.preserves_inf_nan:
        code += _instruction(_CAPABILITY, _PRESERVE_CAPABILITY)
    for part in module.preamble:
        if _opcode(part) in (_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT) and part[2] in values:
            code += _specialized(part, values[part[2]])
        elif _opcode(part) != _DECORATE or part[1] in alive:
            code += part
        if _opcode(part) == _ENTRY_POINT and shader.preserves_inf_nan:
            code += _instruction(_EXECUTION_MODE, part[2], _PRESERVE_MODE, 32)
    for value, key in linked.literals.items():
        code += _instruction(_CONSTANT, module.uint, key, value)
    for function in functions:
        code += function.code
    return code

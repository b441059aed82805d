"""Parses the text of a scheduled HLO module, as far as counting needs."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\d\-]*)\((.*?)\)(?:, (.*))?")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    bits: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[ArrayType]  # a tuple is flattened
    operands: list[str]
    attributes: str
    number: int | None  # of a parameter

    @property
    def nbytes(self) -> int:
        return sum(result.nbytes for result in self.results)

    def called(self, *keys: str) -> list[str]:
        """The computations that these attributes name."""
        names = []
        for key in keys:
            found = re.search(rf"\b{key}=(\{{.*?\}}|\S+)", self.attributes)
            if found:
                names += _NAME.findall(found[1])
        return names


class Computation(NamedTuple):
    instructions: dict[str, Instruction]  # by name, in the order in which they run
    root: Instruction

    def users(self, name: str) -> list[Instruction]:
        return [each for each in self.instructions.values() if name in each.operands]


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: Computation


def parse(text: str) -> Module:
    computations = {}
    entry = None
    lines = iter(text.splitlines())
    for line in lines:
        header = _COMPUTATION.fullmatch(line)
        if header:
            computations[header[2]] = _computation(list(iter(lines.__next__, "}")))
            if header[1]:
                entry = computations[header[2]]
    if not entry:
        raise ValueError("the module has no entry computation")
    return Module(computations, entry)


def _computation(lines: list[str]) -> Computation:
    instructions = {}
    root = ""
    for line in lines:
        found = _INSTRUCTION.fullmatch(line)
        if not found:
            raise ValueError(f"not an instruction: {line[:200]}")
        is_root, name, results, opcode, operands, attributes = found.groups()
        instructions[name] = Instruction(
            name=name,
            opcode=opcode,
            results=[_array_type(array) for array in _ARRAY.finditer(results)],
            operands=_NAME.findall(operands),
            attributes=attributes or "",
            number=int(operands) if opcode == "parameter" else None,
        )
        if is_root:
            root = name
    return Computation(instructions, instructions[root])


def _array_type(found: re.Match[str]) -> ArrayType:
    shape = tuple(int(size) for size in found[3].split(",") if size)
    return ArrayType(shape, bits=int(found[2] or 8))

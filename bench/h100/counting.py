"""Counts what a compiled program does: its kernels, the bytes that they move, and its host waits.

A kernel moves its operands and its results. An operand that is only sliced, gathered from or
updated in place counts by the part that is touched. No cache is modelled.
"""

import pkgutil
import re
from dataclasses import dataclass
from importlib import import_module

from . import reads
from .hlo import Computation, Instruction, Module
from .load import Load

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclass(frozen=True)
class Cost:
    kernels: int = 0
    nbytes: int = 0
    derived_bytes: int = 0  # the part of `nbytes` that is derived from kernels' grids
    host_waits: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            kernels=self.kernels + other.kernels,
            nbytes=self.nbytes + other.nbytes,
            derived_bytes=self.derived_bytes + other.derived_bytes,
            host_waits=self.host_waits + other.host_waits,
        )

    def __mul__(self, times: int) -> "Cost":
        return Cost(
            kernels=self.kernels * times,
            nbytes=self.nbytes * times,
            derived_bytes=self.derived_bytes * times,
            host_waits=self.host_waits * times,
        )


class Counter:
    def __init__(self, module: Module, load: Load) -> None:
        self._module = module
        self._load = load

    def total(self) -> Cost:
        return self._cost_of(self._module.entry)

    def by_instruction(self) -> list[tuple[Instruction, Cost]]:
        entry = self._module.entry
        return [(each, self._cost(entry, each)) for each in entry.instructions.values()]

    def _cost_of(self, computation: Computation) -> Cost:
        costs = (self._cost(computation, each) for each in computation.instructions.values())
        return sum(costs, Cost())

    def _called(self, instruction: Instruction, *keys: str) -> list[Computation]:
        return [self._module.computations[name] for name in instruction.called(*keys)]

    def _cost(self, within: Computation, instruction: Instruction) -> Cost:
        opcode = instruction.opcode
        if opcode in _FREE or opcode.endswith("-done"):
            return Cost()
        if opcode == "while":
            turn = sum(map(self._cost_of, self._called(instruction, "condition", "body")), Cost())
            known = _TRIP_COUNT.search(instruction.attributes)
            if known:
                return turn * int(known[1])
            return turn + Cost(host_waits=2)  # at least: the host tests it before and after a turn
        if opcode == "conditional":
            keys = ("branch_computations", "true_computation", "false_computation")
            branches = map(self._cost_of, self._called(instruction, *keys))
            return max(branches, key=lambda cost: cost.nbytes) + Cost(host_waits=1)
        if opcode in ("call", "async-start"):
            [called] = self._called(instruction, "to_apply", "calls")
            return self._cost_of(called)
        if opcode in ("fusion", "fusion-start"):
            [fused] = self._called(instruction, "calls")
            calls = [each for each in fused.instructions.values() if each.opcode == "custom-call"]
            if calls:  # XLA points the call at slices of its operands, and copies nothing
                return sum((self._cost(fused, call) for call in calls), Cost())
            return Cost(kernels=1, nbytes=self._fusion_bytes(fused))
        if 'custom_call_target="mosaic_gpu' in instruction.attributes:
            derived = self._derived_bytes(within, instruction)
            return Cost(kernels=1, nbytes=derived, derived_bytes=derived)
        operands = dict.fromkeys(instruction.operands)
        read = sum(
            self._read_by(within, within.instructions[name], instruction) for name in operands
        )
        return Cost(kernels=1, nbytes=read + self._written(within, instruction))

    def _fusion_bytes(self, fused: Computation) -> int:
        parameters = [each for each in fused.instructions.values() if each.opcode == "parameter"]
        read = sum(self._read(fused, parameter) for parameter in parameters)
        return read + self._written(fused, fused.root)

    def _read(self, within: Computation, source: Instruction) -> int:
        """How much of a value its users touch."""
        if source is within.root:
            return source.nbytes
        parts = (self._read_by(within, source, user) for user in within.users(source.name))
        return min(sum(parts), source.nbytes)

    def _read_by(self, within: Computation, source: Instruction, user: Instruction) -> int:
        is_first = user.operands[0] == source.name
        if user.opcode == "bitcast":
            return self._read(within, user)
        if is_first and user.opcode in _PARTIAL_READS:
            return user.nbytes
        if is_first and user.opcode in _UPDATE_OPERAND:
            return 0
        return source.nbytes

    def _written(self, within: Computation, root: Instruction) -> int:
        operands = [within.instructions[name] for name in root.operands]
        if root.opcode in ("tuple", "bitcast"):
            return sum(self._written(within, operand) for operand in operands)
        if root.opcode in _UPDATE_OPERAND:
            return operands[_UPDATE_OPERAND[root.opcode]].nbytes
        if root.opcode == "custom-call" and "__cublas" in root.attributes:
            return root.results[0].nbytes  # the other result is a workspace
        return root.nbytes

    def _derived_bytes(self, within: Computation, call: Instruction) -> int:
        operands = [array for name in call.operands for array in within.instructions[name].results]
        for module in pkgutil.iter_modules(reads.__path__):
            if re.search(rf'op_name="[^"]*\b{module.name}\b', call.attributes):
                derive = import_module(f"{reads.__name__}.{module.name}").bytes_moved
                return int(derive(operands, call.results, self._load))
        raise LookupError(f"bench/h100/reads has no module for {call.attributes[:300]}")

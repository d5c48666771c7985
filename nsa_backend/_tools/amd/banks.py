"""Count LDS bank conflicts, by working out each lane's address from a kernel's LLVM IR.

This is a model. LDS serves a wave's access in phases, each for a fixed set of lanes, and a phase
takes as many cycles as the most 4-byte words that it asks of one bank.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_LANES = np.arange(64)
_BINARY: dict[str, Callable] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "shl": operator.lshift},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **dict.fromkeys(["lshr", "ashr"], operator.rshift),
    **dict.fromkeys(["udiv", "sdiv"], operator.floordiv),
    **dict.fromkeys(["urem", "srem"], operator.mod),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NAME = r"[\w.-]+"  # of an LLVM value or block
_OPERAND = rf"%{_NAME}|@global_smem|(?<![\w<\[(])-?\d+\b(?! x)|\btrue\b|\bfalse\b"
_CONSTANT_ADDRESS = re.compile(
    r"(?:getelementptr|inttoptr)[a-z ]*\((?:i8, .*?, )?i32 (-?\d+)( to .*?\))?\)"
)
# A load, a store or a transposing read: which of them, the type that it moves, and its address.
_ACCESS = re.compile(
    r"(?:= (load) |(store) |call )(<\d+ x \w+>|\w+)"
    r"(?(1)|(?(2) .*?| @llvm\.amdgcn\.ds\.read\S+?\())"
    r"(?:, )?ptr addrspace\(3\) (.*?)(?:, align|\), !|\)$)"
)


class Cycles(NamedTuple):
    """The cycles that one wave's LDS accesses take."""

    least: int  # with no conflict
    modelled: int


class _Unknown(Exception):
    """An address depends on the lane in a way that is not understood here."""


def _phases(arch: str, size: int, write: bool) -> tuple[list[list[int]], int]:
    """The lanes of each phase of an access of `size` bytes a lane, and the number of banks."""
    banks = 64 if arch == "gfx950" and size >= 8 and not write else 32
    if size < 16 or write:
        return _LANES.reshape(-1, 4 * banks // max(size, 4)).tolist(), banks
    quads = [(0, 3, 5, 6), (1, 2, 4, 7)] if banks == 64 else [(0, 5), (1, 4), (2, 7), (3, 6)]
    halves = _LANES.reshape(2, 8, 4)
    return [half[list(phase)].ravel().tolist() for half in halves for phase in quads], banks


def access_cycles(arch: str, addresses: Sequence[int], size: int, write: bool) -> Cycles:
    groups, banks = _phases(arch, size, write)
    cycles = 0
    for lanes in groups:
        words = {(addresses[lane] + byte) // 4 for lane in lanes for byte in range(0, size, 4)}
        cycles += max(Counter(word % banks for word in words).values())
    return Cycles(len(groups), cycles)


def loop_cycles(ir: str, arch: str) -> Cycles | None:
    """The LDS cycles of one step of each loop, or of a kernel with no loop. None if unknown."""
    ir = _CONSTANT_ADDRESS.sub(r"\1", ir)
    lanes, total = _Values(ir), np.zeros(2, int)
    for line in _lines_in_loops(ir):
        if access := _ACCESS.search(line):
            try:
                addresses = lanes.of(access[4]).tolist()
            except _Unknown:
                return None
            size = _bytes(access[3])
            total += max(1, size // 16) * np.array(
                access_cycles(arch, addresses, min(size, 16), write=bool(access[2]))
            )
    return Cycles(*total.tolist())


def _bytes(kind: str) -> int:
    """The size of an LLVM type such as i8, <8 x half> or [16 x i8]."""
    *count, name = re.findall(r"\w+", kind.replace(" x ", " "))
    bits = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}.get(name)
    return int(count[0] if count else 1) * max(1, (bits or int(name[1:])) // 8)


def _operands(definition: str) -> list[str]:
    return re.split(r", (?![^<]*>)", definition)


def _lines_in_loops(ir: str) -> Iterator[str]:
    _, *parts = re.split(
        rf"^({_NAME}):.*$", ir.replace("\ndefine", "\nentry:\n"), flags=re.MULTILINE
    )
    blocks = dict(zip(parts[::2], parts[1::2], strict=True))
    successors = {
        name: set(re.findall(rf"label %({_NAME})", text)) for name, text in blocks.items()
    }

    def returns_to(name: str) -> bool:
        reached, frontier = set[str](), successors[name]
        while frontier:
            reached |= frontier
            frontier = set().union(*(successors[block] for block in frontier)) - reached
        return name in reached

    for name in list(filter(returns_to, blocks)) or blocks:
        yield from blocks[name].splitlines()


class _Values:
    """Integers for each lane of wave 0, in a loop's first step. One that all share counts as 0."""

    def __init__(self, ir: str) -> None:
        self._definitions = dict(re.findall(rf"^  (%{_NAME}) = (.*?)(?:, !.*)?$", ir, re.MULTILINE))
        self._order = {name: index for index, name in enumerate(self._definitions)}
        self._known: dict[str, np.ndarray] = {}

    def of(self, text: str) -> np.ndarray:
        """The value of the operand that `text` ends with."""
        name = re.findall(_OPERAND, text)[-1]
        if name not in self._definitions:
            return _LANES * 0 + (int(name) if name.lstrip("-").isdigit() else name == "true")
        if name not in self._known:
            self._known[name] = self._evaluate(self._definitions[name])
        return self._known[name]

    def _element(self, text: str, index: int) -> np.ndarray:
        """An element of the vector that `text` ends with, as LLVM pairs up address arithmetic."""
        if text.endswith(">"):
            return self.of(text.rpartition("<")[2].split(", ")[index])
        if "%" not in text:  # the same constant throughout
            return self.of("0 " + text.rpartition(">")[2])
        definition = self._definitions[text.split()[-1]]
        opcode, parts = definition.split()[0], _operands(definition)
        if opcode == "insertelement" and self.of(parts[2])[0] == index:
            return self.of(parts[1])
        if opcode == "insertelement":
            return self._element(parts[0], index)
        if opcode == "shufflevector":
            length = int(re.findall(r"<(\d+) x", parts[0])[0])
            source, index = divmod(int(self._element(parts[2], index)[0]), length)
            return self._element(parts[source], index)
        if opcode == "phi":
            return self._element(self._first_incoming(definition), index)
        if opcode in _BINARY:
            return _BINARY[opcode](*(self._element(part, index) for part in parts))
        return self.of(text)

    def _first_incoming(self, phi: str) -> str:
        incoming = re.findall(rf"\[ (.*?), %{_NAME} \]", phi)
        return min(incoming, key=lambda name: self._order.get(name, -1))

    def _evaluate(self, text: str) -> np.ndarray:
        opcode, *words = text.split()
        parts = _operands(text)
        if opcode == "extractelement":
            return self._element(parts[0], int(self.of(parts[1])[0]))
        if "workitem.id.x" in text:
            return _LANES
        if "readfirstlane" in text or "workgroup.id" in text:
            return _LANES * 0
        if opcode in _BINARY:
            return _BINARY[opcode](*map(self.of, parts))
        if reverse := re.search(r"@llvm\.bitreverse\.i(\d+)\((.*)\)", text):
            value, width = self.of(reverse[2]), int(reverse[1])
            return np.sum([(value >> bit & 1) << width - 1 - bit for bit in range(width)], axis=0)
        if opcode in ("zext", "sext", "trunc", "freeze", "bitcast", "inttoptr", "ptrtoint"):
            value = self.of(text.removeprefix(opcode).partition(" to ")[0])
            return value & 1 if text.endswith("to i1") else -value if "sext i1 " in text else value
        if opcode == "icmp":
            predicate = words[1] if words[0] == "samesign" else words[0]
            return _COMPARISONS[predicate[-2:]](*map(self.of, parts)).astype(int)
        if opcode == "select":
            condition, first, second = map(self.of, parts)
            return np.where(condition, first, second)
        if opcode == "getelementptr" and len(parts) == 3:
            element = re.findall(r"[<\[].*|\w+", parts[0])[-1]
            return self.of(parts[1]) + _bytes(element) * self.of(parts[2])
        if opcode == "phi":
            return self.of(self._first_incoming(text))
        if "mbcnt" in text or any(np.ptp(self.of(name)) for name in re.findall(rf"%{_NAME}", text)):
            raise _Unknown
        return _LANES * 0

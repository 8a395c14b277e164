"""Runs our kernels' inline PTX in Triton's interpreter, by the PTX manual's definitions.

A register is an array of uint64, with an element for each thread. An asynchronous copy lands only when it is awaited,
and fresh shared memory holds NaN, so a kernel that reads too soon gets a wrong result.
"""

import ctypes
import re
from types import SimpleNamespace

import numpy as np


def floats(register):
    return register.astype(np.uint32).view(np.float32)


def halves(register):
    """[threads, 2]"""
    return register.astype(np.uint32)[:, None].view(np.float16)


def bits(values):
    return np.ascontiguousarray(values).view(f"u{values.nbytes // len(values)}").ravel().astype(np.uint64)


def permute(a, b, selector):
    source = (a | b << 32)[:, None].view(np.uint8)
    nibbles = (selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint64) & 15).astype(int)
    chosen = np.take_along_axis(source, nibbles & 7, 1)
    return bits(np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen))


def lop3(a, b, c, table):
    terms = [
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8) if int(table[0]) >> n & 1
    ]
    return np.bitwise_or.reduce(terms) & 0xFFFFFFFF


def mma(a, b, c):
    """m16n8k16. Lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8, and the same rows of B's column g."""
    a0, a1, a2, a3, b0, b1 = (halves(register).reshape(-1, 8, 8).astype(np.float64) for register in (*a, *b))
    product = np.block([[a0, a2], [a1, a3]]) @ np.block([b0, b1]).transpose(0, 2, 1)
    own = product.reshape(-1, 2, 32, 2).transpose(1, 3, 0, 2).reshape(4, -1)
    return [bits((floats(before) + more).astype(np.float32)) for before, more in zip(c, own, strict=True)]


ARITHMETIC = {
    "prmt.b32": permute,
    "lop3.b32": lop3,
    "setp.ne.b32": lambda a, b: a != b,
    "sub.rn.f16x2": lambda a, b: bits(halves(a) - halves(b)),
    "mul.rn.f16x2": lambda a, b: bits(halves(a) * halves(b)),
    "abs.f16x2": lambda a: bits(abs(halves(a))),
    "max.f16x2": lambda a, b: bits(np.fmax(halves(a), halves(b))),
    "cvt.rn.f16x2.f32": lambda high, low: bits(np.stack([floats(low), floats(high)], 1).astype(np.float16)),
    "cvt.f32.f16": lambda a: bits(halves(a)[:, 0].astype(np.float32)),
    "tanh.approx.f32": lambda a: bits(np.tanh(floats(a))),
    "shfl.sync.idx.b32": lambda a, lane, *_: a[np.arange(len(a)) // 32 * 32 + lane.astype(int) % 32],
    "redux.sync.max.s32": lambda a, _: bits(a.astype(np.int32).reshape(-1, 32).max(1).repeat(32)),
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": mma,
}


def memory(address, size):
    assert int(address) % size == 0
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))


class Emulator:
    """Stands in for the interpreter's `create_inline_asm`."""

    def __call__(self, text, constraints, values, types, is_pure, pack):
        from triton.runtime.interpreter import TensorHandle, _get_np_dtype

        shape = values[0].data.shape if values else (1,)
        registers = {f"${len(types) + n}": bits(value.data.ravel()) for n, value in enumerate(values)}
        for statement in re.sub(r"^{ | }$", "", text).split(";")[:-1]:
            self._execute(statement.strip(), registers, int(np.prod(shape)))
        results = []
        for n, kind in enumerate(types):
            dtype = np.dtype(_get_np_dtype(kind.scalar))
            result = registers.get(f"${n}", np.zeros(shape)).astype(f"u{dtype.itemsize}").view(dtype)
            results.append(TensorHandle(result.reshape(shape), kind.scalar))
        return SimpleNamespace(get_result=results.__getitem__)

    def _execute(self, statement, registers, threads):
        def read(operand):
            if operand.startswith("{"):
                return [registers[name] for name in operand[1:-1].split(", ")]
            name = operand.strip("[]")
            return registers[name] if name in registers else np.full(threads, int(name, 0) % 2**32, np.uint64)

        guard, name, rest = re.fullmatch(r"(?:@(\w+) )?(\S+) ?(.*)", statement).groups()
        operands = re.findall(r"{.*?}|[^, ]+", rest)
        active = np.flatnonzero(registers[guard]) if guard else range(threads)
        if name in (".reg", "prefetch.global.L2"):
            return
        if name == ".shared":
            variable, size = re.search(r"(\w+)\[(\S+)\]", rest).groups()
            self._shared, self._groups = np.full(read(size)[0], 255, np.uint8), [[]]
            registers[variable] = read("0")
        elif name.startswith("cp.async"):
            self._copy(name, *map(read, operands))
        elif name.startswith("st.global.v4"):
            words = np.stack(read(operands[1]), 1).astype(np.uint32)
            for thread in active:
                memory(read(operands[0])[thread], 16)[:] = words[thread].view(np.uint8)
        elif name.startswith("ld."):
            targets, addresses = operands[0][1:-1].split(", "), read(operands[1])
            words = np.stack([registers.get(target, addresses * 0) for target in targets], 1)
            for thread in active:
                at = int(addresses[thread])
                words[thread] = (self._shared[at : at + 16] if "shared" in name else memory(at, 16)).view(np.uint32)
            registers.update(zip(targets, words.T, strict=True))
        else:
            result = read(operands[1]) if name.startswith("mov.") else ARITHMETIC[name](*map(read, operands[1:]))
            if not operands[0].startswith("{"):
                registers[operands[0]] = result[0] | result[1] << 16 if isinstance(result, list) else result
            else:
                parts = result if isinstance(result, list) else [result & 0xFFFF, result >> 16]
                registers.update(zip(operands[0][1:-1].split(", "), parts, strict=True))

    def _copy(self, name, *operands):
        if name.endswith("commit_group"):
            self._groups.append([])
        elif name.endswith("wait_group"):
            while len(self._groups) - 1 > operands[0][0]:
                for at, data in self._groups.pop(0):
                    self._shared[at : at + len(data)] = data
        else:
            for at, address, size, read in zip(*(operand.tolist() for operand in operands), strict=True):
                self._groups[-1].append((at, memory(address, size).copy() if read else np.zeros(size, np.uint8)))

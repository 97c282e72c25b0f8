"""Finds the PTX that ptxas assembles wrongly for sm_90 and sm_100.

It joins `max(max(a, -b), c)` on 32-bit integers into one instruction, which cannot negate, and so computes
`max(a, b, c)`. The same goes for `min`. LLVM writes `abs(a)` as `max(a, -a)`, unless it knows that `a` is
not the most negative number.
"""

import os
import pathlib
import re
import tempfile
from unittest import mock

from tests.support.absent_gpu import fresh_kernels, lower_for

_INSTRUCTION = re.compile(r"\b(neg|min|max)\.s32\s+(%\w+),([^;]*);")


def all_ptx(function, *arguments):
    """Of our kernels and of XLA's, for an H100."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        with fresh_kernels():
            lowered = lower_for("sm_90", function, *arguments)
            lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "llvm|ptx"})
        return "".join(path.read_text() for path in pathlib.Path(folder).glob("*.ptx"))


def lost_negations(ptx):
    """The name of each kernel that has the pattern."""
    kernels = re.split(r"\.entry (\w+)", ptx)[1:]
    return sorted({name for name, body in zip(kernels[::2], kernels[1::2], strict=True) if _has_one(body)})


def _has_one(body):
    negations, inner = set(), set()
    for operation, result, operands in _INSTRUCTION.findall(body):
        registers = set(re.findall(r"%\w+", operands))
        if operation == "neg":
            negations.add(result)
        elif len(registers) < 2:  # Beside a constant, ptxas gets it right.
            continue
        elif any((operation, register) in inner for register in registers):
            return True
        elif registers & negations:
            inner.add((operation, result))
    return False

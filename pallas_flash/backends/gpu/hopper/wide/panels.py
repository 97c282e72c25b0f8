"""A product over a wide head, whose factors pass through shared memory 64 columns at a time."""

from collections.abc import Callable

from jax import Array

from pallas_flash.backends.gpu.ptx import wgmma
from pallas_flash.backends.gpu.ptx.barriers import Pipeline
from pallas_flash.backends.gpu.ptx.shared import PANEL, Matrix


def starts(size: int) -> range:
    return range(0, size, PANEL)


def multiply(
    pipeline: Pipeline, first_item: Array, size: int, factors: Callable[[Array, int], tuple[Matrix, Matrix]]
) -> Array:
    """`left @ right.T`. Each panel is an item, for whose slot and first column `factors` gives the two."""
    pending = None
    for number, column in enumerate(starts(size)):
        item = first_item + number
        left, right = (x.columns(0, min(size - column, PANEL)) for x in factors(pipeline.wait(item), column))
        before, pending = pending, wgmma.start(left, right.T, None if pending is None else pending.registers)
        if before is not None:
            wgmma.wait_for_operands(before, later=1)
            pipeline.release(item - 1)
    assert pending is not None
    product = wgmma.finish(pending)
    pipeline.release(first_item + len(starts(size)) - 1)
    return product

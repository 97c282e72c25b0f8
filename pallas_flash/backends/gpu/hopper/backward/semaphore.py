"""How tiles of keys in different blocks wait for each other at a block of dQ.

In a deterministic pass they add in a fixed order. In a *relay* there is no pass over dQ before the kernel or
after it: the first tile stores its piece, later ones add theirs, and the last reads the sum and rounds it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.ptx import sums
from pallas_flash.backends.gpu.ptx.assembly import Ref, ptx, sync_warp, uniform, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.core.operands import pytree

# A step's role in a relay. One that meets a block of dQ alone is `FIRST + LAST`.
MIDDLE, FIRST, LAST = 0, 1, 2
_DONE = 2  # Among a block's counts: whether the last step has read the sum.


def role_at(place: Array, visitors: Array) -> Array:
    return jnp.where(place == 0, FIRST, MIDDLE) + jnp.where(place == visitors - 1, LAST, MIDDLE)


class Predecessor(NamedTuple):
    """The block of an earlier head whose sum was in the same memory."""

    exists: Array
    counts: Ref


@pytree
class Semaphore:
    """Reading a count in global memory and raising it each take most of a step, so each has a warp."""

    pipeline: Pipeline  # Ready when a step may touch the sum, and free once it is being counted.
    landed: Barriers  # All of a step's additions are in global memory.
    roles: Ref | None  # In a relay: that of the step in each slot.

    WARPS = 2

    @classmethod
    def declare(cls, warpgroups: int, relay: bool) -> "Semaphore":
        pipeline, roles = Pipeline.declare(2, readers=0, lone_warps=1), plgpu.SMEM((2,), jnp.int32)
        return cls(pipeline, Barriers.declare(2, from_warpgroups=warpgroups), roles if relay else None)

    def open(
        self, item: Array, counts: Ref, place: Array | None, visitors: Array, before: Predecessor | None
    ) -> None:
        """Without a `place`, tiles go in the order in which they come, and only the last waits for all.

        A tile then waits only for steps that drew their places before it did, so none waits for ever.
        """
        slot = self.pipeline.acquire(item)
        if place is None:
            place, seen = sums.draw(counts)
            needed = jnp.where(place == visitors - 1, place, jnp.minimum(place, 1))
            sums.wait_for_at_least(counts.at[0], needed, seen)
        else:
            sums.wait_for_count(counts.at[0], place)
        if before is not None:
            must_wait = (before.exists & (place == 0)).astype(jnp.int32)
            sums.wait_for_at_least(before.counts.at[_DONE], must_wait, jnp.int32(0))
        if self.roles is not None:
            _put(self.roles.at[slot], role_at(place, visitors))
        self.pipeline.ready.arrive(item)

    def enter(self, item: Array) -> Array | None:
        """Waits for the step's turn, and returns its role if it has one."""
        slot = self.pipeline.wait(item)
        return None if self.roles is None else uniform(self.roles[slot])

    def leave(self, item: Array, staged: bool, later_stores: int = 0) -> None:
        """Additions from registers need no wait: raising the count is ordered after them."""
        sums.wait_for_additions(later_stores) if staged else sync_warp()
        self.landed.arrive(item)

    def close(self, item: Array, counts: Ref) -> None:
        word = 0 if self.roles is None else jnp.where(self.roles[self.pipeline.wait(item)] < LAST, 0, _DONE)
        self.landed.wait(item)
        self.pipeline.release(item)
        sums.signal(counts.at[word])


def _put_twin(word: Ref, value: Array) -> None:
    word[...] = value


@with_twin(_put_twin)
def _put(word: Ref, value: Array) -> None:
    ptx("st.shared.b32 [$word], $value; bar.warp.sync 0xffffffff;", word=word, value=value)

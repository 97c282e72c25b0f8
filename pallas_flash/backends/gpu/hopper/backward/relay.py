"""dQ without a pass before the backward kernel or after it.

The tiles of keys that meet a block of queries hand its dQ on. The first stores its piece, later ones add
theirs, and the last reads the sum and rounds it. A tile that meets a block alone rounds its piece at once.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_flash.backends.gpu.common.passes.query_gradient import Piece
from pallas_flash.backends.gpu.ptx import sums
from pallas_flash.backends.gpu.ptx.assembly import Ref, ptx, sync_warp, uniform, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import Barriers, Pipeline
from pallas_flash.backends.gpu.ptx.shared import PANEL
from pallas_flash.core.operands import pytree

_FIRST, _LAST = 1, 2


@pytree
class Relay:
    """Waiting for earlier tiles and reporting to later ones each take most of a step, so each has a warp."""

    pipeline: Pipeline  # Ready when a step may touch the sum, and free once it is being reported.
    landed: Barriers  # Both warpgroups have made a step's additions.
    roles: Ref  # For each slot: whether its step is the first, and the last.

    @classmethod
    def declare(cls, warpgroups: int) -> "Relay":
        pipeline = Pipeline.declare(2, readers=0, lone_warps=1)
        return cls(pipeline, Barriers.declare(2, from_warpgroups=warpgroups), plgpu.SMEM((2,), jnp.int32))

    def open(self, item: Array, counts: Ref, place: Array | None, visitors: Array) -> None:
        """Without a `place`, tiles go in the order in which they come, and only the last waits for all.

        A tile then waits only for steps that drew their places before it did, so none waits for ever.
        """
        slot = self.pipeline.acquire(item)
        if place is None:
            place, seen = sums.draw(counts)
            needed = jnp.where(place == visitors - 1, place, jnp.minimum(place, 1))
        else:
            needed, seen = place, jnp.int32(0)
        sums.wait_for_at_least(counts.at[0], needed, seen)
        role = jnp.where(place == 0, _FIRST, 0) + jnp.where(place == visitors - 1, _LAST, 0)
        _put(self.roles.at[slot], role)
        self.pipeline.ready.arrive(item)

    def hand_on(
        self,
        item: Array,
        piece: Piece,
        size: int,
        total: Ref,
        wait: Callable[[], Array],
        send: Callable[[Array], None],
    ) -> None:
        """`wait` gives a warpgroup's piece, and `send` rounds and stores it. `size` is the head's."""
        role = uniform(self.roles[self.pipeline.wait(item)])
        # Each warp has 16 of the piece's columns. Those past the head's size are padding.
        is_live = piece.column + PANEL <= size or piece.column + 16 * warp_index() < size
        earlier = sums.load_if((role == _LAST) & is_live, total)  # It arrives while the matmul ends.
        part = wait()
        pl.when((role == _FIRST) & is_live)(lambda: sums.store(part, total))
        pl.when((role == 0) & is_live)(lambda: sums.add(part, total, None))

        @pl.when(role >= _LAST)
        def _() -> None:
            send(part + earlier)
            pl.when((role == _LAST) & is_live)(lambda: sums.discard(total))

        sync_warp()
        self.landed.arrive(item)

    def close(self, item: Array, count: Ref) -> None:
        role = self.roles[self.pipeline.wait(item)]
        self.landed.wait(item)
        self.pipeline.release(item)
        pl.when(role < _LAST)(lambda: sums.signal(count))


def _put_twin(word: Ref, value: Array) -> None:
    word[...] = value


@with_twin(_put_twin)
def _put(word: Ref, value: Array) -> None:
    ptx("st.shared.b32 [$word], $value; bar.warp.sync 0xffffffff;", word=word, value=value)

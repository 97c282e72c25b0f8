"""Float32 sums in global memory, to which many blocks add tiles.

A tile is kept in the order of its registers: by warp, then by group of 8 columns, then by lane. Every
access is then 512 contiguous bytes for a warp, and no warp waits for another.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.backends.gpu.ptx import assembly, copies
from pallas_flash.backends.gpu.ptx.assembly import ONE_LANE, Ref, lane_index, ptx, warp_index, with_twin
from pallas_flash.backends.gpu.ptx.barriers import divide

MOST_COUNTED = 1 << 15  # `draw` serves fewer contributions than this.
# Sets the register `at` to a thread's or a warp's place in the sum.
_LOCATE = ".reg .b64 at; mad.wide.s32 at, $offset, 1, $total;"
_PUT = "st.shared.v4.f32 [$at + {offset}], {{$tile[{registers}]}};"


def _add_twin(tile: Array, total: Ref, through: Ref | None) -> None:
    total[...] += tile


@with_twin(_add_twin)
def add(tile: Array, total: Ref, through: Ref | None) -> None:
    """Starts `total += tile`: by an asynchronous copy `through` shared memory, or else from registers."""
    bulk = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
    _send(tile, total, through, "red.relaxed.gpu.global.add.v4.f32", bulk)


def _store_twin(tile: Array, total: Ref, through: Ref | None) -> None:
    total[...] = tile


@with_twin(_store_twin)
def store(tile: Array, total: Ref, through: Ref | None) -> None:
    """Like `add`, but begins a sum, whatever its memory held."""
    _send(tile, total, through, "st.global.cg.v4.f32", "cp.async.bulk.global.shared::cta.bulk_group")


def _send(tile: Array, total: Ref, through: Ref | None, from_registers: str, bulk: str) -> None:
    warp_bytes = tile.size
    warp, lane = warp_index() * warp_bytes, lane_index() * 16
    if through is None:
        each = _per_group(tile, from_registers + " [at + {offset}], {{$tile[{registers}]}};")
        ptx(f"{_LOCATE} {each}", tile=tile, total=total, offset=warp + lane)
        return
    copies.wait_for_stores()  # The previous tile must have left `through`.
    source = assembly.shared_address(through) + warp
    ptx(_per_group(tile, _PUT), tile=tile, at=source + lane)
    text = f"""{_LOCATE} fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;
        {ONE_LANE} {bulk} [at], [$source], {warp_bytes};
        cp.async.bulk.commit_group;"""
    ptx(text, total=total, offset=warp, source=source)


@with_twin(lambda tile, target: _store_twin(tile, target, None))
def put(tile: Array, target: Ref) -> None:
    """Writes a tile to shared memory, in the same order. Another warpgroup can `take` it after a barrier."""
    at = assembly.shared_address(target) + warp_index() * tile.size + lane_index() * 16
    ptx(_per_group(tile, _PUT), tile=tile, at=at)


@with_twin(lambda source: source[...])
def take(source: Ref) -> Array:
    tile = jax.ShapeDtypeStruct(source.shape, jnp.float32)
    at = assembly.shared_address(source) + warp_index() * tile.size + lane_index() * 16
    return ptx(_per_group(tile, "ld.shared.v4.f32 {{$out[{registers}]}}, [$at + {offset}];"), tile, at=at)


@with_twin(lambda total: total[...])
def load(total: Ref) -> Array:
    tile = jax.ShapeDtypeStruct(total.shape, jnp.float32)
    loads = _per_group(tile, "ld.global.nc.v4.f32 {{$out[{registers}]}}, [at + {offset}];")
    offset = warp_index() * tile.size + lane_index() * 16
    return ptx(f"{_LOCATE} {loads}", tile, total=total, offset=offset)


def _load_if_twin(wanted: Array, total: Ref) -> Array:
    return lax.cond(wanted, lambda: total[...], lambda: jnp.zeros(total.shape, total.dtype))


@with_twin(_load_if_twin)
def load_if(wanted: Array, total: Ref) -> Array:
    """A sum that other blocks of this kernel have written, or else zeros. It does not wait for the values."""
    tile = jax.ShapeDtypeStruct(total.shape, jnp.float32)
    zeros = " ".join(f"mov.f32 $out[{i}], 0.0;" for i in range(tile.shape[1] // 2))
    loads = _per_group(tile, "@p ld.relaxed.gpu.global.v4.f32 {{$out[{registers}]}}, [at + {offset}];")
    text = f"{_LOCATE} .reg .pred p; setp.ne.b32 p, $wanted, 0; {zeros} {loads}"
    offset = warp_index() * tile.size + lane_index() * 16
    return ptx(text, tile, total=total, offset=offset, wanted=wanted.astype(jnp.int32))


@with_twin(assembly.nothing)
def discard(total: Ref) -> None:
    """Drops the calling warp's part of a sum from the L2 cache, which would otherwise write it to memory."""
    text = ".reg .pred p;" + " ".join(
        f"setp.lt.s32 p, $lane, {total.size - start}; @p discard.global.L2 [at + {start}], 128;"
        for start in range(0, total.size, 32 * 128)
    )
    lane = lane_index() * 128
    ptx(f"{_LOCATE} {text}", total=total, offset=warp_index() * total.size + lane, lane=lane)


def _draw_twin(counts: Ref) -> tuple[Array, Array]:
    """In a word of its own, because the interpreter takes atomic operations on one word for a race."""
    place = counts[1]
    counts[1] = place + 1
    return place, jnp.int32(0)


@with_twin(_draw_twin)
def draw(counts: Ref) -> tuple[Array, Array]:
    """The next place among a sum's contributions, and how many have been counted. Both share one word."""
    text = f""".reg .pred p; setp.eq.b32 p, $lane, 0; mov.b32 $out, 0;
        @p atom.acquire.gpu.global.add.s32 $out, [$count], {MOST_COUNTED};"""
    return divide(assembly.uniform(ptx(text, assembly.INT, lane=lane_index(), count=counts)), MOST_COUNTED)


@with_twin(assembly.nothing)  # The interpreter's one block makes all contributions, one after another.
def wait_for_at_least(count: Ref, needed: Array, seen: Array) -> None:
    """Waits until `needed` contributions have been counted, in a word that `draw` may use too."""
    lax.while_loop(lambda seen: seen < needed, lambda _: _acquire(count) & MOST_COUNTED - 1, seen)


def wait_for_count(count: Ref, mine: Array | int) -> None:
    """Waits until `mine` earlier contributions to a sum have been counted in `count`."""
    lax.while_loop(lambda seen: seen != mine, lambda _: _acquire(count), _acquire(count))


def sleep_until(count: Ref, needed: int) -> None:
    """Like `wait_for_count`, for a long wait beside warps that compute."""
    text = f""".reg .pred p; .reg .b32 seen; again: ld.acquire.gpu.global.s32 seen, [$count];
        setp.ne.s32 p, seen, {needed}; @p nanosleep.u32 1000; @p bra.uni again;"""
    ptx(text, count=count)


def _signal_twin(count: Ref) -> None:
    count[...] += 1


@with_twin(_signal_twin)
def signal(count: Ref) -> None:
    """Counts a contribution in `count`, after all additions that the calling warp has seen land."""
    ptx(f"{ONE_LANE} red.release.gpu.global.add.s32 [$count], 1;", count=count)


@with_twin(assembly.nothing)
def wait_for_additions(later: int) -> None:
    """Waits until the calling warp's additions have landed, while the `later` stores after them run on."""
    ptx(f"cp.async.bulk.wait_group {later}; bar.warp.sync 0xffffffff;")


@with_twin(lambda count: count[...])
def _acquire(count: Ref) -> Array:
    return ptx("ld.acquire.gpu.global.s32 $out, [$count];", assembly.INT, count=count)


def _per_group(tile: Array | jax.ShapeDtypeStruct, instruction: str) -> str:
    groups = range(tile.shape[1] // 8)
    return "\n".join(instruction.format(offset=512 * i, registers=f"{4 * i}:{4 * i + 4}") for i in groups)

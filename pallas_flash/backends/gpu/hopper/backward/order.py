"""The order of a backward pass whose tiles wait for each other.

In a deterministic one, a head's tiles of keys add to each block of dQ in the order of their tickets. So they
follow each other through the queries, and a tile that comes too close to the one before has to wait.
"""

from jax.experimental import pallas as pl

from pallas_flash.backends.gpu.common.passes import backward_pass
from pallas_flash.backends.gpu.common.scheduler import Schedule, even_sections
from pallas_flash.backends.gpu.hopper.tiles import CACHE_BYTES
from pallas_flash.core.config import Target
from pallas_flash.core.problem import Problem

# How far a tile should run ahead of the next, in queries times head size. More would overflow the L2 cache.
_LEAD = 128 * 128
_TILES_TOGETHER = 8  # Of one head, in packed documents. Fewer would read its queries too often.
_MANY_WAVES = 12  # With so many, it costs little if the longest tiles come last.
_SHORT = 4096  # Queries. Mirroring has been measured to gain up to this length.
_HANDOVER = 80  # Passing a semaphore on takes as long as a tile takes for this many queries.
_SUM = 150  # Zeroing and reading a sum of dQ takes as long as this many keys.
_LEAST_GAIN = 0.03  # In time, for which another sum is worth its memory.


def schedule_for(problem: Problem, block_kv: int, target: Target) -> Schedule:
    band, masks = problem.rules.band, problem.rules.masks
    # A tile would catch up with a longer one at each head of a group, so uneven tiles take single heads.
    is_uneven = bool(masks) or (band.left is None) != (band.right is None)
    schedule = backward_pass.schedule_for(
        problem, block_kv, target, CACHE_BYTES, True, single_heads=is_uneven
    )
    is_short_triangle = band.left is None and band.right is not None and problem.num_queries <= _SHORT
    if (
        is_short_triangle
        and not masks
        and band.shows_each_query_a_key
        and schedule.tickets >= _MANY_WAVES * schedule.multiprocessors
    ):
        # Each tile starts on the diagonal, where the tile of later keys is ahead of it from the start.
        return schedule._replace(mirrored=True)
    return spaced(problem, schedule)


def spaced(problem: Problem, schedule: Schedule) -> Schedule:
    """The more heads are worked on together, the further apart the tiles of each one start."""
    work = _queries_of_a_job(problem, schedule) * problem.query.shape[-1]
    section = max(pl.cdiv(_LEAD * schedule.multiprocessors, work), schedule.section)
    if problem.rules.has_local_mask:
        # In a small last section, the first tiles of a long document would start late and end last.
        section = max(section, schedule.multiprocessors // _TILES_TOGETHER)
    return schedule._replace(section=even_sections(schedule.heads, section))


def heads_under_way(schedule: Schedule) -> int:
    """For how many of the schedule's heads a relay or a recycler needs a sum of dQ at one time.

    A head waits for the one whose memory it takes. That one is in an earlier section, so its tiles have all
    been handed out, and nearly always have ended.
    """
    if schedule.run > 1:
        return schedule.blocks
    in_blocks = pl.cdiv(schedule.blocks, schedule.tiles)
    most = schedule.heads if schedule.sequences > 1 else 2 * (schedule.section + in_blocks)
    return min(most, schedule.heads)


def count_sums(problem: Problem, schedule: Schedule) -> int:
    """Into how many partial sums each head's dQ is split.

    A head's first tiles start together, and each waits for the one before it to add to the first block of dQ.
    With few heads that wait is much of the pass. Tiles that add to different sums do not wait for each other,
    but each sum has to be zeroed and read.
    """
    if schedule.mirrored or problem.rules.masks:
        return 1
    queue = min(schedule.tiles, schedule.multiprocessors / schedule.section) - 1
    waiting = queue * _HANDOVER / (_queries_of_a_job(problem, schedule) * schedule.tickets / schedule.blocks)
    cost = _SUM / max(problem.rules.band.typical_keys, 1) + _LEAST_GAIN
    return min((1, 2, 3, 4), key=lambda count: waiting / count + cost * count)


def _queries_of_a_job(problem: Problem, schedule: Schedule) -> int:
    heads = problem.total_heads // schedule.heads
    return heads * max(problem.rules.band.typical_keys * problem.num_queries // problem.num_keys, 1)

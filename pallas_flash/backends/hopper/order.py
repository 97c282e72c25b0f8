"""The schedule of a deterministic backward pass.

A head's tiles of keys add to each block of dQ in the order of their tickets. So they follow each other
through the queries, and a tile that comes too close to the one before has to wait.
"""

import math

from jax.experimental import pallas as pl

from pallas_flash.backends.mosaic.scheduler import Schedule, even_sections
from pallas_flash.core.problem import Problem

# The distance between two tiles, in queries times head size. A longer one would overflow the L2 cache.
_LEAD = 128 * 128
_MANY_WAVES = 12  # With so many, it costs little if the longest tiles come last.


def spaced_out(schedule: Schedule, problem: Problem) -> Schedule:
    band = problem.rules.band
    is_triangle = band.left is None and band.right is not None and not problem.rules.masks
    if is_triangle and schedule.tickets >= _MANY_WAVES * schedule.multiprocessors:
        # Each tile starts on the diagonal, where the tile of later keys is ahead of it from the start.
        return schedule._replace(mirrored=True)
    # The more heads are worked on together, the further apart the tiles of each one start.
    heads_per_job = math.prod(problem.score_shape[:-2]) // schedule.heads
    queries = max(band.typical_keys * problem.num_queries // problem.num_keys, 1) * heads_per_job
    section = pl.cdiv(_LEAD * schedule.multiprocessors, queries * problem.query.shape[-1])
    return schedule._replace(section=even_sections(schedule.heads, max(section, schedule.section)))

"""A traced window may turn out to be narrow, and a narrow one has much faster tiles.

So a pass may hold two kernels, and the window's value picks one. The first knows a bound on the window.
"""

from collections.abc import Callable

from jax import lax

from pallas_flash.core.problem import Problem

FORWARD_WIDTH, BACKWARD_WIDTH = 128, 1023  # Of both sides together.


def by_width[T](
    problem: Problem, width: int, is_fast: Callable[[Problem], bool], run: Callable[[Problem], T]
) -> T:
    """`run(problem)`, with a branch for windows up to this width if that gets them a faster kernel."""
    band = problem.rules.band
    bounded = band.bounded(width) if band.has_traced_side and not is_fast(problem) else None
    if bounded is None or not is_fast(narrow := problem.with_rules(band=bounded)):
        return run(problem)
    return lax.cond(bounded.keeps_its_bounds(), lambda: run(narrow), lambda: run(problem))

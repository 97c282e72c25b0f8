"""A traced window may turn out to be narrow, and a narrow one has much faster tiles.

So a pass may hold two kernels, and the window's value picks one. The first knows a bound on the window.
"""

from collections.abc import Callable, Iterable

from jax import lax

from pallas_flash.core.problem import Problem

FORWARD_WIDTHS, BACKWARD_WIDTHS = (128,), (1023, 639)  # Of both sides together, the widest first.


def by_width[T](
    problem: Problem, widths: Iterable[int], is_fast: Callable[[Problem], bool], run: Callable[[Problem], T]
) -> T:
    """`run(problem)`, with a branch for the first of these widths that gets it the fast tiles."""
    band = problem.rules.band
    if band.has_traced_side and not is_fast(problem):
        for bounded in filter(None, map(band.bounded, widths)):
            if is_fast(narrow := problem.with_rules(band=bounded)):
                return lax.cond(bounded.keeps_its_bounds(), lambda x=narrow: run(x), lambda: run(problem))
    return run(problem)

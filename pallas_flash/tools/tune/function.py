"""`pallas_flash.tune`: a search in the caller's own process."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from pallas_flash.core import checks
from pallas_flash.core.config import Config, completed
from pallas_flash.dispatch.tuning import file, keys, lookup
from pallas_flash.tools.tune import report
from pallas_flash.tools.tune.bench import Bench
from pallas_flash.tools.tune.inputs import Inputs
from pallas_flash.tools.tune.search import Outcome, Search
from pallas_flash.tools.tune.subjects import searches_for


def tune(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    passes: Sequence[str] = ("forward", "backward"),
    quiet: bool = False,
    **options: Any,
) -> Config:
    """Finds the fastest tiles for one call of `dot_product_attention`, and stores them in the tuning file.

    Takes that function's arguments, as one device sees them. An array may be a `jax.ShapeDtypeStruct`, unless
    its values decide which blocks are skipped. Each candidate is compiled, checked against the portable
    backend in float32, and timed on the default device.

    With `forward_mode=True`, the forward pass's search is followed by one for the tangent kernel. With
    `cache=`, the arguments are those of `cached_attention`, with None for `key` and `value`, and the cache's
    lengths are those of a typical step.

    Calls that are traced from now on use the winners, in this process and in later ones. A function that
    `jax.jit` has traced already keeps its tiles until `jax.clear_caches()`.

    Args:
        passes: Which of `"forward"` and `"backward"` to search.
        quiet: Whether to leave out the progress bar and the table of candidates.

    Returns:
        The winners, which without a cache are fit for `config=`. The fields of a pass are None where the
        built-in choice won.

    Raises:
        OSError: If the tuning file cannot be written.
        ValueError: If the tuning file is damaged or of a later version. Both are found before the search.
        RuntimeError: If no candidate of a pass gives the right result.
    """
    passes, quiet = _checked_passes(passes), checks.as_flag("quiet", quiet)
    optional = {"bias": bias, "mask": mask, "cache": options.pop("cache", None)}
    options |= {name: x for name, x in optional.items() if x is not None}
    inputs = Inputs(query=query, key=key, value=value, **options)
    names = searches_for(
        passes, has_cache="cache" in options, forward_mode=options.get("forward_mode") is True
    )
    benches, winners = [Bench(inputs, name) for name in names], Config()
    with jax.set_mesh(None), report.progress_bar(len(benches), quiet=quiet) as update:
        for bench in benches:
            bench.plan()  # Bad arguments for either pass show before any search.
        path = file.writable_location()
        for number, bench in enumerate(benches):
            search = Search(contextlib.nullcontext(), functools.partial(update, number))
            outcome = search.run(bench)
            update(number, 1.0)
            if not quiet:
                print(report.table(outcome), flush=True)
            winner = _keep(outcome, path)
            winners = winners if outcome.key.pass_name == "tangent" else completed(winners, winner)
    return winners


def _keep(outcome: Outcome, path: str) -> Config:
    if not outcome.trials:
        return Config()
    if outcome.winner is None:
        raise RuntimeError(f"No candidate works for the {report.table(outcome)}")
    file.save(path, outcome.key, outcome.winner.candidate.config)
    lookup.forget()
    for trial in outcome.trials:
        if trial.failure:
            message = f"pallas_flash.tune left out {trial.candidate.tiles} on {outcome.key.implementation}"
            warnings.warn(f"{message}. It {trial.failure}", stacklevel=3)
    return outcome.winner.candidate.config


def _checked_passes(passes: Any) -> list[str]:
    if not isinstance(passes, tuple | list) or not passes or any(x not in keys.PASSES for x in passes):
        raise ValueError(f"passes must be ('forward',), ('backward',) or both, got {passes!r:.80}")
    return [name for name in keys.PASSES if name in passes]

"""What a winner is stored under. Users keep their files, so nothing here may change its name or meaning."""

import dataclasses
import json
import math
from typing import Any

from pallas_flash.core.config import Config, Key, Options
from pallas_flash.core.pages import CachedProblem
from pallas_flash.core.problem import Problem, Rules

_SIZES = ("block_q", "block_kv", "num_stages")
# The fields of `Config` that belong to each pass.
FIELDS = {
    "forward": (*_SIZES, "software_exp2"),
    "backward": ("backward_block_q", "backward_block_kv", "two_cta"),
    "tangent": _SIZES,
    "cache": _SIZES,
}
PASSES = ("forward", "backward")  # Those for which a user's own `Config` speaks.


def key_of(backend: str, pass_name: str, problem: Problem, options: Options) -> Key:
    features = _features(problem.rules)
    if pass_name == "backward" and options.deterministic:
        features.append("deterministic_backward")
    call = {
        "batch": math.prod(problem.batch_shape),
        "length": problem.num_queries,
        "kv_length": problem.num_keys,
        "heads": problem.num_heads,
        "kv_heads": problem.num_key_heads,
        "head_dim": problem.key.shape[-1],
        "value_dim": problem.value.shape[-1],
        "dtype": problem.query.dtype.name,
        "window": [problem.rules.band.left, problem.rules.band.right],
        "features": sorted(set(features)),
    }
    return Key(options.target.name, backend, pass_name, canonical(call))


def key_of_cache(backend: str, problem: CachedProblem, options: Options) -> Key:
    """The same for any lengths, and for pools that are interleaved or apart."""
    key, pages = key_of(backend, "cache", problem.without_cache(), options), problem.pages
    cache = {
        "dtype": pages.keys.dtype.name,
        "page_size": None if pages.table is None else pages.page_size,
        "latent": pages.latent_size is not None,
        "packed": problem.query_starts is not None,
    }
    return key._replace(call=canonical(json.loads(key.call) | {"cache": cache}))


def canonical(fields: dict[str, Any]) -> str:
    """A hashable form that does not depend on the order of the fields."""
    return json.dumps(fields, sort_keys=True)


def fields_of(config: Config, pass_name: str) -> dict[str, Any]:
    """Those that are set, and belong to the pass."""
    fields = dataclasses.asdict(config)
    return {name: fields[name] for name in FIELDS[pass_name] if fields[name] is not None}


def _features(rules: Rules) -> list[str]:
    """The arguments that add work to a kernel."""
    optional = {
        "dropout_rate": rules.dropout,
        "key_value_seq_lengths": rules.band.key_lengths,
        "local_window_size": rules.band.has_traced_side or None,
        "precise_backward": rules.precise or None,
        "quantization": rules.quantization,
        "query_offset": rules.band.offset,
        "query_seq_lengths": rules.band.query_lengths,
        "sinks": rules.sinks,
    }
    names = [x.argument for x in (*rules.masks, *rules.features)]
    return names + [name for name, value in optional.items() if value is not None]

"""Which keywords the modules and the hook pass on to `dot_product_attention`, and which they refuse."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flax import linen

from pallas_flash.api.attention import dot_product_attention
from pallas_flash.cache.caches import check_latent
from pallas_flash.core.features.rotary import Rotary, RotaryTables

if TYPE_CHECKING:
    from flax import nnx

type Options = Mapping[str, Any]

# Arguments of `dot_product_attention` that are not options, each with what to do instead.
_RESERVED = {
    **dict.fromkeys(("query", "key", "value", "mask", "dropout_rng"), "the Flax module supplies it"),
    **dict.fromkeys(("dropout_rate", "broadcast_dropout", "precision"), "set it on the Flax module"),
}

# What a call may give. Read from the signature, so that a new feature reaches Flax by itself.
OPTIONS = frozenset({*inspect.signature(dot_product_attention).parameters, "rotary"} - _RESERVED.keys())

# The options that describe a layer rather than its inputs: constructor arguments of both modules.
LAYER_OPTIONS = (
    "is_causal",
    "local_window_size",
    "rotary",
    "scale",
    "logits_soft_cap",
    "alibi_slopes",
    "score_mod",
    "mask_mod",
    "implementation",
    "config",
    "deterministic_backward",
    "quantization",
    "precise_backward",
)

# What only a module's call takes.
_CALL_ONLY = OPTIONS.difference(LAYER_OPTIONS) | {
    "mask",
    "sow_weights",
    "sow_max_logit",
    "input_positions",
    "cache",
    "new_lengths",
    "batch_invariant",
    "tree_mask",
}


def from_nnx(name: str) -> Any:
    """A member of `flax.nnx`, without importing it. Until it is imported, an object that equals no other."""
    return getattr(sys.modules.get("flax.nnx"), name, object())


def refuses_call_options[Module](module: type[Module]) -> type[Module]:
    """Makes a module's constructor say where an option of the call belongs."""
    construct = module.__init__

    @functools.wraps(construct)
    def checked(self: Module, *args: Any, **keywords: Any) -> None:
        if misplaced := sorted(keywords.keys() & _CALL_ONLY):
            raise TypeError(
                f"{', '.join(misplaced)} cannot be given to the constructor of {module.__qualname__}. "
                f"Give it to the call: layer(x, {misplaced[0]}=...)."
            )
        construct(self, *args, **keywords)

    module.__init__ = checked  # type: ignore[method-assign, assignment]
    return module


def checked_options(options: Options) -> dict[str, Any]:
    """Drops the options that are `None`, and refuses names that are not options."""
    for name in options:
        if name in _RESERVED:
            raise TypeError(f"{name} is not an attention option: {_RESERVED[name]}.")
        if name not in OPTIONS:
            raise TypeError(f"Unknown attention option {name!r}. Choose from {', '.join(sorted(OPTIONS))}.")
    given = {name: value for name, value in options.items() if value is not None}
    if "rotary" in given:
        given["rotary"] = as_rotary(given["rotary"])
    return given


def options_for_call(module: "nnx.Module | linen.Module", overrides: Options) -> dict[str, Any]:
    """A module's own options, with those given to one call taking precedence."""
    own = {name: getattr(module, name) for name in LAYER_OPTIONS}
    return checked_options(own) | checked_options(overrides)


def check_value_dim(value_dim: int | None, head_size: int, inputs_v: Any = None) -> None:
    if value_dim is None:
        return
    check_latent("value_dim", value_dim, head_size, None)
    if inputs_v is not None:
        raise ValueError(f"inputs_v cannot be given with value_dim={value_dim}: the keys hold the values.")


def as_rotary(rotary: "Rotary | RotaryTables | nnx.RoPE | None") -> Rotary | RotaryTables | None:
    """Turns Flax's `RoPE` into the equivalent `Rotary`, which has no variables to add to a checkpoint."""
    if rotary is None or isinstance(rotary, Rotary | RotaryTables):
        return rotary
    if type(rotary) is from_nnx("RoPE"):  # A subclass may rotate in some other way.
        return Rotary(theta=rotary.theta)
    raise TypeError(
        f"rotary must be a pallas_flash.Rotary, RotaryTables, a plain nnx.RoPE or None, got {rotary!r}."
    )


def refuse_attention_fn(attention_fn: object) -> None:
    """The modules are their own attention function, so they accept only Flax's default."""
    if attention_fn not in (from_nnx("dot_product_attention"), linen.dot_product_attention):
        raise ValueError(
            f"attention_fn={attention_fn!r} would replace the fused attention. Leave it out and give the "
            "options (rotary, is_causal, ...) to this module, or use Flax's own module."
        )


def refuse_custom_einsums(**einsums: object) -> None:
    """Linen lets a caller replace the two matmuls, which a fused kernel cannot allow."""
    for name, einsum in einsums.items():
        if einsum is not None:
            raise ValueError(
                f"{name}={einsum!r} cannot be honoured, because the attention matmuls run inside one "
                "kernel. Leave it as None, or use Flax's own attention."
            )

"""Runs a `Case` on a backend, forward and backward, and holds the results to the accuracy rule."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_flash
from tests.support import reference

# Options that choose how a result is computed or returned, and so mean nothing to the reference.
LIBRARY_OPTIONS = (
    "broadcast_dropout",
    "config",
    "deterministic_backward",
    "dropout_rng",
    "precise_backward",
    "precision",
    "return_residual",
)


def attention_on(backend, **options):
    return functools.partial(pallas_flash.dot_product_attention, implementation=backend.name, **options)


def check(case, backend, attend=None, optimize=False):
    """Checks the output, residual and gradients of a case, and returns them by name.

    The library gets NaN past the sequence lengths, in its inputs and cotangents; the reference does not.
    `attend` replaces the plain call of the library, for tests that wrap it in a transformation.
    `optimize` is as in `run`.
    """
    arguments, cotangents = case.draw()
    expectation = Expectation(arguments, cotangents, case.wrt, backend)
    padding = padding_of(case, arguments)
    arguments, cotangents = poison(arguments, cotangents, padding)
    runs = run(attend or attention_on(backend), arguments, cotangents, case.wrt, backend.repeats, optimize)

    first = runs[0]
    is_deterministic = arguments.get("deterministic_backward", False)
    for results in runs:
        assert_same_bits(results, first, names=first if is_deterministic else {"output", "residual"})
        expectation.assert_met(results)
        _assert_zero_where_unused(
            results, np.isneginf(expectation.exact["residual"]), padding_keys=padding[1]
        )
    return first


def run(attend, arguments, cotangents, wrt, repeats=1, optimize=False):
    """Compiles a forward and backward pass once, and returns the results of each repeat by name.

    On a CPU, small cases skip LLVM's optimisations. `optimize` keeps them, for tests of extreme values, on
    which a fused multiply-add can change the answer.
    """
    traced, constants = split(arguments)
    is_quick = jax.default_backend() == "cpu" and not optimize
    compiler_options = _quick_compilation(arguments["query"], arguments["key"]) if is_quick else None

    @functools.partial(jax.jit, compiler_options=compiler_options)
    def step(traced, cotangents):
        return _differentiate(attend, traced | constants, cotangents, wrt)

    operands = jax.device_put((traced, cotangents))
    runs = []
    for _ in range(repeats):
        _leave_nan_in_free_memory(operands)
        runs.append(jax.device_get(step(*operands)))
    return runs


def run_forward(attend, arguments, repeats=1):
    """The output of a call that is not differentiated, for each repeat."""
    traced, constants = split(arguments)
    step = jax.jit(lambda traced: attend(**traced, **constants))
    return [jax.device_get(step(traced)) for _ in range(repeats)]


class Expectation:
    """The reference's results for one call, exact and in the arithmetic of plain attention."""

    def __init__(self, arguments, cotangents, wrt, backend):
        self.dtype = arguments["query"].dtype
        self.soft_cap = arguments.get("logits_soft_cap") is not None
        self.dtypes = {name: leaf.dtype for name, leaf in _named_gradients({n: arguments[n] for n in wrt})}
        self.dtypes["output"] = self.dtype
        wide = jnp.promote_types(self.dtype, jnp.float32)
        if arguments.get("return_residual"):
            self.dtypes["residual"] = wide
        else:
            cotangents = (cotangents[0], np.zeros(cotangents[0].shape[:-1], wide))

        number_format = self._plain_format(arguments, backend)
        definition = {name: value for name, value in arguments.items() if name not in LIBRARY_OPTIONS}
        if arguments.get("dropout_rate"):
            definition["dropout_keep"] = dropout_pattern_of(arguments)
        traced, constants = split(definition)
        widen = lambda x: x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x
        traced, cotangents = jax.tree.map(widen, (traced, cotangents))

        # XLA would otherwise be free to drop a conversion to 16 bits and back.
        compiler_options = {"xla_allow_excess_precision": False}
        compiler_options |= _quick_compilation(arguments["query"], arguments["key"])

        @functools.partial(jax.jit, compiler_options=compiler_options)
        def evaluate(traced, cotangents, rounded):
            rounding = reference.Rounding(number_format, rounded)
            attend = functools.partial(reference.attention, rounding=rounding)
            return _differentiate(attend, traced | constants, cotangents, wrt)

        with on_cpu():
            self.exact, self.plain = (jax.device_get(evaluate(traced, cotangents, r)) for r in (False, True))

    def _plain_format(self, arguments, backend):
        if self.dtype.itemsize == 2:
            return self.dtype
        is_default_float32 = self.dtype == jnp.float32 and arguments.get("precision") is None
        return reference.TF32 if is_default_float32 and backend.has_tf32_accuracy else None

    def assert_met(self, results, index=...):
        """Checks every result, or its part at `index`."""
        assert {name: x.dtype for name, x in results.items()} == self.dtypes
        for name, actual in results.items():
            reference.assert_accurate(
                name,
                actual,
                self.exact[name][index],
                self.plain[name][index].astype(actual.dtype),
                dtype=actual.dtype if name == "residual" else self.dtype,
                soft_cap=self.soft_cap,
            )


def assert_same_bits(results, expected, names):
    for name in results.keys() & names:
        assert results[name].tobytes() == expected[name].tobytes(), f"{name} differs between two runs"


def dropout_pattern(attend, batch, heads, queries, keys, dtype=jnp.float32, **options):
    """Which weights a call keeps, as booleans of shape `[*batch, heads, queries, keys]`.

    Equal scores and one-hot values make the output a copy of the weights.
    """
    query = np.zeros((*batch, queries, heads, 64), dtype)
    key = np.zeros((*batch, keys, heads, 64), dtype)
    value = np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (*batch, keys, heads, keys))
    traced, constants = split(options)
    compiler_options = _quick_compilation(query, key) if jax.default_backend() == "cpu" else None
    weigh = jax.jit(functools.partial(attend, **constants), compiler_options=compiler_options)
    weights = weigh(query, key, value, **traced)
    return np.swapaxes(np.asarray(weights) != 0, -2, -3)


def on_cpu():
    """References run on the CPU, which compiles quickly and has no TF32."""
    has_cpu = not jax.config.jax_platforms or "cpu" in jax.config.jax_platforms
    return jax.default_device(jax.devices("cpu")[0]) if has_cpu else contextlib.nullcontext()


def _quick_compilation(query, key):
    """Compiler options for the CPU, where a small computation takes far longer to optimise than to run."""
    scores = np.prod(query.shape[:-1]) * key.shape[-3]
    return {"xla_backend_optimization_level": 0} if scores < 2**21 else {}


def dropout_pattern_of(arguments):
    """Asks the portable backend, so a case with dropout also shows that all backends draw one pattern."""
    *batch, queries, heads, _ = arguments["query"].shape
    names = {"dropout_rate", "dropout_rng", "broadcast_dropout", "query_offset"}
    options = {name: arguments[name] for name in names & arguments.keys()}
    attend = functools.partial(pallas_flash.dot_product_attention, implementation="xla")
    with on_cpu():
        return dropout_pattern(attend, batch, heads, queries, arguments["key"].shape[-3], **options)


def split(arguments):
    """Separates the arguments that hold arrays from the constants."""

    def holds_arrays(value):
        leaves = jax.tree.leaves(value)
        return bool(leaves) and all(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves)

    traced = {name: value for name, value in arguments.items() if holds_arrays(value)}
    return traced, {name: value for name, value in arguments.items() if name not in traced}


def _differentiate(attend, arguments, cotangents, wrt):
    def forward(variables):
        options = {name: as_closure(value) for name, value in (arguments | variables).items()}
        result = attend(options.pop("query"), options.pop("key"), options.pop("value"), **options)
        return result if isinstance(result, tuple) else (result,)

    outputs, backward = jax.vjp(forward, {name: arguments[name] for name in wrt})
    (gradients,) = backward(tuple(cotangents[: len(outputs)]))
    return dict(zip(("output", "residual"), outputs, strict=False)) | dict(_named_gradients(gradients))


def as_closure(value):
    """Hides the arrays of a `Partial` in an ordinary closure, which is what users write."""
    return (lambda *args: value(*args)) if isinstance(value, jax.tree_util.Partial) else value


def _named_gradients(variables):
    for name, variable in variables.items():
        for number, leaf in enumerate(jax.tree.leaves(variable)):
            yield f"d_{name}{number or ''}", leaf


def padding_of(case, arguments):
    """Which queries and which keys lie past their lengths, as `[*batch, T]` and `[*batch, S]`."""

    def past(name, size):
        lengths = np.asarray(arguments.get(name, size))
        return np.broadcast_to(np.arange(size) >= lengths[..., None], (*case.batch, size))

    return past("query_seq_lengths", case.T), past("key_value_seq_lengths", case.S)


def poison(arguments, cotangents, padding):
    def with_nan(array, where):
        array = array.copy()
        array[where] = np.nan
        return array

    queries, keys = padding
    poisoned = {"query": with_nan(arguments["query"], queries)}
    poisoned |= {name: with_nan(arguments[name], keys) for name in ("key", "value")}
    if (bias := arguments.get("bias")) is not None:
        # An element of a broadcast bias is padding only if it is so for every pair that reads it.
        unread = (queries[..., :, None] | keys[..., None, :])[..., None, :, :]
        shape = (1,) * (unread.ndim - bias.ndim) + bias.shape
        unread = unread.all(axis=tuple(np.flatnonzero(np.equal(shape, 1))), keepdims=True)
        poisoned["bias"] = with_nan(bias, np.broadcast_to(unread, shape).reshape(bias.shape))
    return arguments | poisoned, tuple(with_nan(cotangent, queries) for cotangent in cotangents)


def _leave_nan_in_free_memory(operands):
    """Makes it likely that a GPU's allocator hands out NaN for the results, should a kernel skip a part."""
    if jax.default_backend() == "gpu":
        sizes = [x.size * 4 for x in jax.tree.leaves(operands)]
        jax.block_until_ready([jax.device_put(np.full(size, 0xFF, np.uint8)) for size in sizes])


def _assert_zero_where_unused(results, empty_rows, padding_keys):
    for name in ("output", "d_query"):
        assert not results[name][empty_rows].any(), f"{name} is not zero in a row that sees no key"
    for name in ("d_key", "d_value"):
        assert not results[name][padding_keys].any(), f"{name} is not zero past the key lengths"

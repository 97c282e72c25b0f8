"""Sharded training calls, built alike for host devices, for absent GPUs and for a mesh of one GPU."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import pallas_flash
from tests.support import harness, reference
from tests.support.backends import Backend, Place
from tests.support.host_devices import make_mesh
from tests.support.inputs import Case

SHARED = P()
PORTABLE = Backend("xla", Place.PORTABLE)


@dataclasses.dataclass(frozen=True)
class Sharded:
    """A case, a mesh and a way to use it. Arrays that `specs` does not name are replicated.

    The styles are "Explicit", "Auto", "in_shardings" (nothing else reveals the mesh), "shard_map", and
    "contiguous" or "zigzag" for `ring_attention` over the axis "sequence".
    """

    case: Case
    style: str
    sizes: dict
    specs: dict

    def compile(self, implementation, devices=None, drawn=None, differentiate=True):
        """Returns the compiled step and its arguments, which are still on the host."""
        kind = "Auto" if self.style in ("Auto", "in_shardings") else "Explicit"
        mesh = make_mesh(kind, devices, **self.sizes)
        arguments, (d_output, d_residual) = drawn or self.case.draw()
        arrays, constants = harness.split(arguments)
        given = self._reorder(pallas_flash.to_zigzag, (arrays, (d_output, d_residual)))
        specs = {name: self.specs.get(name, SHARED) for name in arrays}
        result_specs = specs["query"], P(*specs["query"][:3])
        attend = self._attend(
            mesh, specs, result_specs, constants | {"implementation": implementation, "return_residual": True}
        )
        gradient_specs = {name: specs[name] for name in self.case.wrt if differentiate}

        def step(arrays, cotangents):
            results, pull_back = jax.vjp(lambda x: attend(arrays | x), {n: arrays[n] for n in gradient_specs})
            return results, pull_back(cotangents)[0]

        placed = functools.partial(jax.tree.map, functools.partial(jax.NamedSharding, mesh))
        shardings, options = placed((specs, result_specs)), {}
        if kind == "Auto":  # The results' sharding is left to the compiler.
            options["out_shardings"] = None, placed(gradient_specs)
        if self.style == "in_shardings":
            shapes, options["in_shardings"] = given, shardings
        else:
            describe = lambda sharding, x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            shapes = jax.tree.map(
                lambda s, x: jax.tree.map(functools.partial(describe, s), x), shardings, given
            )
        in_context = self.style == "Explicit" and "score_mod" in arguments  # Both ways must work.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if in_context else contextlib.nullcontext():
            return jax.jit(step, **options).lower(*shapes).compile(), given, shardings

    def run(self, implementation, drawn=None):
        """Returns the compiled step, and its results under the names that `harness.run` uses."""
        compiled, given, shardings = self.compile(implementation, drawn=drawn)
        (output, residual), gradients = compiled(*jax.device_put(given, shardings))
        assert output.sharding.is_equivalent_to(shardings[1][0], output.ndim), output.sharding
        gradients, (output, residual) = self._reorder(
            pallas_flash.from_zigzag, jax.device_get((gradients, (output, residual)))
        )
        return compiled, {"output": output, "residual": residual} | dict(harness._named_gradients(gradients))

    def check_against_one_device(self):
        compiled, results = self.run("xla")
        arguments, cotangents = self.case.draw()
        attend = functools.partial(
            pallas_flash.dot_product_attention, implementation="xla", return_residual=True
        )
        [expected] = harness.run(attend, arguments, cotangents, self.case.wrt)
        assert results.keys() == expected.keys()
        for name, exact in expected.items():
            reference.assert_accurate(name, results[name], exact, exact, dtype=jnp.float32)
        return compiled

    def expectation(self):
        """For a case that returns its residual."""
        return harness.Expectation(*self.case.draw(), self.case.wrt, PORTABLE)

    def check_against_the_reference(self):
        """The library gets NaN wherever the reference has padding."""
        arguments, cotangents = self.case.draw()
        poisoned = harness.poison(arguments, cotangents, harness.padding_of(self.case, arguments))
        compiled, results = self.run("xla", poisoned)
        self.expectation().assert_met(results)
        return compiled

    def forward(self):
        """The compiled forward pass alone."""
        return self.compile("xla", differentiate=False)[0]

    def _attend(self, mesh, specs, result_specs, constants):
        function = pallas_flash.dot_product_attention
        if self.style in ("contiguous", "zigzag"):
            function = functools.partial(pallas_flash.ring_attention, axis_name="sequence", order=self.style)

        def attend(arrays):
            options = {name: harness.as_closure(x) for name, x in (arrays | constants).items()}
            return function(**options)

        if self.style in ("Explicit", "Auto", "in_shardings"):
            return attend
        return jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=result_specs, check_vma=True)

    def _reorder(self, reorder, given):
        if self.style != "zigzag":
            return given
        move = lambda x: np.asarray(reorder(x, self.sizes["sequence"]))
        by_token = ("query", "key", "value", "segment_ids")
        return {n: move(x) if n in by_token else x for n, x in given[0].items()}, tuple(map(move, given[1]))


def over_batch_and_heads(case, style, sizes=None, key=None, **specs):
    query = P("data", None, "heads")
    key = query if key is None else key
    return Sharded(
        case, style, sizes or {"data": 2, "heads": 4}, {"query": query, "key": key, "value": key} | specs
    )


def over_sequence(case, style, sizes=None, **specs):
    sizes = sizes or {"sequence": 8}
    tokens = P(*(axis if axis in sizes else None for axis in ("data", "sequence", "heads")))
    defaults = dict.fromkeys(("query", "key", "value"), tokens) | {"segment_ids": P(*tokens[:2])}
    return Sharded(case, style, sizes, defaults | specs)


def over_queries(case, style, sizes=None, **specs):
    """Every device holds whole keys."""
    sharded = over_sequence(case, style, sizes)
    batch, _, heads = sharded.specs["query"]
    whole = dict.fromkeys(("key", "value"), P(batch, None, heads)) | {"segment_ids": P(batch)}
    return dataclasses.replace(sharded, specs=sharded.specs | whole | specs)

"""Sequences that are spread over eight host devices, or over two processes."""

import functools
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from pallas_flash import checkpoint_policy, from_zigzag, ring_attention, to_zigzag
from pallas_flash.core.features.band import Band
from pallas_flash.sharding import ring_schedule
from tests.sharding.sharded import over_sequence
from tests.sharding.test_sharding import assert_close, attend, gradient_of, inputs
from tests.support.host_devices import collectives, make_mesh, on_eight_devices
from tests.support.inputs import Case, documents, int32, normal, random_key, slopes

small = functools.partial(Case, B=2, T=48, N=4, K=2, H=8, dtype=jnp.float32)
ALL_THREE = {"data": 2, "sequence": 2, "heads": 2}
RINGS = {
    "zigzag-packed": over_sequence(
        small("packed", is_causal=True, segment_ids=documents(3), logits_soft_cap=2.0), "zigzag"
    ),
    "two-sided-window": over_sequence(small("window", local_window_size=(7, 3)), "contiguous"),
    "zigzag-window": over_sequence(small("window", local_window_size=(8, 0)), "zigzag"),
    "cross-attention": over_sequence(
        small("cross", S=80, is_causal=True, query_offset=int32(32, -5), key_value_seq_lengths=int32(80, 13)),
        "contiguous",
    ),
    "traced-window-and-cap": over_sequence(
        small(
            "traced",
            local_window_size=(np.array(8, np.int32), 0),
            logits_soft_cap=np.array(1.5, np.float32),
            wrt=("logits_soft_cap",),
        ),
        "zigzag",
    ),
    "explicit-three-axes": over_sequence(
        small("three", is_causal=True, segment_ids=documents(3)), "Explicit", ALL_THREE
    ),
    "explicit-features": over_sequence(
        small(
            "features",
            query_seq_lengths=int32(48, 20),
            alibi_slopes=slopes(),
            sinks=normal("N"),
            dropout_rate=0.2,
            dropout_rng=random_key(),
            wrt=("sinks", "alibi_slopes"),
        ),
        "Explicit",
    ),
}


def on_ring(mesh, **options):
    ring = functools.partial(
        ring_attention, axis_name="sequence", implementation="xla", is_causal=True, **options
    )
    return jax.shard_map(ring, mesh=mesh, in_specs=P(None, "sequence"), out_specs=P(None, "sequence"))


@pytest.mark.parametrize("name", RINGS)
@on_eight_devices
def test_a_ring_agrees_with_one_device(name):
    """Under JAX's strictest settings, which the other tests leave off."""
    sums = {"all-reduce"} if len(RINGS[name].case.wrt) > 3 else set()
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        compiled = RINGS[name].check_against_one_device()
    assert collectives(compiled) == {"collective-permute"} | sums


@pytest.mark.slow
@pytest.mark.parametrize("transformation", ["vmap", "checkpoint", "jvp", "second order"])
@on_eight_devices
def test_a_ring_under_transformations(transformation):
    transform = {
        "vmap": lambda f: lambda q, k, v: jax.vmap(f, (0, None, None))(jnp.stack([q, 2 * q]), k, v),
        "checkpoint": lambda f: gradient_of(jax.checkpoint(f, policy=checkpoint_policy)),
        "jvp": lambda f: lambda q, k, v: jax.jvp(f, (q, k, v), (k, v, q)),
        "second order": lambda f: gradient_of(lambda *arrays: gradient_of(f)(*arrays)[1] / 8),
    }[transformation]
    mesh, options = make_mesh("Auto", sequence=4), {"forward_mode": transformation == "jvp"}
    arrays, placed = inputs(mesh, P(None, "sequence"))
    expected = jax.jit(transform(functools.partial(attend, **options)))(*arrays)
    assert_close(jax.jit(transform(on_ring(mesh, **options)))(*placed), expected)


@on_eight_devices
def test_a_ring_outside_jit():
    mesh = make_mesh("Explicit", sequence=2)
    arrays, placed = inputs(mesh, P(None, "sequence"))
    assert_close(on_ring(mesh)(*placed), attend(*arrays))


@on_eight_devices
def test_memory_follows_the_shard():
    def temporary_bytes(devices):
        mesh = make_mesh("Auto", sequence=devices)
        sharding = jax.NamedSharding(mesh, P(None, "sequence"))
        x = jax.ShapeDtypeStruct((1, 4096 * devices, 2, 64), jnp.float32, sharding=sharding)
        return (
            jax.jit(gradient_of(on_ring(mesh))).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary_bytes(8) <= 1.05 * temporary_bytes(4)


@pytest.mark.parametrize(
    ("window", "zigzag", "steps", "pairs"),
    [
        ((None, None), False, 8, 1),
        ((None, 0), True, 8, 3),
        ((16, 0), False, 2, 1),
        ((17, 0), False, 3, 1),
        ((1, 1), False, 3, 1),
        ((0, 0), True, 1, 2),
    ],
)
def test_invisible_steps_are_left_out(window, zigzag, steps, pairs):
    schedule = ring_schedule.plan(Band(None, None, None, *window, 16, 16), 8, zigzag, (16, 16))
    assert (len(schedule.steps), len(schedule.pairs)) == (steps, pairs)


def test_zigzag_order():
    tokens = np.arange(12)
    assert to_zigzag(tokens, 3, axis=-1).tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    assert from_zigzag(to_zigzag(tokens[None], 3), 3).tolist() == [tokens.tolist()]


@on_eight_devices
def test_zigzag_keeps_an_explicit_sharding():
    (array, *_), (placed, *_) = inputs(make_mesh("Explicit", sequence=4), P(None, "sequence"))
    reordered = to_zigzag(placed, 4)
    assert reordered.sharding.is_equivalent_to(placed.sharding, 4)
    np.testing.assert_array_equal(reordered, to_zigzag(array, 4))


def test_bad_input():
    x, mesh = np.zeros((1, 3, 1, 8), np.float32), make_mesh("Auto", sequence=1)
    with pytest.raises(ValueError, match=r"axis_name must be an axis of an enclosing jax\.shard_map.*'ring'"):
        ring_attention(x, x, x, axis_name="ring")
    with pytest.raises(ValueError, match=r"order must be one of .* got 'striped'"):
        on_ring(mesh, order="striped")(x, x, x)
    with pytest.raises(ValueError, match=r"even number of queries and keys on each device, got \(3, 3\)"):
        on_ring(mesh, order="zigzag")(x, x, x)
    with pytest.raises(ValueError, match=r"multiple of 2 \* num_devices = 4 tokens"):
        to_zigzag(x, 2)
    with pytest.raises(ValueError, match="num_devices must be a positive int, got 0"):
        from_zigzag(x, 0)
    with pytest.raises(ValueError, match="axis must be an axis of x"):
        to_zigzag(x, 1, axis=4)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    root = pathlib.Path(__file__).parents[2]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.ring_process", str(port), str(number)],
            cwd=root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert all("6 shards agree" in output for output in outputs), outputs

"""`mask_mod`: a function that says for each score whether it attends."""

import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_flash.core.features.coordinates import Coordinates
from pallas_flash.core.features.feature import Reader
from pallas_flash.core.features.functions import UserFunction, equations_in
from pallas_flash.core.features.masks import Mask, classify
from pallas_flash.core.operands import Shape, pytree
from pallas_flash.core.tile import ArrayTile, Tile
from pallas_flash.core.verdicts.grid import Grid
from pallas_flash.core.verdicts.search import SURVEY_SIZE, Search


@pytree
class FunctionMask(Mask):
    """`mask_mod(b, h, i, j)`."""

    function: UserFunction
    coordinates: Coordinates
    argument = "mask_mod"

    @classmethod
    def read(cls, given: Any, call: Reader) -> Iterator[Self]:
        yield cls(*call.function("mask_mod", given, [], jnp.bool_))

    @property
    def is_grid(self) -> bool:
        """Such a function has both `//`, which is a `div` and a `rem`, and `%`. This only chooses tiles."""
        names = [equation.primitive.name for equation in equations_in(self.function.program.jaxpr)]
        return 0 < names.count("div") < names.count("rem")

    def visible(self, tile: Tile) -> Array:
        return tile.call(self.function, *self.coordinates.of(tile))

    def verdicts(self, shape: Shape, block: tuple[int, int]) -> Array:
        search = self.search(shape, block)
        if search.is_worthwhile() and search.obstacle() is None:
            return search.verdicts(lambda: self.verdicts_from_every_pair(shape, block))
        return self.verdicts_from_every_pair(shape, block)

    def search(self, shape: Shape, block: tuple[int, int]) -> Search:
        return Search(self.function, self.coordinates, shape, Grid.of(shape, block))

    def verdicts_from_every_pair(self, shape: Shape, block: tuple[int, int]) -> Array:
        """Evaluates the function everywhere, a few rows of blocks at a time."""
        *_, num_queries, num_keys = shape

        def row_of_blocks(start: Array) -> Array:
            tile = ArrayTile(len(shape), start, block[0], 0, num_keys)
            batch, head, queries, keys = self.coordinates.of(tile)
            # Rows past the end repeat the last.
            queries -= jnp.maximum(tile.positions()[0].indices() - (num_queries - 1), 0)
            return classify(tile.call(self.function, batch, head, queries, keys), block)[..., 0, :]

        starts = jnp.arange(0, num_queries, block[0], dtype=jnp.int32)
        leading = jax.eval_shape(row_of_blocks, starts[0]).shape[:-1]
        rows_at_once = max(1, SURVEY_SIZE // (math.prod(leading) * block[0] * num_keys))
        return jnp.moveaxis(lax.map(row_of_blocks, starts, batch_size=min(rows_at_once, len(starts))), 0, -2)

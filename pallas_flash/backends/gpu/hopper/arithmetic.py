"""What the forward kernel leaves to the number format: here 16 bits, and in `fp8` eight."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from jax import Array

from pallas_flash.backends.gpu.common.passes.forward_pass import Work
from pallas_flash.backends.gpu.common.tile import RegisterRows, rescale_rows, zeros
from pallas_flash.backends.gpu.hopper import pages
from pallas_flash.backends.gpu.ptx import copies, wgmma
from pallas_flash.backends.gpu.ptx.assembly import Ref
from pallas_flash.backends.gpu.ptx.shared import Matrix
from pallas_flash.core.numerics.softmax import LAZY_SLACK, OnlineSoftmax, Running
from pallas_flash.core.problem import Rules, Statistics
from pallas_flash.core.tile import Index

if TYPE_CHECKING:
    from pallas_flash.backends.gpu.hopper.forward import Kernel
    from pallas_flash.backends.gpu.hopper.mainloop import Mainloop, State


class Arithmetic[Output](Protocol):
    softmax: OnlineSoftmax
    value_size: int
    spare_queries: int  # See `ForwardKernel`.
    reads_pages: bool

    # In the loading warp.

    def load_constants(self, work: Work) -> None: ...

    def find(self, ref: Ref, work: Work, step: Index) -> tuple[Any, Any]:
        """The function that loads a block of keys, and its source."""

    def load_values(self, work: Work, step: Index, item: Array) -> None: ...

    # In a computing warpgroup.

    def prepare_queries(self, work: Work, query: Matrix) -> Work:
        """Makes them fit for `start_qk`, in place."""

    def later_steps(self, loop: "Mainloop", step: Index, state: "State") -> "State":
        """Takes all steps from this one on."""

    def start_qk(self, query: Matrix, keys: Matrix) -> wgmma.Pending: ...

    def descales_of(self, work: Work, step: Index) -> tuple[Rules, Any]:
        """The rules for a block's scores, and the descale of its values."""

    def round(self, weights: Array) -> Array: ...

    def no_output(self, value_descale: Any) -> Output: ...

    def start_pv(self, weights: Array, output: Output, values: Matrix) -> Callable[[], Output]:
        """Starts `output + weights @ values`, and returns the function that waits for it."""

    def rescale(self, output: Output, factors: Array, value_descale: Any) -> Output: ...

    def conclude(
        self, work: Work, running: Running, finish_pv: Callable[[], Output]
    ) -> tuple[Array, Statistics]:
        """The normalised output, and the statistics."""


class SixteenBits(Arithmetic[Array]):
    def __init__(self, kernel: "Kernel") -> None:
        self.kernel, self.page_table, self.value_size = kernel, kernel.inputs.own, kernel.value_size
        self.spare_queries, self.reads_pages = 0, self.page_table is not None
        unbounded, software_exp2 = kernel.inputs.rules.unbounded, kernel.tiles.software_exp2
        self.softmax = OnlineSoftmax(RegisterRows(), unbounded, LAZY_SLACK, software_exp2)

    def load_constants(self, work: Work) -> None:
        pass

    def find(self, ref: Ref, work: Work, step: Index) -> tuple[Any, Any]:
        block, length = self.kernel.block(ref, work, step), work.rules.band.key_limit
        if not self.reads_pages:
            return copies.load, block
        return pages.load, pages.look_up(block, self.page_table, length, self.kernel.tiles.block_kv)

    def load_values(self, work: Work, step: Index, item: Array) -> None:
        kernel, shared, pipeline = self.kernel, self.kernel.shared, self.kernel.shared.value_pipeline
        load, source = self.find(kernel.inputs.value, work, step)
        target = shared.values[pipeline.acquire(item)]
        length, first = work.rules.band.key_limit, kernel.first_key(work)
        copies.load_within(source, length, target, pipeline.ready, item, shared.landing, load, first)

    def prepare_queries(self, work: Work, query: Matrix) -> Work:
        return work

    def later_steps(self, loop: "Mainloop", step: Index, state: "State") -> "State":
        return loop.steps_from(step, state)

    def start_qk(self, query: Matrix, keys: Matrix) -> wgmma.Pending:
        return wgmma.start(query, keys.T)

    def descales_of(self, work: Work, step: Index) -> tuple[Rules, None]:
        return work.rules, None

    def round(self, weights: Array) -> Array:
        return weights.astype(self.kernel.shared.values.ref.dtype)

    def no_output(self, value_descale: None) -> Array:
        return zeros(self.value_size)

    def start_pv(self, weights: Array, output: Array, values: Matrix) -> Callable[[], Array]:
        pending = wgmma.start(weights, values.columns(0, self.value_size), output)
        return lambda: wgmma.finish(pending)

    def rescale(self, output: Array, factors: Array, value_descale: None) -> Array:
        return rescale_rows(output, factors)

    def conclude(
        self, work: Work, running: Running, finish_pv: Callable[[], Array]
    ) -> tuple[Array, Statistics]:
        normaliser, statistics = self.kernel.finish_softmax(self.softmax, running, work)
        output = finish_pv()
        return output * self.softmax.rows.spread(normaliser, output), statistics

"""Launches the kernel that grows a draft tree by one expansion step."""

import mlx.core as mx

from mlx_spec.kernels.frontier import Expansions, ExpansionStep, Guessing, ReferenceFrontier, TableFrontier
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, next_power_of_two
from mlx_spec.kernels.metal.library import MAX_THREADGROUP


class MetalFrontier(TableFrontier):
    """A frontier that the `grow` kernel updates.

    The reference implementation keeps its state in another form. So if the kernel cannot be used at some step, the
    reference replays the steps so far, and then does the rest of this tree.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        root: int,
        pool_ids: mx.array,
        children: int,
        capacity: int,
        guessing: Guessing | None,
    ) -> None:
        # A table for one node would be so small that it needed a compilation of its own.
        super().__init__(root, pool_ids.astype(mx.int32), children, max(capacity, 2))
        self._dispatcher = dispatcher
        self._root = root
        self._guessing = guessing
        self._cases = (KernelCase.of("frontier", mx.float32, pool=next_power_of_two(pool_ids.shape[1])),)
        self._reference: ReferenceFrontier | None = None
        self._reference_arguments = (root, pool_ids, children, capacity, guessing)
        self._steps_to_replay: list[tuple[mx.array, int]] = []  # the arguments of each call of `grow`
        if guessing is not None:
            # This launch only chooses the first step. No node has been scored, so its scores are a placeholder.
            dispatcher.run(
                self._cases,
                kernel=lambda _: self._launch(guessing.pool_logprobs, scored=0, width=guessing.first_width),
                reference=self._replay,
            )

    def grow(self, logprobs: mx.array, width: int) -> None:
        self._steps_to_replay.append((logprobs, width))
        if self._reference is None:
            self._dispatcher.run(
                self._cases, kernel=lambda _: self._launch(logprobs, logprobs.shape[0], width), reference=self._replay
            )
        else:  # the kernel's table has fallen behind, so the kernel cannot take over again
            self._replay()

    @property
    def outputs(self) -> list[mx.array]:
        return super().outputs if self._reference is None else self._reference.outputs

    def read(self) -> Expansions:
        return super().read() if self._reference is None else self._reference.read()

    def _launch(self, logprobs: mx.array, scored: int, width: int) -> None:
        expanded = self._expanded_count + scored
        pool_logprobs = logprobs if self._guessing is None else self._guessing.pool_logprobs  # or a placeholder
        sizes = mx.array([self._expanded_count, scored, width, int(self._guessing is not None), self._root])
        rows = max(width, 1)  # the last step has a width of 0, and gets one row that nothing reads
        self._table, tokens, depths, mask = self._dispatcher.library.launch(
            "grow",
            inputs=[logprobs.astype(mx.float32), self._pool_ids, pool_logprobs.astype(mx.float32), self._table, sizes],
            template=[],
            grid=(MAX_THREADGROUP, 1, 1),
            threadgroup=(MAX_THREADGROUP, 1, 1),
            outputs=[
                (self._table.shape, mx.int32),
                ((rows,), mx.int32),
                ((rows,), mx.int32),
                ((rows, expanded + width), mx.bool_),
            ],
        )
        self._expanded_count = expanded
        self.step = ExpansionStep(tokens, depths, mask)

    def _replay(self) -> None:
        """Run the reference implementation on every step that it has not seen."""
        if self._reference is None:
            self._reference = ReferenceFrontier(*self._reference_arguments)
        while self._steps_to_replay:
            self._reference.grow(*self._steps_to_replay.pop(0))
        self.step = self._reference.step

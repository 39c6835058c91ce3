"""The scheduler's side of the recurrent states: a slot for each running sequence, and snapshots.

A state cannot be rewound, so a prefix is shared only up to a block's edge at which some sequence's
state was copied to a slot of its own. Such snapshots fill the slots that no sequence is using.
"""

from shardwright.kernels.operands import PAGE
from shardwright.runtime.block_pool import BlockKey, BlockPool
from shardwright.runtime.sequence import Sequence


class StateManager:
    """The ranks make the `copies` in order before the next step, whatever its sequences are.

    So a snapshot is of the state after the step that asked for it, and a slot that is freed can be
    given out at once.
    """

    def __init__(self, slots: int) -> None:
        self._pool = BlockPool(range(1, slots))  # slot 0 is for padding
        self._copies: list[tuple[int, int]] = []

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    def match_prefix(self, block_hashes: list[bytes], limit: int) -> int:
        """The most leading blocks, up to `limit`, after which there is a snapshot."""
        return next((n for n in range(limit, 0, -1) if _key(block_hashes, n) in self._pool), 0)

    def admit(self, sequence: Sequence, shared_blocks: int) -> None:
        """Give a slot to a sequence that starts at its `num_computed_tokens`.

        It will leave a snapshot after the `shared_blocks` whose keys and values are cached, which
        is where prompts branch (Marconi: Pan et al., 2024). It leaves another after its prompt's
        last whole block, for a repeat, a later turn of a chat, or itself if it is preempted.
        """
        start = sequence.num_computed_tokens
        snapshot = None
        if start:
            snapshot = self._pool.acquire(_key(sequence.block_hashes, start // PAGE))
            self._pool.free([snapshot])  # it is now the last to be evicted
        sequence.state_slot = self._pool.allocate()
        if snapshot is not None and snapshot != sequence.state_slot:
            self._copies.append((snapshot, sequence.state_slot))
        edges = {shared_blocks * PAGE, sequence.reusable_tokens // PAGE * PAGE}
        sequence.snapshot_positions = sorted(edge for edge in edges if edge > start)

    def commit(self, sequence: Sequence) -> None:
        """After a step is scheduled: take the snapshot that is due, if there is room for it."""
        if sequence.snapshot_positions[:1] != [sequence.num_computed_tokens]:
            return
        key = _key(sequence.block_hashes, sequence.snapshot_positions.pop(0) // PAGE)
        if key not in self._pool and self._pool.num_free:
            snapshot = self._pool.allocate()
            self._copies.append((sequence.state_slot, snapshot))
            self._pool.cache(snapshot, key)
            self._pool.free([snapshot])

    def free(self, sequence: Sequence) -> None:
        self._pool.free([sequence.state_slot])
        sequence.state_slot = 0

    def take_copies(self) -> list[tuple[int, int]]:
        """(source, destination) slots."""
        copies, self._copies = self._copies, []
        return copies


def _key(block_hashes: list[bytes], blocks: int) -> BlockKey:
    return 0, block_hashes[blocks - 1]

"""Where a layer's channels can be rescaled without changing what it computes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SmoothingPair:
    """The last `channels` outputs of one linear layer reach another through linear maps alone.

    Dividing those rows of the producer and multiplying the consumer's columns cancels out, which
    SmoothQuant and AWQ rely on.
    """

    producer: str
    consumer: str
    channels: int
    groups: int = 1
    """The channels come in so many runs, and the consumer may read each run several times."""

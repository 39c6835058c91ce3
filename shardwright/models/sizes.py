"""Bounds on the sizes in a config or a manifest, so that a damaged one cannot exhaust memory."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Count = Annotated[int, Meta(ge=1, le=1024)]
"""Of layers or heads."""
Positive = Annotated[float, Meta(gt=0)]

"""A model as a tuple of layers: their tensors, how those split over ranks, and the forward pass."""

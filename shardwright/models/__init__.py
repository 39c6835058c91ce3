"""One decoder for every family: its description, its tensors and how they split over ranks."""

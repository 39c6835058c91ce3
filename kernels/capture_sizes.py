"""The batch sizes at which a decoding step is captured in a CUDA graph. Needs no torch."""


def graph_sizes(max_batch_size: int) -> list[int]:
    """In ascending order. A batch is padded to the next one."""
    sizes = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 1024, 32)]
    sizes += range(1024, max_batch_size, 256)
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]

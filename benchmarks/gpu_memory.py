"""`plan`'s figures for an engine of one rank, beside the peaks that the GPU's allocator shows.

python benchmarks/gpu_memory.py ENGINE
"""

import sys
from collections import Counter

import numpy as np
import torch

from shardwright import Engine
from shardwright.planning import memory
from shardwright.runtime.benchmark import Case, measure

SAMPLED = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1}


def watch(owner, name, peaks, component):
    """Note the most that a call takes beyond what was allocated before it."""
    function = getattr(owner, name)

    def watched(*arguments):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = function(*arguments)
        peaks[component] = max(peaks[component], torch.cuda.max_memory_allocated() - before)
        return result

    setattr(owner, name, watched)


def main(folder):
    free = torch.cuda.mem_get_info()[0]
    with Engine.load(folder) as engine:
        worker, peaks, limits = (
            engine._replicas._executor._worker,
            Counter(),
            engine.manifest.limits,
        )
        watch(worker, "_forward", peaks, "activations")
        watch(worker._sampler, "_compute_logits", peaks, "logits")
        watch(worker._sampler, "_kernel", peaks, "sampler")
        # Every request's prompt ends in the one step that is as large as the limits allow.
        case = Case(limits.max_batch_size, limits.max_batch_tokens // limits.max_batch_size, 4)
        measure(engine, case, np.random.default_rng(0), **SAMPLED)
        state = [*vars(worker._requests).values(), *vars(worker._requests.sampler).values()]
        peaks["sampler"] += sum(tensor.nbytes for tensor in state if torch.is_tensor(tensor))
        planned = memory.fixed_bytes(engine.manifest, worker.layout)
        cache = engine.worker_info.pages * worker.cache_config.page_bytes(worker.layout)
        peaks["all"] = free - torch.cuda.mem_get_info()[0] - cache
        peaks["at load"] = engine.worker_info.measured_bytes
        planned["all"] = planned["at load"] = sum(planned.values())
    for name, peak in peaks.items():
        print(f"{name:12} {peak / 1e6:8.1f} MB, planned {planned[name] / peak - 1:+.1%}")


if __name__ == "__main__":
    main(sys.argv[1])

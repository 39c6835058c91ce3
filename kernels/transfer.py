"""Copies between host and device that do not wait for the work queued on the device."""

import numpy as np
import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_values(values: object, dtype: type, device: torch.device) -> Tensor:
    """Nested lists of numbers, as a numpy dtype."""
    return upload(torch.from_numpy(np.array(values, dtype)), device)


class Download:
    """A tensor as it is at this point of the stream, on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor, None
        if tensor.is_cuda:
            self._copy = tensor.to("cpu", non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._copy

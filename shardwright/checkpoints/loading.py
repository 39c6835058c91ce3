"""Views as torch tensors, for the stages that run the model."""

import torch
from torch import Tensor

from shardwright.checkpoints import reading
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import Array


def as_tensor(block: Array) -> Tensor:
    tensor = torch.from_numpy(block)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def as_array(tensor: Tensor) -> Array:
    tensor = tensor.contiguous().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def load(view: View, rows: range, device: torch.device) -> Tensor:
    """[rows, columns] in float32."""
    return as_tensor(reading.require_finite(reading.read(view, rows), view)).to(device).float()


def look_up(view: View, ids: Tensor) -> Tensor:
    """The rows of an embedding, without reading the others."""
    distinct, where = ids.unique(return_inverse=True)
    rows = [load(view, range(row, row + 1), torch.device("cpu")) for row in distinct.tolist()]
    return torch.cat(rows).to(ids.device)[where]

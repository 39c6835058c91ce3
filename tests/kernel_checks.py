"""What the tests of the kernels share."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
ROUNDING = {"fp8": 0.08, "int8 rounds": 0.03}  # whether inputs are rounded depends on the kernel


def error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())

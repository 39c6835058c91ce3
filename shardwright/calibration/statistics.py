"""What calibration learns about a matrix's inputs."""

import torch
from torch import Tensor

_STRIP = 144  # the Hessian is symmetric, so only its upper half is summed, in strips of rows


class Magnitudes:
    """For each input feature, its largest size and its sum of squares."""

    def __init__(self) -> None:
        self.peaks = self.squares = torch.zeros(())

    def add(self, x: Tensor, importance: Tensor | float = 1.0) -> None:
        self.peaks = x.abs().amax(0).float().maximum(self.peaks)
        self.squares = (x.float() * importance).square_().sum(0) + self.squares


class Moments:
    """The sums over tokens of x x^T, which is the Hessian of the squared error, and of y x^T."""

    def __init__(self) -> None:
        self._upper: Tensor | None = None
        self.cross = torch.zeros(())

    def add(self, x: Tensor, y: Tensor | None = None, importance: Tensor | float = 1.0) -> None:
        x, width = x.float() * importance, x.shape[1]
        if self._upper is None:
            self._upper = x.new_zeros(width, width)
        matmul = torch.backends.cuda.matmul
        usual, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        for start in range(0, width, step := max(_STRIP, width // 8)):
            strip = slice(start, start + step)
            self._upper[strip, start:].addmm_(x[:, strip].T, x[:, start:])
        if y is not None:
            self.cross = ((y * importance).T @ x).add_(self.cross)
        matmul.fp32_precision = usual

    def take_hessian(self) -> Tensor:
        upper, self._upper = self._upper, None
        assert upper is not None
        return upper.triu_().add_(upper.triu(1).T)


def importance(hidden: Tensor) -> Tensor:
    """A factor for each token. Norms divide by the residual's size, and so shrink its errors."""
    return hidden.float().square().mean(1, keepdim=True).add_(1e-12).rsqrt_()

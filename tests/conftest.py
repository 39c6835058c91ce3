import os

import pytest
import torch

# Triton reads this when it is first imported, which transformers does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

import tiny  # noqa: E402
from harness import Workshop, play_in_process  # noqa: E402


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Builds and engines whose stages and ranks all run in this process, which is quick."""
    monkeypatch.chdir(tmp_path)
    play_in_process(monkeypatch)
    return Workshop(tmp_path)


@pytest.fixture
def real(tmp_path, monkeypatch):
    """The same with nothing replaced: real processes, real MPI."""
    monkeypatch.chdir(tmp_path)
    return Workshop(tmp_path, launcher="mpi")


@pytest.fixture
def llama(tmp_path):
    """A tiny Llama in ./model, with a tokenizer."""
    return tiny.save("llama", tmp_path / "model", tokenizer=True)

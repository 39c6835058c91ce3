"""Finding GPUs and MIG slices. NVML is a stand-in that follows its documentation."""

from types import SimpleNamespace

import pynvml
import pytest

from shardwright import ShardwrightError
from shardwright.system import hardware

SLICES = {
    0: SimpleNamespace(uuid="MIG-aaaa-1", gib=10, instance=7, slices=None),
    2: SimpleNamespace(uuid="MIG-bbbb-2", gib=40, instance=1, slices=None),
}
CARDS = [
    SimpleNamespace(uuid="GPU-0000-0", gib=24, slices={}),
    SimpleNamespace(uuid="GPU-1111-1", gib=80, slices=SLICES),
    SimpleNamespace(uuid="GPU-2222-2", gib=48, slices={}),
]


def only_if(condition, value):
    if not condition:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


NVML = {
    "Init": lambda: None,
    "DeviceGetCount": lambda: len(CARDS),
    "DeviceGetHandleByIndex": CARDS.__getitem__,
    "DeviceGetUUID": lambda device: device.uuid,
    "DeviceGetName": lambda device: device.uuid,
    "DeviceGetMemoryInfo": lambda device: SimpleNamespace(total=device.gib, free=device.gib),
    "DeviceIsMigDeviceHandle": lambda device: device.slices is None,
    "DeviceGetMaxMigDeviceCount": lambda card: only_if(card.slices, 7),
    "DeviceGetMigDeviceHandleByIndex": lambda card, n: only_if(n in card.slices, SLICES.get(n)),
    "DeviceGetDeviceHandleFromMigDeviceHandle": lambda piece: CARDS[1],
    "DeviceGetGpuInstanceId": lambda piece: piece.instance,
    "DeviceGetComputeInstanceId": lambda piece: 0,
    "DeviceGetCudaComputeCapability": lambda card: only_if(card in CARDS, (8, 0)),
    "DeviceGetMaxClockInfo": lambda card, clock: only_if(card in CARDS, 1500),
    "DeviceGetMemoryBusWidth": lambda card: only_if(card in CARDS, 5120),
}


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    for name, function in NVML.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.setattr(hardware, "torch_has_cuda", lambda: True)
    for cached in ("_handles", "local_gpus"):
        monkeypatch.setattr(hardware, cached, getattr(hardware, cached).__wrapped__)


@pytest.mark.parametrize(
    ("visible", "memory"),
    [
        ("MIG-bbbb-2", [40]),
        ("MIG-aaaa", [10]),
        ("MIG-GPU-1111-1/1/0", [40]),
        ("1", [10]),
        ("2, GPU-0000", [48, 24]),
        ("0,-1,2", [24]),
    ],
)
def test_the_visible_devices(monkeypatch, visible, memory):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.memory_bytes for gpu in hardware.local_gpus()] == memory
    assert hardware.settle_device("auto") == "cuda"
    assert hardware.free_for_each(1) == memory[0]


def test_auto_takes_the_cpu_only_if_no_gpu_was_asked_for(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.settle_device("auto") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-gone")
    with pytest.raises(ShardwrightError, match="names no MIG slice"):
        hardware.settle_device("auto")

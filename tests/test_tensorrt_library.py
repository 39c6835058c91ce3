"""Choosing and checking a library, and our calls against the signatures of both bindings."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest

from shardwright import ShardwrightError
from shardwright.backends.tensorrt import api, library
from shardwright.models.scheme import Scheme
from shardwright.system import hardware

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")

from simulated_tensorrt import pretend_gpu, pretend_module, pretend_versions  # noqa: E402

READ_SIGNATURES = """
import importlib, json, operator, sys
from shardwright.backends.tensorrt import api
module, uses = importlib.import_module(sys.argv[1]), sys.argv[2:]
member = lambda use: operator.attrgetter(api.parse(use)[0])(module)
offered = [use for use in uses if api.offers(module, use)]
print(json.dumps({use: list(api.signatures(member(use))) if "(" in use else [] for use in offered}))
"""


def write_empty_libraries(bindings, folder):
    """The bindings install without their libraries, and import if the entry points exist."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    wanted = subprocess.check_output(["nm", "-Du", bindings / "tensorrt.so"], text=True)
    names = re.findall(r"U ((?:create|get|init)\w+)$", wanted, re.MULTILINE)
    (folder / "empty.c").write_text("".join(f"void {name}(void) {{}}\n" for name in names))
    for name in ("libnvinfer", "libnvinfer_plugin", "libnvonnxparser"):
        subprocess.check_call(["cc", "-shared", "empty.c", "-o", f"{name}.so.11"], cwd=folder)


@pytest.mark.parametrize("chosen", [library.RTX, library.DATA_CENTRE], ids=lambda one: one.module)
def test_the_bindings_take_our_arguments(chosen, tmp_path):
    bindings = f"{chosen.module}_bindings"
    if not util.find_spec(bindings):
        pytest.skip(f"needs {bindings}")
    if chosen is library.DATA_CENTRE:
        write_empty_libraries(Path(util.find_spec(bindings).origin).parent, tmp_path)
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", READ_SIGNATURES, bindings, *chosen.uses],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
    )
    stated = json.loads(output)
    assert list(stated) == list(chosen.uses)
    for use, overloads in stated.items():
        if (arguments := api.parse(use)[1]) is not None:
            assert arguments in [names[: len(arguments)] for names, _ in overloads], use


def test_every_call_in_the_source_is_listed():
    listed = [api.parse(use) for use in (*api.COMMON, *api.RTX, *api.DATA_CENTRE)]
    calls = {(name.split(".")[-1], len(args)) for name, args in listed if args is not None}
    classes = {name: kind for name, kind in vars(tensorrt_rtx).items() if isinstance(kind, type)}
    theirs = {*classes, *(name for kind in classes.values() for name in vars(kind))}
    theirs -= {*dir(str), *dir(list), *dir(dict), "log", "read", "write"}
    theirs -= {"logger", "name", "weights"}  # functions of ours, and mere attributes of theirs
    made = {
        (node.func.attr, len(node.args) + len(node.keywords))
        for name in ("compiler", "plans", "reports")
        for node in ast.walk(ast.parse(Path(api.__file__).with_stem(name).read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in theirs
    }
    assert made == calls


@pytest.mark.parametrize(
    ("capability", "installed", "expected"),
    [
        ((8, 9), {"tensorrt": None}, "tensorrt_rtx"),
        ((8, 9), {"tensorrt": "11.1.0"}, "tensorrt"),
        ((8, 9), {"tensorrt": "10.13.2.6"}, "tensorrt_rtx"),
        ((9, 0), {"tensorrt": "11.0rc1"}, "tensorrt"),
        ((9, 0), {"tensorrt": "10.13.2.6"}, "tensorrt 10.13.2.6 is too old: 11 is needed"),
        ((9, 0), {"tensorrt": None}, "does not support card, and data-centre TensorRT is not inst"),
        ((7, 0), {"tensorrt": "11.1.0"}, "TensorRT needs compute capability 7.5"),
    ],
)
def test_the_library_for_a_gpu_that_is_present(monkeypatch, capability, installed, expected):
    pretend_gpu(monkeypatch, "card", capability)
    pretend_versions(monkeypatch, **installed)
    arguments = hardware.local_gpus()[0], "auto", "float16", Scheme()
    if " " in expected:
        with pytest.raises(ShardwrightError, match=expected):
            library.choose(*arguments)
    else:
        assert library.choose(*arguments).library == expected


def refusal(shop, *words):
    message = shop.refusal("backend=tensorrt", "device=cpu", *words)
    assert not (shop.folder / "store/download").exists()
    return message


def test_a_gpu_that_cannot_be_built_for(shop, llama, monkeypatch):
    monkeypatch.setattr(hardware, "local_gpus", tuple)
    assert "does not support h100-80gb" in refusal(shop, "gpu=h100-80gb")
    assert "a6000 has no fp8" in refusal(shop, "gpu=a6000", "quantize=fp8")
    assert "t4 has no float32 and no int4" in refusal(shop, "gpu=t4", "quantize=int4")


def test_a_library_that_is_missing(shop, llama, monkeypatch):
    pretend_versions(monkeypatch, tensorrt_rtx=None)
    assert "needs tensorrt_rtx, which is not installed. Run `pip" in refusal(shop)


def test_a_library_that_is_too_old(shop, llama, monkeypatch):
    pretend_versions(monkeypatch, tensorrt_rtx="1.2.0")
    assert "1.2.0 is too old: 1.7 is needed" in refusal(shop)


def test_a_library_that_lacks_a_function(shop, llama, monkeypatch):
    pretend_module(monkeypatch, "tensorrt_rtx", without=["OnnxParser"])
    assert "lacks OnnxParser.parse" in refusal(shop)


def test_a_library_whose_function_takes_other_arguments(shop, llama, monkeypatch):
    class Changed(tensorrt_rtx.IExecutionContext):
        def set_device_memory(self, memory):
            """set_device_memory(self: IExecutionContext, memory: int) -> None"""

    pretend_module(monkeypatch, "tensorrt_rtx", IExecutionContext=Changed)
    assert "lacks IExecutionContext.set_device_memory(memory, size)" in refusal(shop)


def test_onnx_runtime_that_is_missing(shop, llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "needs onnxruntime, which is not installed" in refusal(shop)

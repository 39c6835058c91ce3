"""The wheel holds every file, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("conf", "kernels", "pipelines", "stages")


def test_the_wheel(tmp_path, llama):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for folder in ("shardwright", *FOLDERS):
        shutil.copytree(
            ROOT / folder,
            copy / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    expected = {
        str(
            Path("shardwright", path.relative_to(copy))
            if folder in FOLDERS
            else path.relative_to(copy)
        )
        for folder in ("shardwright", *FOLDERS)
        for path in (copy / folder).rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=copy,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(site)
    command = [
        sys.executable,
        "-P",
        "-m",
        "shardwright",
        "model.source=model",
        "until=build",
        "store=store",
        "output=engine",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "engine/engine.json").exists()
    assert list(site.glob("shardwright/stages/__pycache__/shard*")) or os.environ.get(
        "PYTHONDONTWRITEBYTECODE"
    )

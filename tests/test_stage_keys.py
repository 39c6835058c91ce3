"""What makes a user's stage run again, and what leaves it cached."""

import os
import shutil
from pathlib import Path

import chores
import pytest

MODULES = {
    "mine.py": """
import importlib.util, sys
from pathlib import Path
import direct
from shardwright import Survey

def survey(inputs, memory):
    import surveyed
    return Survey()

def run(context):
    from space import lazy
    here = Path(__file__).parent
    sys.path.insert(0, str(here / "lib"))
    import added
    spec = importlib.util.spec_from_file_location("by_path", here / "plugins/by_path.py")
    spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
    try:
        import optional
    except ImportError:
        pass
    (context.scratch / "generated.py").write_text("")
    sys.path.append(str(context.scratch))
    import generated
    return {"sum": sum(one.VALUE for one in (direct.indirect, lazy, added, by_path))}
""",
    "direct.py": "from package import indirect",
    "package/__init__.py": "",
}
USED = ("package/indirect.py", "space/lazy.py", "lib/added.py", "plugins/by_path.py")
RESUMING = """
from pathlib import Path
from shardwright import ShardwrightError

def run(context):
    import helper
    context.watch([Path("data")])
    text = f"{helper.VALUE} {Path('data').read_text()}"
    context.write_files({"first": lambda path: path.write_text(text)})
    if Path("fail").exists():
        raise ShardwrightError("interrupted")
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def edit_in_place(name):
    """With the same size and time, which would also fool a .pyc."""
    before = Path(name).stat()
    write(name, Path(name).read_text().replace("1", "2"))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def run(shop, *words):
    return shop.build("chores.yaml", "until=null", *words).stages["work"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    for name, text in (
        MODULES | dict.fromkeys([*USED, "surveyed.py", "unused.py"], "VALUE = 1")
    ).items():
        write(name, text)
    chores.recipe(work={"_target_": "mine.run", "survey": "mine.survey"})


def test_an_edit_to_any_imported_module_runs_the_stage_again(shop, project):
    assert run(shop).metrics == {"sum": 4}
    for edits, name in enumerate(USED, start=1):
        edit_in_place(name)
        assert run(shop).metrics == {"sum": 4 + edits}, name
    edit_in_place("surveyed.py")
    assert run(shop).status == "ran"
    write("optional.py", "")
    assert run(shop).status == "ran"
    assert run(shop).status == "cached"


def test_a_touch_an_unused_module_and_another_checkout_change_nothing(real, project, monkeypatch):
    store = f"store={real.folder / 'store'}"
    assert run(real, store).status == "ran"
    edit_in_place("unused.py")
    for path in Path().rglob("*.py"):
        path.touch()
    assert run(real, store).status == "cached"
    monkeypatch.chdir(shutil.copytree(Path.cwd(), real.folder / "deeper/copy"))
    assert run(real, store).status == "cached"
    edit_in_place("lib/added.py")
    assert run(real, store).metrics == {"sum": 5}


def test_an_installed_package_counts(shop, monkeypatch):
    write("site-packages/installed_helper.py", "VALUE = 1")
    write("mine.py", "def run(context):\n    import installed_helper")
    monkeypatch.syspath_prepend(shop.folder / "site-packages")
    chores.recipe(work={"_target_": "mine.run"})
    assert [run(shop).status, run(shop).status] == ["ran", "cached"]
    write("site-packages/installed_helper.py", "VALUE = 22")
    assert run(shop).status == "ran"


@pytest.mark.parametrize(
    ("edited", "expected"), [("helper.py", "2 1"), ("data", "1 2"), ("other", "1 1")]
)
def test_an_interrupted_stage_resumes_only_from_unchanged_inputs(shop, edited, expected):
    for name, text in {"mine.py": RESUMING, "helper.py": "VALUE = 1", "fail": ""}.items():
        write(name, text)
    write("data", "1")
    write("other", "1")
    assert "interrupted" in shop.refusal(chores.recipe(work={"_target_": "mine.run"}), "until=null")
    written = next(Path("store").rglob("first")).stat().st_mtime_ns
    Path("fail").unlink()
    edit_in_place(edited)
    first = run(shop).artifact / "first"
    assert first.read_text() == expected
    assert (first.stat().st_mtime_ns == written) == (edited == "other")


def test_a_file_that_changes_during_the_run_is_keyed_as_it_was_read(shop):
    write(
        "mine.py",
        "from pathlib import Path\n"
        "def edit(context):\n    Path('text').write_text('new')\n"
        "def read(context):\n    return {'text': Path('text').read_text()}\n",
    )
    read = {"_target_": "mine.read", "files": ["text"], "needs": ["edit"]}
    chores.recipe(edit={"_target_": "mine.edit"}, work=read)
    write("text", "old")
    assert run(shop).metrics == {"text": "new"}
    write("text", "old")
    assert run(shop).metrics == {"text": "old"}
    chores.recipe(work={"_target_": "mine.edit", "files": ["text"]})
    assert "text changed during the run" in shop.refusal("chores.yaml", "until=null")


def test_infinity_is_not_null(real):
    write("mine.py", "def run(context, limit):\n    return {'limit': repr(limit)}")
    chores.recipe(work={"_target_": "mine.run", "settings": {"limit": None}})
    assert run(real).metrics == {"limit": "None"}
    assert run(real, "pipeline.stages.work.settings.limit=inf").metrics == {"limit": "inf"}

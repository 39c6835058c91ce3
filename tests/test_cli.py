"""The command line, as a user types it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from harness import statuses

from shardwright.engines.folder import open_manifest, read_manifest

SEVEN = ["download", "convert", "quantize", "shard", "build", "validate", "benchmark"]
SMALL = ["model.source=model", "limits.max_batch_size=4", "limits.max_batch_tokens=128"]


def test_all_seven_stages_then_generate(real, llama):
    words = (*SMALL, "quantize=int8", "parallel.tp=2", "output=engine")
    done = real.command(*words)
    assert done.returncode == 0, done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:8]] == [
        [name, "ran"] for name in SEVEN
    ]
    result = real.last_result()
    assert (result["status"], result["engine"]) == ("ok", str(real.folder / "engine"))
    assert result["stages"]["validate"]["metrics"]["kl"] < 0.01
    assert result["stages"]["benchmark"]["metrics"]["tokens_per_second"] > 0
    assert read_manifest(Path("engine")).validation["tokens"] == 512

    again = real.command(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert {stage["status"] for stage in real.last_result()["stages"].values()} == {"cached"}
    assert not {"torch", "numpy", "mpi4py"} & {
        line.split("|")[-1].strip() for line in again.stderr.splitlines()
    }

    lines = [
        '{"prompt": "${x} é", "max_tokens": 3, "temperature": 0}',
        "",
        '{"prompt": [1], "max_token": 2}',
        "{",
        '{"prompt": [5, 6], "ignore_eos": true, "stop": null}',
    ]
    Path("requests.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    done = real.command("generate", "engine", "--input", "requests.jsonl")
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [len(answer["logprobs"]) for answer in answers] == [3, 0, 0, 16]
    assert "line 3: Unknown field 'max_token'. Did you mean 'max_tokens'?" in done.stderr
    assert done.returncode == 1
    assert (
        real.command("generate", "engine", "${x} é", "--max-tokens", "3").stdout
        == answers[0]["text"] + "\n"
    )


def test_a_sweep_shares_work_and_goes_past_a_failure(real, llama):
    done = real.command(
        *SMALL, "quantize=int8", "parallel.tp=1,7,3", "until=build", "output=engines", "-m"
    )
    results = [
        json.loads(path.read_text()) for path in sorted(Path().glob("multirun/*/*/*/result.json"))
    ]
    assert [result["status"] for result in results] == ["ok", "failed", "ok"]
    assert [results[2]["stages"][name]["status"] for name in SEVEN[:4]] == ["cached"] * 3 + ["ran"]
    assert sorted(os.listdir("engines")) == ["0", "2"]
    assert read_manifest(Path("engines/2")).validation is None
    assert done.returncode == 1


def test_runs_at_once_publish_one_engine(real, llama):
    words = real.command_line(*SMALL, "quantize=int8", "until=build", "output=engine")
    runs = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    tables = [run.communicate(timeout=120)[0] for run in runs]
    assert [run.returncode for run in runs] == [0] * 4
    assert sum("quantize  ran" in table for table in tables) == 1
    assert len(list(Path("outputs").glob("*/*/result.json"))) == 4
    assert open_manifest(Path("engine")).scheme.method == "int8"


def test_the_launcher_leaves_stdin_alone(real, llama):
    command = " ".join(real.command_line(*SMALL, "until=shard", "parallel.tp=$tp"))
    loop = f"while read tp; do {command} >/dev/null && echo $tp; done"
    assert (
        subprocess.run(["sh", "-c", loop], input="2\n3\n", capture_output=True, text=True).stdout
        == "2\n3\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("paralel.tp=2", "Unknown key 'paralel.tp'. Did you mean 'parallel.tp'?"),
        ("+parallel.tpp=2", "Did you mean 'parallel.tp'?"),
        ("tp=2", "Did you mean 'parallel.tp'?"),
        ("quantize=int9", "quantize has no option 'int9'"),
        ("parallel.tp=two", "parallel.tp cannot be 'two'. It is a whole number"),
        ("parallel.tp=1,2", "multirun"),
        ("device=cude", "Did you mean 'cuda'?"),
        ("memory.host=lots", "a size such as 2GB"),
        ("model.source=x until=shrad", "Did you mean 'shard'?"),
        ("generat", "Did you mean 'generate'?"),
        ("missing.yaml", "no recipe file missing.yaml"),
        ("quantize=int8", "model.source="),
        ("generate nowhere hello", "not an engine"),
    ],
)
def test_a_mistake_gets_one_message(real, words, message):
    done = real.command(*words.split())
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    "recipe",
    [
        b"quantize: int4\nparallel: {tp: 2}\n",
        b"\xef\xbb\xbfdefaults:\r\n- override quantize: int4\r\nparallel: {tp: 2}\r\n",
        b"defaults: [config, quantize: int4]\nquantize: {group_size: 32}\nparallel: {tp: 2}\n",
    ],
)
def test_recipes(shop, llama, recipe):
    Path("config.yaml").write_bytes(recipe)
    manifest = read_manifest(shop.build("config.yaml").engine)
    assert (manifest.scheme.method, manifest.parallel.tp) == ("int4", 2)
    assert read_manifest(shop.build("config.yaml", "quantize=int8").engine).scheme.method == "int8"


BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            "limits: {max_seq_length: 9}",
            "Unknown key 'limits.max_seq_length'. Did you mean 'limits.max_seq_len'?",
        ),
        ("quantise: int8", "Did you mean 'quantize'?"),
        ("model: gpt2", "holds further keys"),
        ("parallel:\n\ttp: 2", "not valid YAML"),
        ("- a list", "not a recipe"),
        ("memory: {host: '${nowhere}'}", "nowhere"),
        (BOMB, "past the limit"),
    ],
)
def test_wrong_recipes(shop, recipe, message):
    Path("recipe.yaml").write_text(recipe)
    assert message in shop.refusal("recipe.yaml")


@pytest.mark.parametrize("name", ["my model", "a=b,c", "modèle's [1]", "2024", "back\\"])
def test_paths_are_taken_as_typed(shop, name):
    tiny.save("llama", shop.folder / name)
    assert (
        shop.build(f"model.source={name}", f"output={name}-out").engine
        == shop.folder / f"{name}-out"
    )


def test_only_what_a_change_affects_runs_again(shop, llama):
    shop.build("quantize=int8")

    def ran(*words):
        return [
            name
            for name, status in statuses(shop.build("quantize=int8", *words)).items()
            if status == "ran"
        ]

    assert ran("parallel.tp=3") == ["shard", "build"]
    assert ran("limits.max_seq_len=99") == ["build"]
    assert ran("memory.host=3GB") == []
    assert ran("force=[quantize]") == ["quantize"]


def test_one_rank_never_loads_mpi(shop, llama):
    shop.build()
    code = "import sys, shardwright; shardwright.Engine.load('engine').generate('a')"
    code += "; print('mpi4py' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | {"SLURM_NTASKS": "4"},
    )
    assert done.stdout == "False\n", done.stderr

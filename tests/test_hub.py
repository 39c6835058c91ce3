"""download, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        files, commit = self.server.files, self.server.commit
        name = self.path.rpartition("/")[2]
        if "owner/tiny" not in self.path and "owner/gated" not in self.path:
            return self.reply(404, b"{}", **{"X-Error-Code": "RepoNotFound"})
        if "/revision/" in self.path and "/revision/main" not in self.path:
            return self.reply(404, b"{}", **{"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.reply(
                200, json.dumps({"id": "owner/tiny", "sha": commit, "siblings": siblings}).encode()
            )
        if "gated" in self.path:
            return self.reply(403, b"{}", **{"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.fetched.append(name)
            if name in self.server.broken:
                return self.reply(403, b"{}")
        return self.reply(
            200,
            files[name],
            ETag=hashlib.sha256(files[name]).hexdigest(),
            **{"X-Repo-Commit": commit},
        )

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(real, llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in Path("model").iterdir()}
        server.files |= dict.fromkeys(
            ["pytorch_model.bin", "original/consolidated.00.pth", "optimizer.pt", "custom.py"], b"x"
        )
        server.commit, server.fetched, server.broken = "a" * 40, [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(real.folder / "hf"),
        }
        environment |= {
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        server.environment = environment
        server.run = lambda *words, until="convert", **more: real.command(
            *words, f"until={until}", env=environment | more
        )
        yield server
        server.shutdown()


def test_one_format_resumed_pinned_and_offline(hub, real):
    def download_status(*words, **environment):
        done = hub.run("model.source=owner/tiny", *words, **environment)
        assert done.returncode == 0, done.stderr
        return real.last_result()["stages"]["download"]["status"]

    hub.broken = {"tokenizer.json"}
    assert hub.run("model.source=owner/tiny").returncode == 1
    hub.broken = set()
    assert download_status() == "ran"
    assert sorted(hub.fetched) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer.json",
    ]
    assert download_status() == "cached"
    assert download_status("force=all", HF_HUB_OFFLINE="1") == "ran"
    hub.commit = "b" * 40
    assert download_status() == "ran"
    assert real.last_result()["stages"]["download"]["metrics"]["revision"] == hub.commit


def test_an_offline_cache_that_later_gains_a_file(hub, real):
    def offline_stages():
        done = hub.run("model.source=owner/tiny", until="download", HF_HUB_OFFLINE="1")
        assert done.returncode == 0, done.stderr
        return real.last_result()["stages"]["download"]

    assert hub.run("model.source=owner/tiny", until="download").returncode == 0
    (tokenizer,) = Path("hf").rglob("snapshots/*/tokenizer.json")
    shutil.rmtree("store")
    tokenizer.rename("aside")
    without = offline_stages()
    Path("aside").rename(tokenizer)
    later = offline_stages()
    assert (later["status"], later["digest"] != without["digest"]) == ("ran", True)


def test_the_download_counts_only_what_is_not_cached(hub):
    code = "from shardwright.checkpoints import source as s\n"
    code += "print(s.bytes_to_download('owner/tiny', None))\n"
    code += "s.fetch('owner/tiny', None, None)\n"
    code += "print(s.bytes_to_download('owner/tiny', None))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=hub.environment, capture_output=True, text=True
    )
    weights_and_tokenizer = set(hub.fetched) - {"config.json"}
    size = sum(len(hub.files[name]) for name in weights_and_tokenizer)
    assert done.stdout.split() == [str(size), "0"], done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.source=owner/gated", "is gated. Accept its licence"),
        ("model.source=owner/tinny", "no folder and no Hub model named owner/tinny"),
        ("model.source=owner/tiny model.revision=v9", "no such revision"),
    ],
)
def test_a_model_that_cannot_be_had(hub, words, message):
    done = hub.run(*words.split())
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_calibration_data_from_the_hub(hub, real):
    text = Path("text.txt")
    text.write_text("A calibration text that goes on, and on, and on. " * 40)
    hub.files["text.txt"] = text.read_bytes()

    def calibrate(address):
        words = ["model.source=model", "quantize=awq", "quantize.window=16", "quantize.windows=2"]
        return hub.run(*words, f"quantize.calibration={address}", until="quantize")

    digests = []
    for address in ("hf://datasets/owner/tiny/text.txt", text):
        assert calibrate(address).returncode == 0
        digests.append(real.last_result()["stages"]["quantize"]["digest"])
    assert digests[0] == digests[1]
    assert hub.fetched == ["text.txt"]
    assert "could not be fetched" in calibrate("hf://datasets/owner/tinny/text.txt").stderr

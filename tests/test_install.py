"""A wheel and an outside backend, installed apart from the checkout, and used from a folder of the user's own."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.serving import CHAT, HELLO

ROOT = Path(__file__).parents[1]
DECOY = "raise SystemExit('the user\\'s own file was imported')\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*pip, folder, ROOT, ROOT / "examples/backend"], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    for name in ("conf", "runtime", "compile"):
        (folder / f"{name}.py").write_text(DECOY)
    return folder


@pytest.fixture(scope="module")
def served(site, home):
    @contextlib.contextmanager
    def served(*arguments, path=site):
        """Yields a client, and the file of what the server wrote to standard error."""
        command = [sys.executable, site / "bin/stillframe-serve", *arguments, "--port=0"]
        environment = os.environ | {"PYTHONPATH": str(path), "STILLFRAME_CACHE": str(home / "cache")}
        with (
            (log := home / "log").open("w") as errors,
            subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, stderr=errors) as server,
        ):
            try:
                line = next((line for line in server.stdout if line.startswith(b"Serving")), None)
                assert line, log.read_text()
                with httpx.Client(base_url=line.split()[-1].decode(), timeout=60, trust_env=False) as client:
                    yield client, log.read_text()
            finally:
                server.terminate()

    return served


def likeliest(client):
    reply = client.post(CHAT, json=HELLO | {"logprobs": True, "top_logprobs": 5}).json()
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def test_the_wheel_holds_its_types_licence_presets_and_page(site):
    wanted = ["*/py.typed", "conf/model/smolvlm-256m.yaml", "runtime/http/static/index.html", "stillframe-*/*/LICENSE"]
    assert [len(list(site.glob(pattern))) for pattern in wanted] == [2, 1, 1, 1]


def test_it_compiles_at_start_through_an_outside_backend_and_its_package_then_stands_alone(
    served, site, home, text_checkpoint, text_engine, tmp_path
):
    checkpoint = shutil.copytree(text_checkpoint, tmp_path / "checkpoint")
    reply = text_engine.chat(**HELLO, max_tokens=1, top_logprobs=5)
    expected = pytest.approx([token.logprob for token in reply.tokens[0].top_logprobs], abs=1e-4)
    with served(f"model.source={checkpoint}", "backend=exported", "device=cpu", "dtype=float32") as (client, log):
        assert likeliest(client) == expected and "language  exported" in log

    (package,) = (path.parent for path in (home / "cache").rglob("manifest.json"))
    copy = shutil.move(package, tmp_path / "copy")
    shutil.rmtree(checkpoint)
    for name in ("transformers", "hydra", "huggingface_hub", "accelerate", "compile"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    with served(copy, path=f"{tmp_path}:{site}") as (client, _):
        assert likeliest(client) == expected


@pytest.mark.parametrize("name", ["compile", "cache", "fit", "bench"])
def test_without_the_extra_a_compilers_command_names_it(site, name):
    absent = dict.fromkeys(["hydra", "omegaconf", "yaml", "rich", "httpx", "transformers", "matplotlib"])
    code = f"import runpy, sys; sys.modules.update({absent}); runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", code, site / f"bin/stillframe-{name}"]
    ended = subprocess.run(command, cwd=site, capture_output=True, text=True, check=False)
    assert ended.stderr.startswith("error: This command needs the compiler") and "'.[compile]'" in ended.stderr

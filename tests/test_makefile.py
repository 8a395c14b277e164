"""`make` on sample machines, with stand-ins for pip and apt that record what they are asked."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.boards import release, write_files

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

SITE = f".venv/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
RECORDING_PIP = f"""
echo "$*" >>pip.log
case "$*" in
  *"torch @"*) mkdir {SITE}/torch-2.8.0.dist-info; echo "Version: 2.8.0" >{SITE}/torch-2.8.0.dist-info/METADATA ;;
  *,tensorrt]*) exit 1 ;;
esac
"""


@pytest.fixture
def make(tmp_path, pytestconfig):
    """Runs make in a copy of the project. `l4t` is a Jetson's release, and `gpu` a desktop's."""
    for name in ("Makefile", "pyproject.toml", "requirements-jetpack.txt", "constraints-jetpack.txt"):
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    venv.create(tmp_path / ".venv", symlinks=True)
    write_files(tmp_path, {".venv/bin/pip": "", "pip.sh": RECORDING_PIP, "pip.log": ""})

    def run(*arguments, l4t=None, gpu=False, **installed):
        for name, version in installed.items():
            write_files(tmp_path, {f"{SITE}/{name}-{version}.dist-info/METADATA": f"Version: {version}\n"})
        write_files(tmp_path, {"release": release(l4t, "4.3") if l4t else None})
        write_files(tmp_path, {"bin/nvidia-smi": f"#!/bin/sh\nexit {int(not gpu)}\n"})
        (tmp_path / "bin/nvidia-smi").chmod(0o755)
        result = subprocess.run(
            ["make", "install", "RELEASE_FILE=release" if l4t else "L4T=", "PIP=sh pip.sh", *arguments],
            cwd=tmp_path,
            env={"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            check=False,
        )
        return result, [call for call in (tmp_path / "pip.log").read_text().splitlines() if call != "--upgrade pip"]

    return run


def fetched_by_address(calls):
    return [call.split()[1] for call in calls if call.startswith("--no-deps")]


def test_a_bare_jetpack_6_gets_the_pinned_builds(make, tmp_path):
    result, calls = make(l4t=36)
    assert result.returncode == 0
    assert fetched_by_address(calls) == ["torch", "torch-tensorrt", "triton"]
    assert (tmp_path / ".venv/held.txt").read_text() == "torch==2.8.0\n"
    assert "-c constraints-jetpack.txt" in calls[-1]


@pytest.mark.parametrize(
    ("l4t", "torch", "companions"),
    [(36, "2.8.0", ["torch-tensorrt", "triton"]), (36, "2.10.0", []), (39, "2.12.0a0+nv26.04", [])],
)
def test_a_jetsons_own_torch_is_held_where_it_is(make, tmp_path, l4t, torch, companions):
    result, calls = make(l4t=l4t, torch=torch)
    assert result.returncode == 0
    assert fetched_by_address(calls) == companions
    assert (tmp_path / ".venv/held.txt").read_text() == f"torch=={torch}\n"
    (resolving,) = (call for call in calls if not call.startswith("--no-deps"))
    assert resolving.startswith("-c .venv/held.txt") and ".[compile,test-tools]" in resolving


@pytest.mark.parametrize(
    ("l4t", "installed", "message"),
    [(36, {"torch": "2.5.0a0"}, "torch 2.5.0a0 is older than 2.8"), (39, {}, "a torch built for this JetPack")],
)
def test_a_jetson_without_a_usable_torch_stops_before_pip_can_choose_one(make, l4t, installed, message):
    result, calls = make(l4t=l4t, **installed)
    assert result.returncode != 0 and message in result.stderr
    assert calls == []


@pytest.mark.parametrize(("l4t", "shared"), [(36, True), (None, False)])
def test_only_a_jetson_shares_the_systems_packages(make, l4t, shared):
    result, _ = make("--dry-run", "--always-make", l4t=l4t)
    assert ("--system-site-packages" in result.stdout) == shared


def test_a_desktop_gpu_goes_on_when_tensorrt_does_not_install(make):
    result, calls = make(gpu=True)
    assert result.returncode == 0
    assert calls == ["-e .[test,tensorrt]", "-e .[test]"]


def test_a_second_run_installs_nothing(make):
    make()
    _, calls = make()
    assert calls == ["-e .[test]"]


@pytest.mark.parametrize(
    ("present", "user", "apt_has_it", "asked"),
    [
        (True, 0, True, ["pytest"]),
        (False, 0, True, ["update", "install", "pytest"]),
        (False, 0, False, ["update", "install", "playwright", "pytest"]),
        (False, 1000, True, ["playwright", "pytest"]),
    ],
)
def test_the_tests_get_a_browser_only_if_none_runs(tmp_path, pytestconfig, present, user, apt_has_it, asked):
    programs = {
        "bin/id": f"echo {user}",
        "bin/chromium": "[ -e browser ]",
        "bin/apt-get": f'echo "$1"; [ "$1" = update ] || {": >browser" if apt_has_it else ":"}',
        ".venv/bin/python": 'echo "$2"',
    }
    write_files(tmp_path, {name: f"#!/bin/sh\n{line}\n" for name, line in programs.items()})
    for name in programs:
        (tmp_path / name).chmod(0o755)
    if present:
        (tmp_path / "browser").touch()
    command = [shutil.which("make"), "-s", "-f", pytestconfig.rootpath / "Makefile", "-o", "install", "test", "L4T="]
    assert subprocess.check_output(command, cwd=tmp_path, env={"PATH": "bin"}, text=True).split() == asked

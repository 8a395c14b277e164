"""The manual's examples run, its commands are valid, and its links and paths lead somewhere."""

import contextlib
import importlib
import re
import shlex
from argparse import ArgumentParser
from pathlib import Path

import pytest

from compile.config.overrides import read_settings
from compile.fit.options import read_options
from runtime import StillframeError
from tests.support.clips import clip, moving
from tests.support.reference import frame
from tests.support.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "notebooks/README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Each `python -m` of the page's shell examples, as its module and its arguments."""
    lines = re.findall(r"python -m ((?:compile|runtime)[^#&\n]*)", "".join(blocks(page, "sh")).replace("\\\n", ""))
    return [(words[0], words[1:]) for words in map(shlex.split, lines)]


def main_of(module):
    return importlib.import_module(f"{module}.__main__" if (ROOT / module.replace(".", "/")).is_dir() else module).main


@pytest.fixture(scope="module")
def media():
    frames = dict.fromkeys(("frame.jpg", "door/1.jpg", "frames/1.jpg"), frame(512, 320))
    return frames | {"courier.jpg": frame(256, 256)} | dict.fromkeys(("porch.mp4", "clip.mp4"), clip(moving(4), rate=2))


@pytest.fixture
def _users_folder(qwen_package, chat_package, media, tmp_path, monkeypatch):
    for folder in ("artifacts", "door", "frames"):
        (tmp_path / folder).mkdir()
    (tmp_path / "artifacts/door").symlink_to(qwen_package)
    (tmp_path / "artifacts/chat").symlink_to(chat_package)
    for name, content in media.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_print(page, chat_engine, capsys):
    with contextlib.ExitStack() as stack:
        code = "\n".join(blocks(page, "python"))
        if "8000" in code:
            code = code.replace("http://127.0.0.1:8000", stack.enter_context(serving(chat_engine._frontend)))
        exec(code, {})
    assert capsys.readouterr().out.strip()


COMMANDS = {shlex.join([module, *words]): (module, words) for page in PAGES for module, words in commands(page)}
# The rest need a camera, a download or minutes, or do not end.
QUICK = [line for line in COMMANDS if re.match(r"runtime.ask|compile.inspect|runtime.watch .*\.mp4", line)]


@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize("line", QUICK)
def test_quick_commands_run_and_print(line, capfd):
    module, words = COMMANDS[line]
    main_of(module)(words)
    assert capfd.readouterr().out.strip()


class ParsedError(Exception):
    pass


def check_command(module, words, monkeypatch):
    """Passes every word to the command's own parser, and stops the command there."""

    def stopping(parse):
        def stop(*arguments):
            parse(*arguments)
            raise ParsedError

        return stop

    words = [word.replace("=exported", "=eager") for word in words]  # The example backend is not installed.
    if module == "compile.fit":
        assert read_options(words, Path.cwd()).qps > 0
        return
    read_settings(words if module == "compile" else [word for word in words if re.match(r"[\w.]+=", word)])
    if module == "runtime.watch":  # It checks its questions after argparse has finished.
        monkeypatch.setattr("runtime.watch.open_source", stopping(lambda *_: None))
        monkeypatch.setattr("runtime.watch._watch_site", stopping(lambda *_: None))
    else:
        monkeypatch.setattr(ArgumentParser, "parse_args", stopping(ArgumentParser.parse_args))
        monkeypatch.setattr(ArgumentParser, "parse_intermixed_args", stopping(ArgumentParser.parse_intermixed_args))
    if module != "compile":
        with pytest.raises(ParsedError):
            main_of(module)(words)


@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize("line", [line for line in COMMANDS if line not in QUICK])
def test_the_other_commands_have_valid_keys_and_flags(line, monkeypatch):
    check_command(*COMMANDS[line], monkeypatch)


@pytest.mark.parametrize(
    "line",
    [
        "compile modle=smolvlm-256m",
        "compile --model smolvlm-256m",
        "compile vison.backend=exported",
        "compile.fit qsp=2",
        "runtime.serve artifacts/door --prot 8000",
        "runtime.watch artifacts/door - --changes",
    ],
)
def test_a_wrong_command_would_be_noticed(line, monkeypatch):
    module, *words = line.split()
    with pytest.raises((StillframeError, SystemExit)):
        check_command(module, words, monkeypatch)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_the_source_paths_that_a_page_names_exist(page):
    """A path is from the repository's root, or from `runtime` or `compile`."""
    for path in re.findall(r"`((?:[\w.]+/)+\w+\.py|(?:compile|runtime|tests|conf)/[\w./]*)`", page.read_text()):
        assert any((ROOT / base / path).exists() for base in ("", "runtime", "compile")), path

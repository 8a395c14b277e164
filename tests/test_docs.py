"""The manual's examples run, its commands are valid, and its links lead somewhere."""

import contextlib
import importlib
import re
import shlex
from argparse import ArgumentParser
from pathlib import Path

import pytest

from compile.fit.options import read_options
from compile.overrides import read_settings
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


@pytest.fixture
def _users_folder(qwen_package, chat_package, tmp_path, monkeypatch):
    for folder in ("artifacts", "door", "frames"):
        (tmp_path / folder).mkdir()
    (tmp_path / "artifacts/door").symlink_to(qwen_package)
    (tmp_path / "artifacts/chat").symlink_to(chat_package)
    for name in ("frame.jpg", "door/1.jpg", "frames/1.jpg"):
        (tmp_path / name).write_bytes(frame(512, 320))
    (tmp_path / "courier.jpg").write_bytes(frame(256, 256))
    for name in ("porch.mp4", "clip.mp4"):
        (tmp_path / name).write_bytes(clip(moving(4)))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_print(page, chat_engine, capsys):
    with contextlib.ExitStack() as stack:
        code = "\n".join(blocks(page, "python"))
        if "8000" in code:
            code = code.replace("http://127.0.0.1:8000", stack.enter_context(serving(chat_engine._responder)))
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


@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize("line", [line for line in COMMANDS if line not in QUICK])
def test_the_other_commands_have_valid_keys_and_flags(line, monkeypatch):
    def stopping(parse):
        def stop(*arguments):
            parse(*arguments)
            raise ParsedError

        return stop

    module, words = COMMANDS[line]
    if module == "compile.fit":
        assert read_options(words).qps > 0
        return
    keys = [word for word in words if "=" in word and not word.endswith("=exported")]
    assert read_settings(keys).command.startswith("python -m compile")
    if module != "compile":
        for name in ("parse_args", "parse_intermixed_args"):
            monkeypatch.setattr(ArgumentParser, name, stopping(getattr(ArgumentParser, name)))
        with pytest.raises(ParsedError):
            main_of(module)(words)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

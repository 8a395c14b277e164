"""The manual's examples run, its builds have valid keys, and its links lead somewhere."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest

from compile.overrides import read_settings
from tests.support.clips import clip, moving
from tests.support.reference import frame
from tests.support.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "notebooks/README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_print(page, qwen_package, chat_package, chat_engine, tmp_path, capsys):
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "artifacts/door").symlink_to(qwen_package)
    (tmp_path / "artifacts/chat").symlink_to(chat_package)
    for name, data in {
        "frame.jpg": frame(512, 320),
        "courier.jpg": frame(256, 256),
        "porch.mp4": clip(moving(4)),
    }.items():
        (tmp_path / name).write_bytes(data)
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).chdir(tmp_path)
        code = "\n".join(blocks(page, "python"))
        if "8000" in code:
            code = code.replace("http://127.0.0.1:8000", stack.enter_context(serving(chat_engine._responder)))
        exec(code, {})
    assert capsys.readouterr().out.strip()


@each_page
def test_builds_have_valid_keys(page):
    for line in re.findall(r"python -m compile (\S+=[^#&\n]*)", "".join(blocks(page, "sh"))):
        given = [word for word in shlex.split(line) if not word.endswith("=exported")]
        assert read_settings(given).command.startswith("python -m compile")


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

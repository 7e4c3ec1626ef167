"""The manual says what the product does."""

import re
import subprocess

import pytest

from autopart_cli.main import main
from tests.support import models, texts
from tests.support.processes import ROOT
from tests.support.shown import run_shown

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def recipe_of(line):
    command = ["make", "--dry-run", "--no-print-directory", "--old-file=.venv/installed"]
    target = line.split()[1]
    found = subprocess.check_output([*command, target], cwd=ROOT, text=True, timeout=60)
    return found.replace(".venv/bin/", "").splitlines()


def test_the_first_two_commands(tmp_path):
    demo, test = blocks("sh")[0].splitlines()
    assert "PASSED" in [run_shown(line, tmp_path, 250) for line in recipe_of(demo)][-1]
    assert recipe_of(test)[0].startswith("pytest")  # which is what runs this


def test_the_commands_for_a_hub_model(tmp_path):
    """A folder of that name stands in for the download."""
    for part in (models.t5(), texts.tokenizer("$A </s>")):
        part.save_pretrained(tmp_path / "google-t5" / "t5-small")
    for line in blocks("sh")[1].replace("\\\n", "").splitlines():
        run_shown(line, tmp_path, 250)
    assert (tmp_path / "generated" / "t5-small.html").exists()
    assert (tmp_path / "generated" / "dates" / "config.json").exists()


def test_the_summary_and_the_stage_file_are_real(tmp_path):
    command, shown = blocks("console")[0].removeprefix("$ ").split("\n", 1)
    assert run_shown(command, tmp_path, 250).startswith(shown)
    assert blocks("python")[0] in (ROOT / "generated" / "example" / "stage_01.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in README
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            }


def test_each_flag_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    for command in main.commands.values():
        for option in command.params:
            flags = [flag for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"]
            assert not flags or any(re.search(rf"{flag}(?![\w-])", manual) for flag in flags), flags

"""The manual says what the product does."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from autopart_cli.main import main
from click.testing import CliRunner

from tests.support import models, texts
from tests.support.processes import ROOT
from tests.support.shared import VARIABLE, shared_folder

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MINE = """from tests.support import models
def build():
    return models.Stack(), models.stack_batch(2)
"""
HUB_ROWS = {
    "rajpurkar/squad": {"question": "w1", "context": "w2 w3", "answers": {"text": ["w3"]}},
    "nyu-mll/glue/rte": {"sentence1": "w1", "sentence2": "w2", "label": "w3", "idx": 0},
}
SUBSETS = "---\nconfigs:\n- config_name: rte\n  data_dir: rte\n---\n"
# Added to a command, so that it takes less long.
BRIEFLY = {"partition": ["--time-limit=0.5"], "plan": ["--time-limit=0.5"], "bench": ["--steps=1"]}


def blocks(text, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", text.replace("\\\n", ""), re.DOTALL)


def commands(text):
    shown = "".join(blocks(text, "sh|console"))
    return re.findall(r"^(?:\$ )?(autopart .*)", shown, re.MULTILINE)


def run(line):
    _, command, *arguments = shlex.split(line, comments=True)
    if "--plan" not in arguments:
        arguments += BRIEFLY.get(command, [])
    result = CliRunner().invoke(main, [command, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def make_clone(folder):
    """Lay out what the pages' commands read. Tiny models and a few rows stand in for the real."""
    for name in ("examples", "profiles", "generated/example"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("t5-small", "t5-3b"):
        for part in (models.t5(layers=1), texts.tokenizer("$A </s>")):
            part.save_pretrained(folder / "google-t5" / name)
    (chat_tokenizer := texts.tokenizer("$A")).chat_template = texts.CHAT_TEMPLATE
    for part in (models.llama(), chat_tokenizer):
        part.save_pretrained(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    for name, row in HUB_ROWS.items():
        for split in ("train", "validation"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / f"{split}.jsonl").write_text(json.dumps(row))
    (folder / "nyu-mll/glue/README.md").write_text(SUBSETS)
    for path in (*folder.glob("examples/*.csv"), folder / "examples/chat.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:9]))
    (folder / "mine.py").write_text(MINE)
    with contextlib.chdir(folder):  # later pages go on from the README's bundle
        run(next(line for line in commands(README) if "partition google-t5" in line))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPART_CACHE", os.environ[VARIABLE])
    shutil.copytree(shared_folder("manual", make_clone), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def recipe_of(line):
    command = ["make", "--dry-run", "--no-print-directory", "--old-file=.venv/installed"]
    target = line.split()[1]
    found = subprocess.check_output([*command, target], cwd=ROOT, text=True, timeout=60)
    return found.replace(".venv/bin/", "").splitlines()


@pytest.mark.end_to_end
def test_the_first_two_commands(clone):
    demo, test = blocks(README, "sh")[0].splitlines()
    assert "PASSED" in [run(line) for line in recipe_of(demo)][-1]
    assert recipe_of(test)[0].startswith("pytest")  # which is what runs this


@pytest.mark.end_to_end
def test_the_readmes_other_commands(clone):
    printed = {line: run(line) for line in commands(README)}
    assert (clone / "generated" / "t5-small.html").exists()
    assert (clone / "generated" / "ferry" / "adapter_config.json").exists()
    command, *shown = blocks(README, "console")[0].splitlines()
    found = printed[command.removeprefix("$ ")].splitlines()[: len(shown)]
    first_words = (
        [re.sub(r"[\d,.]+", "0", x).split()[:1] for x in each] for each in (found, shown)
    )
    assert next(first_words) == next(first_words)


def test_the_readmes_stage_file_is_real():
    assert blocks(README, "python")[0] in (ROOT / "generated/example/stage_01.py").read_text()


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if commands(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.end_to_end
def test_each_pages_commands_succeed_and_write_what_they_name(page, clone):
    for line in commands(page.read_text()):
        run(line)
        for path in re.findall(r"(?:-o|--html|--trace) (\S+)", line):
            assert (clone / path).exists()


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

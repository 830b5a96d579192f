"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

from lopt.cli import app
from lopt.recipes.jobs import build_job, check_job
from lopt.recipes.reading import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@pages_with("python")
def test_the_python_of_a_page_runs_as_one_script(page, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr


@pages_with("toml")
def test_toml_parses_and_whole_recipes_check(page, tmp_path, standard_promotion):
    for text in blocks(page, "toml"):
        if "steps" in tomllib.loads(text):
            (file := tmp_path / "recipe.toml").write_text(text, "utf-8")
            check_job(read_recipe(file), build_job(read_recipe(file)))


@pages_with("sh")
def test_commands_take_the_flags_that_they_are_shown_with(page):
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"\blopt ((?:recipe|evaluate|report)[^&>\n]*)", text):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("lopt", words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_benchmarks_exist(page):
    text = page.read_text("utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for name in re.findall(r"tests\.benchmarks\.(\w+)", text):
        assert (ROOT / f"tests/benchmarks/{name}.py").exists()

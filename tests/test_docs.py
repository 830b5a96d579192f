"""The manual's examples run, and its links lead somewhere."""

import ast
import importlib.util
import json
import re
import shlex
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

import lopt
from lopt.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("docs/examples/*.py"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def write_files(page, folder):
    """Writes out each block that begins with its file's name. Returns the rest of the Python."""
    rest = []
    for language in "python", "toml":
        for text in blocks(page, language):
            if named := re.match(r"# (\w+\.(py|toml))\n", text):
                (folder / named[1]).write_text(text, "utf-8")
            elif language == "python":
                rest.append(text)
    return "\n".join(rest)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_script(script, folder, monkeypatch):
    monkeypatch.setenv("LOPT_TYPECHECK", "1")
    done = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pages_with("python")
def test_the_python_of_a_page_runs_as_one_script(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md":
        pytest.importorskip("transformers")
    (script := tmp_path / "page.py").write_text(write_files(page, tmp_path), "utf-8")
    run_script(script, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_the_example_runs(script, tmp_path, monkeypatch):
    run_script(script, tmp_path, monkeypatch)


def test_the_page_of_examples_lists_them_all():
    listed = re.findall(r"\(examples/(.*?)\)", (ROOT / "docs/examples.md").read_text("utf-8"))
    assert sorted(listed) == [script.name for script in EXAMPLES]


def test_the_page_of_commands_gives_each_flag_to_the_commands_that_take_it():
    commands = dict(typer.main.get_command(app).commands)
    commands |= commands.pop("recipe").commands
    taken = {(x, name) for name, it in commands.items() for p in it.params for x in p.opts}
    rows = re.findall(r"^\| (`--.*?) \| (.*?) \|", (ROOT / "docs/commands.md").read_text(), re.M)
    listed = {
        (flag, name)
        for flags, names in rows
        for flag in re.findall(r"--[\w-]+", flags)
        for name in names.split(", ")
    }
    assert listed == {(flag, name) for flag, name in taken if flag.startswith("--")}


def test_the_page_of_errors_quotes_messages_of_the_source():
    files = Path(lopt.__file__).parent.rglob("*.py")
    trees = [ast.parse(file.read_text("utf-8")) for file in files]
    texts = [str(x.value) for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant)]
    quotes = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/errors.md").read_text("utf-8"), re.M)
    assert quotes and [x for x in quotes if not any(x in text for text in texts)] == []


@pytest.mark.slow
def test_the_notebook_runs_and_shows_a_table_with_its_plot(tmp_path, full_optimisation):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=400)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert any("<table" in page and "<img" in page and "muon" in page.lower() for page in pages)
    assert (tmp_path / "comparison.html").exists()


@pytest.mark.heavy
@pages_with("toml")
def test_toml_parses_and_whole_recipes_check(page, tmp_path, standard_promotion):
    write_files(page, tmp_path)
    for text in blocks(page, "toml"):
        if "steps" in tomllib.loads(text):
            (file := tmp_path / "recipe.toml").write_text(text, "utf-8")
            lopt.check_recipe(file)


@pytest.mark.slow
def test_further_meta_training_improves_on_the_pretrained_optimizer(tmp_path, full_optimisation):
    write_files(page := ROOT / "docs/pretrained.md", tmp_path)
    (commands,) = (text for text in blocks(page, "sh") if "--init" in text)
    for line in commands.splitlines():
        command = [sys.executable, "-m", *shlex.split(line)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
    (task,) = json.loads((tmp_path / "runs/evaluation/evaluation.json").read_text())["tasks"]
    pretrained, tuned = (statistics.fmean(result["final_loss"]) for result in task["results"][:2])
    assert tuned < 0.8 * pretrained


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
        assert importlib.util.find_spec(f"tests.benchmarks.{name}")

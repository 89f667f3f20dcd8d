"""The manual and the examples say what the product does."""

import ast
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from made_up import ROOT, pixels, save, save_scan, scan, write_pictures
from typer.main import get_command

import farfield
from farfield.automl import portfolio
from farfield.cli.commands import app
from farfield.study import resolution as configuration

PAGES = {page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The files that the tutorials speak of, with presets cut down to a moment."""
    write_pictures(tmp_path / "my-data", ("clinic-a", "clinic-c"), count=3)
    save(tmp_path / "x.jpg", pixels("x", 0, 0))
    for site in "ab":
        for name in ("p01", "p02"):
            for folder, volume in zip(("images", "masks"), scan(site, name), strict=True):
                save_scan(tmp_path / f"my-scans/hospital-{site}/{folder}/{name}.nii.gz", volume)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    preset = configuration._preset_values

    def brief(name, task):
        backbone = {"model.backbone": "tiny"} if task == "classification" else {}
        return preset("quick", task) | backbone | {"model.size": 32, "train.steps": 2, "train.batch_size": 4}

    monkeypatch.setattr(configuration, "_preset_values", brief)
    tiny = portfolio.Candidate(name="tiny", about="a tiny network", preset="quick", steps=(2, 2))
    monkeypatch.setattr(portfolio, "all_candidates", lambda: [tiny, tiny.model_copy(update={"task": "segmentation"})])
    return tmp_path


@pytest.mark.parametrize(
    ("pages", "result"),
    [
        (["first-run.md", "deploy.md"], "model.onnx"),
        (["few-labels.md", "retrain.md"], "runs/second/model/model.json"),
        (["scans.md"], "masks/p01.nii.gz"),
        (["own-method.md"], "runs/cutout/report.html"),
    ],
)
def test_a_tutorial_runs(pages, result, readers_folder, cli):
    for line in "".join(block for page in pages for block in blocks(page, "sh")).splitlines():
        done = cli(*shlex.split(line)[1:])
        assert done.status == 0, (line, done.err)
    assert (readers_folder / result).exists()


def test_the_python_page_runs(readers_folder):
    exec("\n".join(blocks("python.md", "python")), {})
    assert (readers_folder / "runs/own/model/model.json").exists()


@pytest.mark.parametrize("name", ["plain_loop", "with_lightning", "with_monai"])
def test_an_example_trains_into_calibration(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = runpy.run_path(str(ROOT / f"examples/{name}.py"))["layer"]
    assert layer.progress > 0.7 and torch.isfinite(layer.prototype).all() and layer.prototype.any()


def test_every_command_in_the_manual_parses(monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path: True)  # the manual's data is made up
    commands = get_command(app).commands
    written = [line for text in PAGES.values() for line in re.findall(r"^farfield .*", text, re.MULTILINE)]
    lines = [shlex.split(line, comments=True) for line in written]
    assert len(lines) > 15
    for _, name, *arguments in lines:
        given = commands[name].make_context(name, arguments).params
        for method in filter(None, re.split("[,+]", given.get("methods") or given.get("method") or "")):
            assert method.endswith(".py") or method in farfield.methods.registry.built_in()
        assert given.get("name") in (None, *farfield.list_recipes())
        assert given.get("preset") in (None, *configuration.packaged_tables("presets"))


def test_every_flag_and_setting_that_the_manual_mentions_exists():
    flags = {flag for command in get_command(app).commands.values() for each in command.params for flag in each.opts}
    others = {"--help", "--version"}  # and those of other programs:
    others |= {"--array", "--wrap", "--nproc-per-node", "--include", "--rounds"}
    names = set(re.findall(r"^\| `([\w-]+\.\w+)` \|", PAGES["settings.md"], re.MULTILINE))
    sections = "|".join({name.partition(".")[0] for name in names})
    for page, text in PAGES.items():
        if page != "from-domainbed.md":  # it quotes DomainBed's flags
            text = re.sub(r"python benchmarks/[^`\n]*", "", text)
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) <= flags | others, page
        assert set(re.findall(rf"(?<![\w./])((?:{sections})\.\w+)=", text)) <= names, page


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT if name == "README.md" else ROOT / "docs") / (file or name)
            assert target.exists(), (name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                name,
                anchor,
            )


def test_every_method_setting_and_preset_is_in_the_manual():
    for method in farfield.list_methods():
        row = next(line for line in PAGES["methods.md"].splitlines() if line.startswith(f"| `{method['name']}` |"))
        assert method["idea"] in row and method["citation"] in row
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert PAGES["settings.md"].endswith(writer["MARK"] + writer["tables"]()), "run python docs/write_settings.py"


def test_each_package_imports_only_from_those_above_it():
    order = re.findall(r"^\| `(\w+)` \|", PAGES["architecture.md"], re.MULTILINE)
    for place, package in enumerate(order):
        for file in (ROOT / "src/farfield" / package).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ImportFrom)
            ]
            assert {each.split(".")[1] for each in modules if each.startswith("farfield.")} <= set(
                order[: place + 1]
            ), file

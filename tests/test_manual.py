"""The manual and the examples say what the product does."""

import ast
import asyncio
import itertools
import json
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from made_up import ROOT, pixels, read_rows, save, save_scan, scan, write_pictures
from test_objects import write_discs
from typer.main import get_command

import farfield
from farfield.automl import portfolio
from farfield.cli.commands import app
from farfield.data.drawings import write_drawings
from farfield.server.listener import Server
from farfield.study import resolution as configuration

PAGES = {page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page, program="farfield"):
    """The page's commands, but for those whose line or the one before says that they need a download or a card."""
    text = re.sub(r"^```python\n.*?^```", "", PAGES[page], flags=re.DOTALL | re.MULTILINE)
    written = re.findall(rf"^(?:# needs .*\n)?{program} .*", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in written if not re.search("# needs a (download|card)", line)]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The pictures that most pages speak of, with presets cut down to a moment."""
    write_pictures(tmp_path / "my-data", ("clinic-a", "clinic-c"), ("healthy", "ill"), count=3)
    for number, name in enumerate(["x.jpg", "y.jpg", "new-site/1.png", "new-site/2.png"]):
        save(tmp_path / name, pixels("x", number, 0))
    monkeypatch.chdir(tmp_path)
    preset = configuration._preset_values

    def brief(name, task):
        network = {"model.backbone": "tiny"} if task != "segmentation" else {"model.widths": [4, 8]}
        return preset("quick", task) | network | {"model.size": 32, "train.steps": 2, "train.batch_size": 4}

    monkeypatch.setattr(configuration, "_preset_values", brief)
    tiny = portfolio.Candidate(name="tiny", about="a tiny network", preset="quick", steps=(2, 2))
    monkeypatch.setattr(portfolio, "all_candidates", lambda: [tiny, tiny.model_copy(update={"task": "segmentation"})])
    return tmp_path


def write_tables(folder):
    write_pictures(folder / "my-data", ["clinic-b"], ("healthy", "ill"), count=3)
    files = sorted(file.relative_to(folder) for file in folder.glob("my-data/*/*/*.png"))
    old, new = ([file for file in files if (file.parts[1] == "clinic-b") == is_new] for is_new in (False, True))
    findings = {"healthy": "none", "ill": "mass;nodule"}
    tables = {
        "training.csv": ["path,label,site", *(f"{each},{each.parts[2]},{each.parts[1]}" for each in old)],
        "findings.csv": ["path,label,site", *(f"{each},{findings[each.parts[2]]},{each.parts[1]}" for each in old)],
        "slices.csv": ["path,label,slice,size,sex", *(f"{each},{each.parts[2]},{each.stem},9,f" for each in new)],
        "vendor.csv": ["path,label", *(f"{each},ill" for each in new)],
    }
    for name, lines in tables.items():
        (folder / name).write_text("\n".join(lines))


def write_masks(folder):
    shutil.rmtree(write_discs(folder / "my-cells") / "c")
    for site, name in itertools.product("ab", ("p01", "p02")):
        for kind, volume in zip(("images", "masks"), scan(site, name), strict=True):
            save_scan(folder / f"my-scans/hospital-{site}/{kind}/{name}.nii.gz", volume)


def write_for_studies(folder):
    write_pictures(folder / "my-data", ["clinic-b"], ("healthy", "ill"), count=3)
    shutil.copytree(ROOT / "examples", folder / "examples")
    write_drawings(folder / "runs/demo/drawings", per_class=2)


# The pages of a job are followed in turn, in one folder: the further data that they need, and a file that they make.
JOBS = {
    "README.md first-run.md new-site.md labelling.md serve.md deploy.md": (None, "model.onnx"),
    "few-labels.md retrain.md": (None, "runs/second/model/model.json"),
    "evidence.md tasks.md": (write_tables, "runs/findings/model/model.json"),
    "scans.md segmenters.md objects.md annotations.md": (write_masks, "runs/new-site/model/model.json"),
    "studies.md own-method.md": (write_for_studies, "runs/demo/report.html"),
}
FEWER = {"--seeds": "1", "--search": "2"}
ADDED = {"serve": ["--port", "0"], "benchmark": ["--target", "clinic-c"]}


async def answer_the_manuals_request(server):
    """Stands in for the service's wait for Ctrl-C."""
    address = f":{server.servers[0].sockets[0].getsockname()[1]}/"
    for words in commands("serve.md", "curl") if shutil.which("curl") else ():
        words = [*(word.replace(":8000/", address) for word in words), "--noproxy", "*"]
        answers = json.loads(await asyncio.to_thread(subprocess.check_output, words))
        assert [each["label"] in ("healthy", "ill") for each in answers] == [True, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
@pytest.mark.parametrize("pages", JOBS)
def test_the_commands_of_a_job_run(pages, readers_folder, cli, monkeypatch):
    write_data, result = JOBS[pages]
    if write_data:
        write_data(readers_folder)
    monkeypatch.setattr(Server, "main_loop", answer_the_manuals_request)
    for words in dict.fromkeys(tuple(words) for page in pages.split() for words in commands(page)):
        arguments = [FEWER.get(before, word) for before, word in itertools.pairwise(words)]
        done = cli(*arguments, *ADDED.get(arguments[0], []))
        assert done.status == 0, (words, done.err)
    assert (readers_folder / result).exists()
    if write_data is write_for_studies:
        assert len({(row["method"], row["target"]) for row in read_rows("runs/demo/results.csv")}) == 4 * 4


def test_every_page_with_commands_belongs_to_a_job():
    measured_on_public_data = {"results.md"}
    assert {page for page in PAGES if commands(page)} - measured_on_public_data == set(" ".join(JOBS).split())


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
    known = get_command(app).commands
    written = [line for text in PAGES.values() for line in re.findall(r"^farfield .*", text, re.MULTILINE)]
    lines = [shlex.split(line, comments=True) for line in written]
    assert len(lines) > 15
    for _, name, *arguments in lines:
        given = known[name].make_context(name, arguments).params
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

import json
import subprocess
import sys
from pathlib import Path

import pytest
from made_up import TINY_FLAGS, read_json, read_rows, write_pictures

import farfield
from farfield.automl import portfolio
from farfield.data.drawings import write_tour

BAD_INPUT = {
    "--methods erm,tafcl": "did you mean 'tafcal'",
    "--target bb": "Unknown domain 'bb': did you mean 'b'",
    "--target a,b,c": "No domain is left",
    "--target a --sources a,b": "both a source and a target",
    "--set tafcal.tua=0.3": "did you mean 'tafcal.tau'",
    "--set tafcl.tau=0.3": "did you mean 'tafcal.tau'",
    "--set tafcal.tau=3": "tafcal.tau cannot be 3",
    "--set optimizer.lr=fast": "optimizer.lr cannot be 'fast'",
    "--set tafcal.tau": "has no value",
    "--set tafcal.layer=9": "no stage 9",
    "--set tafcal.layer=layr2": "did you mean 'layer2'",
    "--preset quik": "did you mean 'quick'",
    "--backbone resnet81": "Unknown backbone",
    "--backbone alexnet --weights none": "cannot take 32 pixels",
    "--weights gone.pth": "gone.pth does not exist",
    "--config gone.toml": "gone.toml does not exist",
    "--batch-size 1": "train.batch_size cannot be 1",
    "--epochs 2": "one of --epochs and --steps",
    "--device tpu": "'tpu' is not available",
    "--seeds 0": "nothing to run",
    "--baseline fnn": "not among the methods",
    "--sweep fnn.gamma=1,2": "No method here has",
    "--sweep tafcal.tau=0.5,7": "tafcal.tau cannot be 7",
    "--category-shift 3": "Cannot shift 3 classes",
    "--share 3/2": "K from 1 to N",
}


@pytest.mark.parametrize(("flags", "cause"), BAD_INPUT.items(), ids=BAD_INPUT)
def test_bad_input_gets_one_line_and_status_2_before_training(flags, cause, pictures, tmp_path, cli):
    result = cli("benchmark", pictures, "--out", tmp_path / "out", *TINY_FLAGS, *flags.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1) and cause in result.err
    assert not (tmp_path / "out").exists()


def test_wrong_paths_get_status_2(pictures, classifier, tmp_path, cli):
    one_domain, file = write_pictures(tmp_path / "one", "a"), pictures / "a/cat/0.png"
    cases = {
        "does not exist": ("train", tmp_path / "gone", "--out", tmp_path / "out"),
        "only one domain": ("benchmark", one_domain, "--out", tmp_path / "out"),
        "choose another --out": ("train", pictures, "--out", file, *TINY_FLAGS),
        "has no model.json": ("predict", tmp_path, file, "--out", tmp_path / "a.csv"),
        "is not a table": ("predict", classifier, file, "--out", tmp_path),
        "has no study.json": ("report", tmp_path),
        "flwrlabs/pacs": ("reproduce", "tafcal-ablation", "--data", tmp_path / "gone"),
    }
    for cause, command in cases.items():
        result = cli(*command)
        assert result.status == 2 and cause in result.err


def test_results_csv_has_one_row_a_figure(pictures, tmp_path, cli):
    (tmp_path / "my.toml").write_text("[tafcal]\ntau = 0.2\neta = 0.2\n[optimizer]\nclip = 3\n", "utf-8-sig")
    flags = [
        "--target",
        "C,b",
        "--config",
        tmp_path / "my.toml",
        "--set",
        "tafcal.eta=0.4",
        "--set",
        "optimizer.clip=none",
    ]
    result = cli("benchmark", pictures, "--out", tmp_path / "out", *TINY_FLAGS, *flags)
    assert result.status == 0 and result.out.startswith("Held-out accuracy") and "±" not in result.out
    assert "Preset demo" in result.err and "2 runs, 0 finished already; about" in result.err
    rows = read_rows(tmp_path / "out/results.csv")
    assert ",".join(rows[0]) == "method,variant,target,seed,split,domain,metric,value,n"
    assert {(row["variant"], row["target"], row["split"], row["domain"], row["n"]) for row in rows} == {
        ("", "b+c", *rest) for rest in (("val", "", "2"), ("test", "", "32"), ("test", "b", "16"), ("test", "c", "16"))
    }
    assert len(rows) == 2 * 4 * 4 and {row["metric"] for row in rows} == {
        "accuracy",
        "balanced_accuracy",
        "macro_f1",
        "auroc",
    }
    values = read_json(tmp_path / "out/study.json")["provenance"]["settings"]["values"]
    assert (values["tafcal.tau"], values["tafcal.eta"], values["optimizer.clip"]) == (0.2, 0.4, None)


def test_evaluate_and_predict_agree_with_the_runs_own_scores(classifier, pictures, tmp_path, cli):
    stored = {Path(row["path"]).as_posix(): row for row in read_rows(classifier.parent / "predictions-test.csv")}
    assert cli("predict", classifier, pictures / "c", "--out", tmp_path / "out.csv", "--device", "cpu").status == 0
    rows = read_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "cat", "dog"] and len(rows) == 16
    for row in rows:
        assert float(row["cat"]) == pytest.approx(
            float(stored[Path(row["path"]).relative_to(pictures).as_posix()]["cat"]), abs=1e-5
        )
    scores = json.loads(cli("evaluate", classifier, pictures, "--target", "c", "--json").out)
    assert scores["accuracy"] == sum(row["label"] == Path(row["path"]).parent.name for row in rows) / 16
    warned = " ".join(cli("evaluate", classifier, pictures).err.split())
    assert "was trained on a, b" in warned and "add --target c." in warned


def test_the_defaults_run_a_resnet_on_tiny_data(pictures, tmp_path, cli):
    flags = ["--steps", "2", "--size", "32", "--weights", "none", "--device", "cpu"]
    result = cli("train", pictures, "--method", "tafcal+fnn", "--out", tmp_path, *flags)
    assert result.status == 0 and "Preset quick on cpu: resnet18" in result.err
    assert sorted(file.name for file in (tmp_path / "model").iterdir()) == ["model.json", "model.safetensors"]
    assert read_json(tmp_path / "model/model.json")["source_domains"] == ["a", "b", "c"]


def test_the_tour_runs_the_commands_that_it_prints(tmp_path, cli, monkeypatch):
    write_tour(tmp_path / "tour/data", per_class=2)
    brief = [each.model_copy(update={"steps": (2, 2)}) for each in portfolio.all_candidates()]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: brief)
    result = cli("demo", "--tour", "--out", tmp_path)
    commands = [line.split()[2] for line in result.out.splitlines() if line.startswith("$ farfield")]
    assert result.status == 0 and commands == ["auto", "check", "adapt", "evaluate"]
    assert (tmp_path / "tour/adapted/model/model.json").exists() and "Is it better than" in result.out


def test_methods_and_recipes_are_listed(cli):
    listed = {each["name"]: each for each in json.loads(cli("methods", "--json").out)}
    assert {"erm", "fnn", "cfnn", "irm"} <= set(listed) and listed["tafcal"]["settings"]["tau"]["default"] == 0.5
    assert all(each["idea"] and each["citation"] and each["name"] in cli("methods").out for each in listed.values())
    assert "fnn-office-caltech-pairs" in cli("reproduce").out


def test_help_does_not_import_torch():
    program = "import sys\nfrom farfield.cli.main import main\ntry: main(['train', '--help'])\n"
    program += "finally: print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--batch-size" in shown and shown.endswith("False\n")


def test_a_missing_extra_names_its_install_command(classifier, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(farfield.InputError, match=r'pip install "\.\[onnx\]"'):
        farfield.export(classifier, out=tmp_path / "model.onnx")


def test_every_public_name_resolves():
    assert all(getattr(farfield, name) for name in farfield.__all__)

"""AutoGluon's MultiModalPredictor as a baseline for `auto`, in an environment that has autogluon.multimodal.

    python benchmarks/with_autogluon.py MANIFEST [SITE...] [--minutes 5] [--backbone convnext_tiny.fb_in22k]

The manifest has path, domain and label. It prints each held-out site's balanced accuracy.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor
from sklearn.metrics import balanced_accuracy_score

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("manifest", type=Path)
parser.add_argument("sites", nargs="*")
parser.add_argument("--minutes", type=float, default=5)
parser.add_argument("--backbone", default="convnext_tiny.fb_in22k")
given = parser.parse_args()
table = pd.read_csv(given.manifest, encoding="utf-8-sig")
table["path"] = [str(given.manifest.absolute().parent / each) for each in table["path"]]
settings = {"model.names": ["timm_image"], "model.timm_image.checkpoint_name": given.backbone}
settings |= {"env.num_workers": 0, "env.num_workers_inference": 0, "env.precision": 32}
for site in given.sites or sorted(set(table["domain"])):
    sources, held = (table.loc[(table["domain"] == site) == each, ["path", "label"]] for each in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        predictor = MultiModalPredictor(
            "label", eval_metric="balanced_accuracy", path=f"{folder}/model", verbosity=0, enable_progress_bar=False
        )
        predictor.fit(sources, time_limit=round(60 * given.minutes), hyperparameters=settings, seed=0)
        print(f"{site}\t{balanced_accuracy_score(held['label'], predictor.predict(held[['path']])):.3f}", flush=True)

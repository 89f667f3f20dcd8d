"""Swapped labels that cleanlab finds, beside as many top rows of `suspect-labels.csv`. It needs only cleanlab.

python benchmarks/with_cleanlab.py OUT     after `shortcuts.py swapped OUT MANIFEST...`
"""

import csv
import sys
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1]).glob("*.npz")):
        data = np.load(file)
        with (file.with_suffix("") / "suspect-labels.csv").open(encoding="utf-8") as table:
            ours = np.isin([row["path"] for row in csv.DictReader(table)], data["paths"][data["wrong"]])
        for strength in (1, 0.01):  # scikit-learn's default, and a penalty that suits so many features better
            model = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=1000))
            folds = StratifiedKFold(5, shuffle=True, random_state=0)
            answers = cross_val_predict(model, data["features"], data["labels"], cv=folds, method="predict_proba")
            flagged = find_label_issues(data["labels"], answers, n_jobs=1)
            print(
                f"{file.stem}, C={strength}: of {data['wrong'].sum()} swapped, cleanlab's {flagged.sum()} hold "
                f"{data['wrong'][flagged].sum()}, and as many top rows hold {ours[: flagged.sum()].sum()}"
            )

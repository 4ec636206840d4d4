"""From a spreadsheet to predictions: five uneven hospitals learn to tell malignant tumours from benign ones.

Needs scikit-learn, which ships the Breast Cancer Wisconsin (Diagnostic) data of the UCI repository, by
William H. Wolberg, W. Nick Street and Olvi L. Mangasarian. The hospitals are simulated.
"""

import csv
import tempfile
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import covey


def write_tables(folder, seed):
    tumours = load_breast_cancer()
    rows = [[*x, tumours.target_names[y]] for x, y in zip(tumours.data, tumours.target, strict=True)]
    splits = train_test_split(rows, test_size=0.25, stratify=tumours.target, random_state=seed)
    for name, split in zip(("train.csv", "test.csv"), splits, strict=True):
        with open(folder / name, "w", newline="") as file:
            csv.writer(file).writerows([[*tumours.feature_names, "diagnosis"], *split])


def main(folder, seed=0, **settings):
    write_tables(folder, seed)
    defaults = {"clients": 5, "partition": "dirichlet:0.5", "rounds": 40, "eval_every": 10, "baselines": True}
    result = covey.run(data=folder, label="diagnosis", seed=seed, **defaults | settings)
    return result, covey.predict(result.path, folder / "test.csv", out=result.path / "predictions.csv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result, prediction = main(Path(scratch))
    pooled, alone = (result.summary["baselines"][name] for name in ("pooled", "alone"))
    print(f"Federated {result.accuracy:.1%}, pooled {pooled['accuracy']:.1%}, alone {alone['mean']:.1%}.")
    print(f"{len(prediction.values)} predictions are in {result.path / 'predictions.csv'}.")

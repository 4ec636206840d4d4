"""Your own model, data set, loss and metric: digits from two views, among clients that each know a few.

Needs scikit-learn, which ships the UCI handwritten digits (Alpaydin and Kaynak; CC BY 4.0).
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import covey

CLIENTS = 5


class Digits(torch.utils.data.Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = torch.tensor(images / 16, dtype=torch.float32), labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        image = self.images[row]
        return {"pixels": image.flatten(), "ink_by_row": image.mean(1), "label": self.labels[row]}


class TwoViews(nn.Module):
    """Its arguments are the data set's keys, and `logits` is the output that counts as its prediction."""

    def __init__(self):
        super().__init__()
        self.pixels, self.rows, self.head = nn.Linear(64, 48), nn.Linear(8, 16), nn.Linear(64, 10)

    def forward(self, pixels, ink_by_row):
        features = torch.cat([self.pixels(pixels), self.rows(ink_by_row)], 1).relu()
        return {"logits": self.head(features), "features": features}


def sparse_features(outputs, targets):
    return functional.cross_entropy(outputs["logits"], targets) + 0.01 * outputs["features"].mean()


def top_two(logits, targets):
    return (logits.topk(2).indices == targets[:, None]).any(1).float().mean()


def main(**settings):
    digits = load_digits()
    testing = np.arange(len(digits.target)) % 5 == 0

    def data_of(client):
        owners = (digits.target // 2 + np.arange(len(digits.target)) % 2) % CLIENTS
        rows = ~testing & (owners == client)
        return Digits(digits.images[rows], digits.target[rows])

    defaults = {"clients": CLIENTS, "rounds": 40, "lr": 0.3, "eval_every": 10, "baselines": True}
    return covey.run(
        model=TwoViews,
        data=data_of,
        test=Digits(digits.images[testing], digits.target[testing]),
        loss=sparse_features,
        metrics={"top_two": top_two},
        **defaults | settings,
    )


if __name__ == "__main__":
    result = main()
    pooled, alone = (result.summary["baselines"][name] for name in ("pooled", "alone"))
    print(f"Federated {result.accuracy:.1%}, and in the top two {result.summary['metrics']['top_two']:.1%}.")
    print(f"Pooled {pooled['accuracy']:.1%}. The best client alone {alone['best']:.1%}.")

"""A site's own examples, brought into line with what the server trains."""

import numpy as np

from covey.core import seeds
from covey.core.examples import ClientData, Examples
from covey.core.schema import dtype_named
from covey.data import Dataset
from covey.data.naming import listed
from covey.errors import require
from covey.network.protocol import Problem


def problem_of(dataset: Dataset) -> Problem:
    x, y = dataset.train.x, dataset.train.y
    outputs = len(dataset.classes) if dataset.classes else y.shape[1]
    return Problem.model_validate(
        {
            "input_shape": x.shape[1:],
            "input_type": "uint8" if x.dtype.names else x.dtype.name,
            "inputs": {name: (x.dtype[name].base.name, x.dtype[name].shape) for name in x.dtype.names or ()},
            "outputs": outputs,
            "classes": dataset.classes,
        }
    )


def has_named_classes(dataset: Dataset) -> bool:
    return bool(dataset.classes) and dataset.classes != numbered(len(dataset.classes or ()))


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def split(dataset: Dataset, holdout: float, seed: int) -> tuple[Examples, Examples | None]:
    """The site's own test set is its held-out data, if it has one."""
    train = dataset.train
    if dataset.test or not holdout or len(train) < 2:
        return train, dataset.test
    count = min(max(round(len(train) * holdout), 1), len(train) - 1)
    order = seeds.stream(seed, "holdout").permutation(len(train))
    return train.subset(np.sort(order[count:])), train.subset(np.sort(order[:count]))


def aligned(examples: Examples, dataset: Dataset, problem: Problem, what: str = "The data") -> Examples:
    """Classes are matched by name. Plain numbers count as positions among the server's classes."""
    own = problem_of(dataset)
    whole = {dtype_named(p.input_type).kind in "iu" and p.input_type != "uint8" for p in (own, problem)}
    require(
        own.input_shape == problem.input_shape and own.inputs == problem.inputs and len(whole) == 1,
        f"{what} differs from the server's: an example is {own.form} here, and {problem.form} there.",
    )
    kinds = ["classes" if p.classes else f"{p.outputs} quantities" for p in (own, problem)]
    require(
        kinds[0] == kinds[1],
        f"{what} differs from the server's: its targets are {kinds[0]} here, and {kinds[1]} there.",
    )
    if not (own.classes and problem.classes):
        return examples
    known = dict(zip(numbered(problem.outputs), range(problem.outputs), strict=True))
    known |= {name: number for number, name in enumerate(problem.classes)}
    numbers = np.array([known.get(name, -1) for name in own.classes])
    strangers = [own.classes[number] for number in np.unique(examples.targets) if numbers[number] < 0]
    require(
        not strangers,
        f"{what} has classes that the server lacks: {listed(strangers)}. "
        f"It has {listed(problem.classes, limit=20)}.",
    )
    return Examples(examples.x, numbers[examples.y], examples.rows)


def client_data(
    dataset: Dataset, samples: Dataset | None, problem: Problem, holdout: float, seed: int
) -> ClientData:
    train, held_out = split(dataset, holdout, seed)
    return ClientData(
        aligned(train, dataset, problem),
        aligned(held_out, dataset, problem) if held_out else None,
        aligned(samples.train, samples, problem, "The set of ready-made samples") if samples else None,
    )

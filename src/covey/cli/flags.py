"""The flags that commands share. Values stay text, so that settings are checked in one place."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from covey.errors import require


def _flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


Algorithm = Annotated[
    str | None, _flag("NAME", "fedavg by default; file.py:recipe; or several, as in fedbuff+fedpvr.")
]
Data = Annotated[str | None, _flag("NAME|PATH", "A built-in data set, a file or a folder.")]
Label = Annotated[str | None, _flag("NAME", "The array or column to predict.")]
Model = Annotated[str | None, _flag("NAME", "A built-in model, module:factory or file.py:factory.")]
Clients = Annotated[str | None, _flag("N", "The number of clients.")]
PerRound = Annotated[str | None, _flag("N", "Clients at work: a number, or a share such as 0.1.")]
Partition = Annotated[str | None, _flag("KIND", "iid, dirichlet:ALPHA, labels:K, shards:K, column:NAME, ...")]
Rounds = Annotated[str | None, _flag("N", "Rounds to run, in all.")]
LocalEpochs = Annotated[str | None, _flag("N", "Epochs in each task.")]
LocalSteps = Annotated[str | None, _flag("N", "Steps in each task, in place of epochs.")]
BatchSize = Annotated[str | None, _flag("N", "Examples in each step.")]
Lr = Annotated[str | None, _flag("RATE", "The clients' learning rate.")]
Momentum = Annotated[str | None, _flag("VALUE", "The clients' momentum.")]
Fleet = Annotated[
    str | None, _flag("NAME|CSV", "The simulated devices: uniform, edge, raspberry-pi or a file.")
]
Engine = Annotated[str | None, _flag("NAME", "Where tasks run: processes, inline, ray or mpi.")]
Workers = Annotated[str | None, _flag("N", "Worker processes; one for each core by default.")]
Device = Annotated[str | None, _flag("DEVICE", "A torch device, or several, as in cuda:0,cuda:1.")]
EvalEvery = Annotated[str | None, _flag("N", "Rounds between evaluations.")]
Seed = Annotated[str | None, _flag("N", "The seed of every random choice.")]
Out = Annotated[str | None, _flag("FOLDER", "A new folder for the run; by default one under ./runs.")]
Listen = Annotated[str | None, _flag("HOST:PORT", "Where a real server listens; 127.0.0.1:7461 by default.")]
Dashboard = Annotated[bool, typer.Option("--dashboard", help="Show the run live in a browser.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other setting; see `covey list settings`."),
]


def given_settings(flags: Mapping[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    settings = {name: value for name, value in flags.items() if value is not None and value is not False}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        require(equals and key.strip(), f"--set takes KEY=VALUE, as in --set clip=1, not {assignment!r}.")
        require(key not in settings, f"The setting {key} is given twice. Keep one.")
        require(key != "progress", "progress is not a setting. To silence the command, redirect its output.")
        settings[key] = value
    return settings

"""The `covey` command. It exits with 0 when done, 2 on bad input, 1 on a failure and 130 on Ctrl-C."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import covey
from covey.cli import flags
from covey.errors import CoveyError, InputError

app = typer.Typer(
    help="Federated learning for slow, uneven, poorly connected clients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"covey {version('covey')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    source: Annotated[
        str | None, typer.Argument(metavar="[FILE.toml|PRESET]", help="Settings to start from.")
    ] = None,
    algorithm: flags.Algorithm = None,
    data: flags.Data = None,
    label: flags.Label = None,
    model: flags.Model = None,
    clients: flags.Clients = None,
    per_round: flags.PerRound = None,
    partition: flags.Partition = None,
    rounds: flags.Rounds = None,
    local_epochs: flags.LocalEpochs = None,
    local_steps: flags.LocalSteps = None,
    batch_size: flags.BatchSize = None,
    lr: flags.Lr = None,
    momentum: flags.Momentum = None,
    fleet: flags.Fleet = None,
    engine: flags.Engine = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    eval_every: flags.EvalEvery = None,
    seed: flags.Seed = None,
    out: flags.Out = None,
    assignments: flags.Set = None,
) -> None:
    """Simulate a federation. With no settings, run the demo."""
    named = {name: value for name, value in locals().items() if name not in ("source", "assignments")}
    with _reported():
        _conclude(covey.run(source, **flags.given_settings(named, assignments)))


@app.command()
def resume(
    folder: Annotated[str, typer.Argument(metavar="RUN", help="The run's folder.")],
    rounds: flags.Rounds = None,
    data: flags.Data = None,
    model: flags.Model = None,
    engine: flags.Engine = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    eval_every: flags.EvalEvery = None,
    assignments: flags.Set = None,
) -> None:
    """Continue a stopped run, or extend a finished one with a larger --rounds."""
    named = {name: value for name, value in locals().items() if name not in ("folder", "assignments")}
    with _reported():
        _conclude(covey.resume(folder, **flags.given_settings(named, assignments)))


@app.command("list")
def list_(
    topic: Annotated[
        str | None,
        typer.Argument(
            help="algorithms, models, data, partitions, fleets, presets or settings. All by default."
        ),
    ] = None,
) -> None:
    """List what is built in, with its settings."""
    from covey.cli.catalogue import print_catalogue

    with _reported():
        print_catalogue(topic)


def _conclude(result: "covey.Result") -> None:
    from covey.reports import format_bytes, format_seconds

    summary = result.summary
    if result.accuracy is not None:
        score = f"accuracy {result.accuracy:.2%} (best {summary['best_accuracy']:.2%})"
    else:
        score = "a loss that is not finite" if summary["loss"] is None else f"loss {summary['loss']:.4g}"
    print(f"Done after {summary['rounds']:,} rounds with {score}.")
    simulated, wall = (format_seconds(summary[f"{clock}_seconds"]) for clock in ("simulated", "wall"))
    print(f"  time    {simulated} simulated, {wall} wall")
    print(f"  sent    {format_bytes(summary['bytes_down'])} down, {format_bytes(summary['bytes_up'])} up")
    if "epsilon" in summary:
        print(f"  privacy epsilon {summary['epsilon']:.3g} at delta {summary['delta']:g}, for each client")
    for score, sets in summary.get("conformal", {}).items():
        if isinstance(sets, dict):
            print(
                f"  sets    {score}: {sets['coverage']:.1%} covered, {sets['mean_set_size']:.2f} classes each"
            )
    print(f"  model   {result.path / 'model.safetensors'}\n  report  {result.path / 'report.html'}")


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        print(*getattr(interrupt, "__notes__", ["Stopped before training began."]), file=sys.stderr)
        raise typer.Exit(130) from None


def main() -> None:
    # As under `python -m covey`, so that --model package.module:factory finds code in the current folder.
    sys.path.append(os.getcwd())
    app(prog_name="covey")

"""The loop of a run: step the simulator, evaluate, checkpoint, and stop."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.api.experiment import Experiment
from covey.api.interrupts import Interrupts
from covey.api.ledger import Ledger
from covey.core.events import Status
from covey.reports import render_report
from covey.runs import accounting, log
from covey.runs.files import write_atomically
from covey.runs.folder import RunFolder
from covey.runs.log import EventLog, Record, read_events
from covey.runs.store import ClientStore
from covey.runs.trees import save_tree
from covey.simulation.calibration import calibrate
from covey.simulation.engines.base import Engine
from covey.simulation.evaluation import Evaluator
from covey.simulation.simulator import Simulator

_LISTED_CLIENTS = 10_000
_LEAST_CHECKPOINT_GAP = 2.0
_WORK_PER_CHECKPOINT = 50  # seconds of work for each second of checkpointing
_GUESSED_PARAMETERS_PER_SECOND = 30e6  # until a checkpoint has been timed


class Session:
    """Continues from the `saved` checkpoint, or begins if that is empty."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        simulator: Simulator,
        engine: Engine,
        store: ClientStore,
        show: Callable[[Record], None],
        began: float,
        saved: dict[str, Any],
    ) -> None:
        self._experiment, self._settings, self._folder = experiment, experiment.settings, folder
        self._simulator, self._engine, self._store, self._show = simulator, engine, store, show
        self._interrupts = Interrupts()
        if saved:
            simulator.restore(saved["simulator"])
        store.restore(saved.get("clients", []))
        self._ledger = Ledger(**saved.get("ledger", {}))
        self._log = EventLog(folder.events, saved.get("log_length", 0))
        self._began = began - self._ledger.wall_seconds
        self._checkpointed = self._round_began = time.perf_counter()
        self._checkpoint_cost = simulator.server.schema.parameters / _GUESSED_PARAMETERS_PER_SECOND
        self._first_round = simulator.server.rounds + 1
        self._warned: set[str] = set()
        self._stages = {stage.name for stage in experiment.plan.stages}
        self._fresh = not saved
        self._durable_version = simulator.server.version

    def run(self, notices: list[str]) -> dict[str, Any]:
        """Gives the summary. The notices open a new log."""
        try:
            with self._interrupts.caught():
                self._folder.summary.unlink(missing_ok=True)  # it marks a finished run
                if self._fresh:
                    self._record([self._opening(), *map(self._notice, notices)])
                try:
                    return self._finish(self._train())
                except KeyboardInterrupt as interrupt:
                    interrupt.add_note(f"Stopped. Continue with: covey resume {self._folder.path}")
                    raise
        finally:
            self._log.close()

    def _train(self) -> str:
        """Gives the name of the setting that stopped the run."""
        simulator, settings, ledger = self._simulator, self._settings, self._ledger
        try:
            while True:
                rounds = simulator.server.rounds
                if simulator.server.plan.privacy and simulator.server.version != self._durable_version:
                    self._checkpoint()  # before anyone sees the step, so that a resume cannot forget it
                if rounds % settings.eval_every == 0 and rounds != ledger.evaluated_round:
                    self._evaluate()
                if settings.target_accuracy and ledger.reached(
                    settings.target_accuracy, settings.target_window
                ):
                    return "target_accuracy"
                if settings.rounds and rounds >= settings.rounds:
                    return "rounds"
                if simulator.server.exhausted:
                    return "epsilon"
                if time.perf_counter() - self._checkpointed >= self._checkpoint_gap():
                    self._checkpoint()
                self._interrupts.check()
                upcoming = simulator.wait(self._interrupts.allowed)
                if settings.max_seconds and upcoming > settings.max_seconds:
                    return "max_seconds"
                self._record(simulator.step())
        except KeyboardInterrupt:
            self._checkpoint()
            raise

    def _finish(self, stopped_by: str) -> dict[str, Any]:
        # Before the closing records, so that an extended run rolls them back and logs as a longer one.
        self._checkpoint()
        if not self._fresh and self._simulator.server.rounds < self._first_round:
            remedy = "The budget is spent." if stopped_by == "epsilon" else "To train on, raise or unset it."
            self._show(self._notice(f"No round was added: {stopped_by} is reached. {remedy}"))
        simulator, server, ledger = self._simulator, self._simulator.server, self._ledger
        self._record(simulator.unfinished())
        if stopped_by == "max_seconds" or ledger.evaluated_round != server.rounds:
            self._evaluate()
        with self._interrupts.allowed():
            evaluator = self._evaluator()
            weights, calibration = evaluator.weights, self._calibration(evaluator)
        self._folder.write_model(weights)
        for client in np.flatnonzero(server.roster.trained).tolist() if server.schema.local else ():
            self._folder.write_local_layers(client, evaluator.local_layers(client))
        if compact := server.plan.view.compact(server.schema, server.state.view, weights):
            save_tree(self._folder.compact, compact)
        ledger.wall_seconds = time.perf_counter() - self._began
        summary = {
            **ledger.summary(),
            "rounds": server.rounds,
            "simulated_seconds": simulator.now,
            "bytes_up": simulator.totals.bytes_up,
            "bytes_down": simulator.totals.bytes_down,
            "parameters": server.schema.parameters,
            "stopped_by": stopped_by,
            **calibration,
            **accounting.spent(server.plan, len(server.roster.active), server.exposure),
        }
        page = render_report(read_events(self._folder.events), self._settings.flat(), log.finite(summary))
        write_atomically(self._folder.report, page.encode(errors="replace"), durable=False)
        return self._folder.write_summary(summary)

    def _evaluate(self) -> None:
        began, server = time.perf_counter(), self._simulator.server
        with self._interrupts.allowed():
            result = self._evaluator().evaluate()
        scores = self._ledger.note_evaluation(server.rounds, result)
        self._record([{"event": "evaluation", **self._simulator.position(), **scores}])
        self._record(self._simulator.observations(server.plan.view.observe(server.schema, server.state.view)))
        self._round_began += time.perf_counter() - began

    def _evaluator(self) -> Evaluator:
        server, data = self._simulator.server, self._experiment.data
        return Evaluator(self._engine, server, self._store, data, self._settings.eval_batch_size)

    def _calibration(self, evaluator: Evaluator) -> dict[str, Any]:
        miss_rate = self._settings.conformal
        return (
            {} if miss_rate is None else {"conformal": calibrate(evaluator, miss_rate, self._settings.seed)}
        )

    def _record(self, records: list[Record]) -> None:
        records = records + [self._notice(message) for message in self._engine.notices]
        self._engine.notices.clear()
        for record in records:
            if record["event"] == "round":
                now = time.perf_counter()
                record["wall_seconds"], self._round_began = now - self._round_began, now
                self._ledger.note_round(record["wall_seconds"], first=record["round"] == self._first_round)
            elif record["event"] == "task":
                self._ledger.note_task(record)
                self._warn_once(record)
            elif record["event"] == "observation" and record["name"] in self._stages:
                self._ledger.stages[record["name"]] = record["values"]
        if records:
            self._log.write(records)
        for record in records:
            self._show(record)

    def _warn_once(self, task: Record) -> None:
        if task["status"] in (Status.REJECTED, Status.FAILED) and task["status"] not in self._warned:
            self._warned.add(task["status"])
            what = "sent a reply that was rejected" if task["status"] == Status.REJECTED else "failed"
            self._show(self._notice(f"{task['name']} {what}: {task['reason']}. The log lists any others."))

    def _notice(self, message: str) -> Record:
        return {"event": "notice", "time": self._simulator.now, "message": message}

    def _opening(self) -> Record:
        data, server = self._experiment.data, self._simulator.server
        counts = data.label_counts(_LISTED_CLIENTS)
        return {
            "event": "start",
            "format": log.FORMAT,
            "clock": "simulated",
            "algorithm": self._settings.algorithm,
            "model": self._settings.model,
            "parameters": server.schema.parameters,
            "clients": data.clients,
            "names": [data.name(client) for client in range(min(data.clients, _LISTED_CLIENTS))],
            "examples": data.sizes[:_LISTED_CLIENTS].tolist(),
            "classes": data.classes,
            "label_counts": None if counts is None else counts.tolist(),
        }

    def _checkpoint_gap(self) -> float:
        if self._settings.checkpoint_seconds is not None:
            return self._settings.checkpoint_seconds
        return max(_LEAST_CHECKPOINT_GAP, _WORK_PER_CHECKPOINT * self._checkpoint_cost)

    def _checkpoint(self) -> None:
        began = time.perf_counter()
        self._ledger.wall_seconds = began - self._began
        saved = {
            "simulator": self._simulator.snapshot(),
            "ledger": vars(self._ledger),
            "clients": self._store.flush(),
            "log_length": self._log.sync(),
        }
        save_tree(self._folder.checkpoint, saved)
        self._store.checkpointed()
        self._durable_version = self._simulator.server.version
        self._checkpointed = time.perf_counter()
        self._checkpoint_cost = self._checkpointed - began
        self._ledger.checkpoint_seconds += self._checkpoint_cost

"""Puts a run together. Nothing is written until its settings, data and model have all been checked."""

import os
import re
import time
from contextlib import ExitStack, closing
from pathlib import Path

from covey.api.experiment import Experiment, prepare_experiment
from covey.api.progress import Display
from covey.api.request import Request
from covey.api.result import Result
from covey.api.session import Session
from covey.core.aids import Aids
from covey.core.batches import prepare
from covey.core.schema import Role
from covey.core.server import Server
from covey.errors import require
from covey.runs.configuration import to_toml
from covey.runs.files import write_atomically
from covey.runs.folder import RunFolder, secret_of
from covey.runs.identity import Identity, described, original_weights, outline
from covey.runs.store import ClientStore
from covey.runs.trees import load_tree, save_tree
from covey.simulation.blocks import block_size
from covey.simulation.costs import typical_costs
from covey.simulation.engines.base import Engine
from covey.simulation.engines.inline import InlineEngine
from covey.simulation.engines.processes import ProcessEngine
from covey.simulation.simulator import Simulator
from covey.simulation.workshop import Setup


def launch(request: Request, folder: RunFolder | None, resuming: bool, progress: bool) -> Result:
    began = time.perf_counter()
    with ExitStack() as stack:
        if folder and resuming:
            stack.enter_context(folder.locked())
        elif folder:
            folder.require_unused()
        experiment = prepare_experiment(request)
        settings, data, plan = experiment.settings, experiment.data, experiment.plan
        engine = stack.enter_context(closing(_engine(experiment)))

        # Imported only now, so that mistakes are reported at once and the workers import it meanwhile.
        from covey.learners.torch.source import ModelSource
        from covey.learners.torch.survey import check_devices, probe, survey

        check_devices(settings.device)
        batch = experiment.trial_batch()
        view = plan.view
        fresh = bool(settings.mask_from) and settings.restart == "fresh"
        source = ModelSource(experiment.model, data.input_shape, data.outputs, settings.seed + fresh)
        model, weights = survey(
            source, batch, plan.local, view.cuts_channels, view.replaces_kernels, view.shrinks
        )
        if settings.mask_from and not fresh:
            weights = original_weights(
                RunFolder.existing(Path(settings.mask_from)), plan.schema_for(model.schema)
            )
        trial = prepare(batch[0], plan.local)
        schema, prints = plan.schema_for(model.schema), (data.fingerprint(), experiment.fleet.fingerprint())
        if folder and resuming and (folder.start.exists() or folder.checkpoint.exists()):
            identity = Identity(**load_tree(folder.start))
            identity.require_same_inputs(settings, *prints, plan, schema)
            identity.require_same_outputs(probe(model, identity.weights, trial), schema)
        else:
            outputs = probe(model, weights, trial)
            identity = Identity(settings.flat(), *prints, outline(plan), described(schema), weights, outputs)

        blocks = block_size(plan, schema, data.sizes)
        memory = experiment.fleet.memory_bytes(data.clients)
        flow = model.flow if model.feeding.input_dtype.is_floating_point else None
        aids = Aids(typical_costs(plan, schema, experiment.fleet, data.sizes), flow)
        secret = secret_of(folder) if plan.privacy else None
        server = Server(
            plan, schema, identity.weights, data.sizes, settings.seed, blocks, memory, aids, secret
        )
        notices = [*data.notices, *model.notices, *plan.view.notices(schema, plan.local, memory)]
        if experiment.faults:
            notices.append(f"{len(experiment.faults):,} of the clients are faulty ({settings.fault}).")
        saved = load_tree(folder.checkpoint) if folder and folder.checkpoint.exists() else {}
        done = saved["simulator"]["server"]["rounds"] if saved else 0
        require(done <= (settings.rounds or done), f"The run has already done {done} rounds. Raise --rounds.")
        frozen = {name: identity.weights[name] for name in schema.names(Role.FROZEN)}
        engine.start(Setup(server.intake, model, frozen, data, experiment.faults))

        folder = folder or RunFolder.unnamed(
            settings.algorithm if re.fullmatch(r"[\w+-]+", settings.algorithm) else "run"
        )
        if not resuming:
            folder.create()
            stack.enter_context(folder.locked())
            folder.require_unused()
        write_atomically(folder.config, to_toml(settings).encode())
        if secret:
            write_atomically(folder.key, secret.key, secret=True)
        if not folder.start.exists():
            save_tree(folder.start, vars(identity))

        display = stack.enter_context(Display(settings)) if progress else None
        if display:
            display.say(_headline(experiment, schema.parameters, resuming))
        store = ClientStore(folder.clients, schema, (settings.state_memory_mb or 0) * 1e6)
        simulator = Simulator(server, engine, store, experiment.fleet, settings.server_gflops, data.name)
        show = display.show if display else lambda record: None
        summary = Session(experiment, folder, simulator, engine, store, show, began, saved).run(notices)
    return Result(folder.path, summary, model.build)


def _engine(experiment: Experiment) -> Engine:
    settings, devices = experiment.settings, list(experiment.settings.device)
    if settings.engine == "inline":
        return InlineEngine(devices[0])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    at_once = experiment.plan.schedule.openings(0, 0)
    workers = settings.workers or (min(cores, at_once) if devices == ["cpu"] else len(devices))
    return ProcessEngine(workers, devices, preload="covey.learners.torch.learner")


def _headline(experiment: Experiment, parameters: int, resuming: bool) -> str:
    settings, data = experiment.settings, experiment.data
    model, source, fleet = (Path(text or "").name for text in (settings.model, settings.data, settings.fleet))
    return (
        f"{'Resuming' if resuming else 'Running'} {settings.algorithm} with {model} "
        f"({parameters:,} parameters) on {source}: {data.sizes.sum():,} examples, "
        f"{data.clients:,} clients ({data.partition}), {fleet} fleet."
    )

"""Puts a site together: its data, its own code, and its consent."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from covey.algorithms import Recipe
from covey.api.experiment import model_of
from covey.core.local import OwnLoss
from covey.core.plan import Plan
from covey.data import Dataset, load, objects, sources
from covey.data.assembly import assemble
from covey.data.files import is_table
from covey.data.options import Options
from covey.data.preparation import Preparation
from covey.data.raw import RawData
from covey.errors import InputError, require
from covey.learners.frameworks import Framework, Hosting
from covey.network import site_data
from covey.network.agreement import CLASS_NAMES, READY_MADE, accept, disclosure
from covey.network.description import agrees, frozen_digest, require_same_model, schema_of
from covey.network.protocol import Description, Profile, Terms
from covey.network.site_folder import SiteFolder
from covey.network.workbench import Workbench
from covey.runs.files import write_atomically
from covey.runs.folder import MODEL_SETTINGS
from covey.runs.settings import ELSEWHERE, PYTHON_OBJECT, Settings


@dataclass(frozen=True)
class SiteResult:
    """`accuracy` and `loss` are the final model's on the site's held-out data, or None without any."""

    path: Path
    accuracy: float | None
    loss: float | None
    _load: Callable[[], Any] = field(repr=False)

    @cached_property
    def model(self) -> Any:
        """A new module with the final weights."""
        return self._load()


@dataclass
class Premises:
    """All that the site's owner has given."""

    folder: SiteFolder
    data: Any
    test: Any
    label: str | None
    ignore: tuple[str, ...]
    model: Any
    algorithm: Recipe | Plan | None
    loss: OwnLoss | None
    samples: str | None
    share: Collection[str]
    framework: Framework
    names: Mapping[str, str]
    device: str
    memory_mb: float | None
    say: Callable[[str], None]
    _dataset: tuple[Options, Dataset] | None = None
    _shown: set[str] | None = None
    _bench: tuple[Description, Workbench] | None = None

    def dataset(self, options: Options) -> Dataset:
        if self._dataset is None or self._dataset[0] != options:
            self._dataset = options, assemble(raw := self._read(options), _applicable(options, raw))
        return self._dataset[1]

    def check_data(self) -> None:
        """Before any wait for a server, which alone knows how labels, tables and images are to be read."""
        if isinstance(self.data, str | os.PathLike) and is_table(Path(self.data).expanduser()):
            sources.own_path(os.fspath(self.data))
            return
        options = Options(self.label)
        raw = self._read(options)
        if any(part.sheet or part.images for part in raw.parts):
            return
        try:
            self._dataset = options, assemble(raw, options)
        except InputError as error:
            try:
                assemble(raw, replace(options, regression=True))
            except InputError:
                raise error from None

    def profile(self, terms: Terms) -> Profile:
        settings, _ = self._agreed(terms)
        dataset = self.dataset(self._options(settings, self._bench[0].problem if self._bench else None))
        train = site_data.split(dataset, settings.holdout, settings.seed)[0]
        problem = site_data.problem_of(dataset)
        if terms.knows_classes and problem.classes:
            problem = problem.with_classes(site_data.numbered(problem.outputs))
        return Profile(
            instance=self.folder.instance,
            examples=len(train),
            problem=problem if terms.asks_problem and not dataset.tables else None,
            summary=site_data.summary_of(dataset, train) if terms.asks_problem and dataset.tables else None,
            moments=site_data.measured(train) if settings.normalize and not dataset.tables else None,
            framework=self.framework.name,
            device=self.device,
            memory_mb=self.memory_mb,
        )

    def workbench(self, description: Description) -> Workbench:
        if self._bench is None or self._bench[0].encoded() != description.encoded():
            self._bench = description, self._prepared(description)
        return self._bench[1]

    def final_model(self) -> Any:
        assert self._bench is not None
        return self._bench[1].model.load(self.folder.run.model)

    def _read(self, options: Options) -> RawData:
        if isinstance(self.data, str | os.PathLike):
            require(self.test is None, "`test` goes with arrays. Put a test file beside the training file.")
            raw = sources.read(os.fspath(self.data), options)
        else:
            raw = objects.read(self.data, self.test, options)
        require(not raw.clients, "The data holds several clients'. Give one site's file, folder or arrays.")
        return raw

    def _options(self, settings: Settings, problem: Preparation | None = None) -> Options:
        """The server's label is only a table's. A site's own label and ignored columns come on top."""
        options = replace(settings.reading, label=self.label, ignore=(*settings.ignore, *self.ignore))
        if settings.label:
            options = replace(options, usual_labels=(settings.label,))
        from_files = self._dataset and self._dataset[1].resized
        if from_files and problem and problem.dtype == np.uint8 and len(problem.input_shape) == 3:
            channels, *size = problem.input_shape
            options = replace(options, image_size=tuple(size), image_channels=1 if channels == 1 else 3)
        return options

    def _agreed(self, terms: Terms) -> tuple[Settings, Plan]:
        settings, plan = accept(terms, self.algorithm, self.loss)
        require(
            settings.model != ELSEWHERE or self.model is not None,
            "The server trains a model of its own, and cannot send code. Get it from the operator, and "
            "name it with --model file.py:factory.",
        )
        built_in = self.model is None or (isinstance(self.model, str) and ":" not in self.model)
        self.framework.require_support(plan, built_in)
        own = self.dataset(self._options(settings)) if terms.asks_problem or settings.normalize else None
        tabular = bool(own and own.tables)
        naming = not (terms.knows_classes or tabular) and own is not None and site_data.has_named_classes(own)
        usual, special = disclosure(plan, naming, tabular, settings.normalize and not tabular)
        if self._shown is None or not {*usual, *special.values()} <= self._shown:
            self._shown = {*usual, *special.values()}
            for line in (
                f"Under {settings.algorithm}, this site will send:",
                *(f"  - {what}" for what in (*usual, *special.values())),
            ):
                self.say(line)
        for name, what in special.items():
            other = " Or ask the operator to set classes." if name == CLASS_NAMES else ""
            require(
                name in self.share,
                f"Nothing was sent. The plan needs {what}. To agree, add --share {name}.{other}",
            )
        return settings, plan

    def _prepared(self, description: Description) -> Workbench:
        (settings, plan), problem = self._agreed(description.terms), description.problem
        require(
            self.samples or settings.synthetic != READY_MADE,
            "The plan shares ready-made samples. Give --samples PATH.",
        )
        samples = load(self.samples, label=self.label) if self.samples else None
        dataset = site_data.prepared(self.dataset(self._options(settings, problem)), problem)
        for notice in dataset.notices:
            self.say(notice)
        data = site_data.client_data(dataset, samples, problem, settings.holdout, settings.seed)
        own = self.model
        if isinstance(own, str):
            own = model_of(_naming(settings, own), None, problem.input_shape, problem.outputs)[1]
        elif own is None:
            own = model_of(settings, None, problem.input_shape, problem.outputs)[1]
        batch, schema = data.train.take(np.arange(4) % len(data.train)), schema_of(description)
        fits = partial(agrees, description=description)
        model = self.framework.host(
            Hosting(own, schema, problem.outputs, batch, plan, settings.seed, self.device, fits, self.names)
        )
        require_same_model(model, description)
        frozen = {} if plan.send_frozen else model.frozen()
        require(
            frozen_digest(frozen) == description.frozen,
            "The model's frozen tensors differ from the server's, which are not sent. Load the same "
            "pretrained weights, or ask the operator to set send_frozen=true.",
        )
        self._keep_for_predicting(settings, plan, problem)
        return Workbench(
            plan,
            plan.schema_for(schema),
            model,
            self.device,
            data,
            self.folder,
            settings.eval_batch_size,
            frozen,
        )

    def _keep_for_predicting(self, settings: Settings, plan: Plan, problem: Preparation) -> None:
        folder, own = self.folder.run, settings.model if self.model is None else self.model
        usable = isinstance(own, str) and (":" not in own or self.framework.name == "torch")
        values = {name: getattr(settings, name) for name in MODEL_SETTINGS}
        values["model"] = own if usable else PYTHON_OBJECT
        text = tomli_w.dumps({name: value for name, value in values.items() if value is not None})
        write_atomically(folder.model_settings, text.encode())
        folder.write_preparation(problem.model_copy(update={"mean": plan.local.mean, "std": plan.local.std}))


def _applicable(options: Options, raw: RawData) -> Options:
    """The server's settings cover every kind of data, and a site has one."""
    if not any(part.images for part in raw.parts):
        options = replace(options, image_size=())
    return options if any(part.sheet for part in raw.parts) else replace(options, ignore=(), categorical=())


def _naming(settings: Settings, model: str) -> Settings:
    # The server's norm and stem describe its built-in model, and are no settings of the site's own code.
    return settings.model_copy(
        update={"model": model} | ({"norm": None, "stem": None} if ":" in model else {})
    )

"""The parts that plans are made of."""

from covey.core.rates import Cosine, HalfLife, Milestones
from covey.core.slots.codec import Raw
from covey.core.slots.merge import Mean
from covey.core.slots.optimizer import Sgd
from covey.core.slots.view import Full
from covey.parts.merges import Hinge, Mix, Polynomial
from covey.parts.optimizers import Adagrad, Adam, Momentum, Yogi
from covey.parts.rules import Proximal
from covey.parts.schedules import Buffered, Rounds

__all__ = [
    "Adagrad",
    "Adam",
    "Buffered",
    "Cosine",
    "Full",
    "HalfLife",
    "Hinge",
    "Mean",
    "Milestones",
    "Mix",
    "Momentum",
    "Polynomial",
    "Proximal",
    "Raw",
    "Rounds",
    "Sgd",
    "Yogi",
]

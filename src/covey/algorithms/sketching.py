"""Algorithms in which clients hold sketches of the weights."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Named, Rounds, Sgd, Sketch, TopKMomentum
from covey.parts.sketch import Scale, Sharing


def comfetch(
    local: Local,
    *,
    per_round: int,
    kept: tuple[float, ...] = (0.5,),
    sketch: Sharing = "shared",
    redraw: int = 0,
    sketches: int = 1,
    sketch_layers: tuple[str, ...] = (),
    sketch_scale: Scale = "auto",
    server_momentum: float = 0.0,
    server_topk: float = 1.0,
) -> Plan:
    """Clients receive, train and return count sketches of the weights (Rabbani et al., 2021)."""
    view = Sketch(
        kept, sketch, redraw, sketches, Named(sketch_layers) if sketch_layers else None, sketch_scale
    )
    plain = not server_momentum and server_topk == 1
    optimizer = Sgd() if plain else TopKMomentum(momentum=server_momentum, fraction=server_topk)
    return Plan(Rounds(per_round), local, view=view, optimizer=optimizer)

"""Local work that differs from the plan's for some clients."""

from dataclasses import dataclass, replace

from covey.core.local import Local


@dataclass(frozen=True)
class Workload:
    """0 leaves a value as the plan has it. The plan's schedule still scales the rate."""

    batch_size: int = 0
    local_epochs: int = 0
    local_steps: int = 0
    lr: float = 0.0


def adjusted(local: Local, batch_size: int, epochs: int, steps: int) -> Local:
    if not (batch_size or epochs or steps):
        return local
    work = {"epochs": epochs or 1, "steps": steps or None} if epochs or steps else {}
    return replace(local, batch_size=batch_size or local.batch_size, **work)  # type: ignore[arg-type]

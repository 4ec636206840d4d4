"""Parts as they are written in settings: a name, and then its values after colons."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from covey import parts
from covey.core.slots.codec import Codec
from covey.core.slots.layers import Layers
from covey.core.slots.merge import Staleness
from covey.errors import InputError, require, unknown
from covey.simulation.faults import Fault, FlippedLabels, RandomChange, ScaledChange

Table = Mapping[str, Callable[..., Any]]

_CHOICES: Table = {
    "random": parts.Random,
    "ranked": parts.Ranked,
    "prefix": parts.Prefix,
    "rolling": parts.Rolling,
}


def _channels(choice: str = "random") -> parts.Channels:
    if choice not in _CHOICES:
        raise unknown("choice of channels", str(choice), _CHOICES)
    return parts.Channels(_CHOICES[choice]())


def _quantised(bits: int, block: float = parts.Quantised.block) -> Codec:
    require(block == int(block), f"A block is a whole number of values, not {block}.")
    return parts.Quantised(bits, int(block))


CODECS: Table = {
    "raw": parts.Raw,
    "float16": parts.Half,
    "bfloat16": parts.BFloat16,
    "8bit": partial(_quantised, 8),
    "4bit": partial(_quantised, 4),
    "topk": lambda fraction=parts.TopK.fraction: parts.TopK(fraction),
}
TABLES: Mapping[str, Table] = {
    "view": {
        "full": parts.Full,
        "channels": _channels,
        "mask": lambda density=0.5: parts.Mask(parts.Static("magnitude", density)),
        "sketch": lambda kept=0.5: parts.Sketch(float(kept)),
    },
    "merge": {
        "mean": lambda: parts.Mean(),
        "mix": lambda alpha=parts.Mix.alpha: parts.Mix(alpha),
        "normalised": lambda: parts.Normalised(),
        "median": parts.Median,
        "trimmed-mean": parts.TrimmedMean,
        "krum": lambda faulty=parts.Krum.faulty: parts.Krum(faulty),
        "multi-krum": lambda faulty=parts.Krum.faulty: parts.Krum(faulty, multi=True),
        "norm-bound": parts.NormBound,
    },
    "server_optimizer": {
        "sgd": lambda: parts.Sgd(),
        "momentum": lambda momentum=0.7: parts.Momentum(momentum=momentum),
        "adam": lambda: parts.Adam(),
        "yogi": lambda: parts.Yogi(),
        "adagrad": lambda: parts.Adagrad(),
        "topk": lambda fraction=0.1, momentum=0.0: parts.TopKMomentum(momentum=momentum, fraction=fraction),
    },
    "staleness": {"constant": Staleness, "polynomial": parts.Polynomial, "hinge": parts.Hinge},
    "fault": {
        "flip-labels": FlippedLabels,
        "scaled": lambda factor=ScaledChange.factor: ScaledChange(float(factor)),
        "random": lambda deviation=RandomChange.deviation: RandomChange(float(deviation)),
    },
    "uplink": CODECS,
    "downlink": CODECS,
}
_EXAMPLES = {
    "view": "channels:rolling, mask:0.2 or sketch:0.5",
    "merge": "median, trimmed-mean:0.2 or norm-bound:1.5",
    "server_optimizer": "adam, momentum:0.9 or topk:0.1",
    "staleness": "constant, polynomial:0.5 or hinge:10:4",
    "fault": "flip-labels, scaled:-10 or random:1",
} | dict.fromkeys(("uplink", "downlink"), "8bit, topk:0.05 or topk:0.05+4bit")


def part(setting: str, spec: str) -> Any:
    kind, *values = (word.strip() for word in spec.lower().replace(",", ":").split(":"))
    known = {_letters(name): build for name, build in TABLES[setting].items()}
    if _letters(kind) not in known:
        raise unknown(setting, kind, TABLES[setting])
    try:
        return known[_letters(kind)](*map(_value, values))
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{setting} cannot be {spec!r}. Write it like {_EXAMPLES[setting]}.") from None


def codec(setting: str, spec: str) -> Codec:
    first, *others = (part(setting, piece) for piece in spec.split("+"))
    require(
        not others or (isinstance(first, parts.TopK) and len(others) == 1),
        f"{setting} cannot be {spec!r}. Only top-k takes a second codec, as in topk:0.05+8bit.",
    )
    found: Codec = parts.TopK(first.fraction, others[0]) if others else first
    return found


def fault(spec: str) -> Fault:
    found: Fault = part("fault", spec)
    return found


def local_layers(names: tuple[str, ...]) -> Layers:
    roles = {"norms": parts.Norms(), "last": parts.Last(1)}
    return roles.get(",".join(names).lower()) or parts.Named(names)


def spelled_staleness(staleness: Staleness | None) -> str | None:
    for name, kind in TABLES["staleness"].items():
        if type(staleness) is kind:
            return ":".join([name, *(repr(float(value)) for value in vars(staleness).values())])
    return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name))


def _value(word: str) -> float | str:
    if word.isalpha():
        return word
    return round(float(word[:-1]) / 100, 15) if word.endswith("%") else float(word)

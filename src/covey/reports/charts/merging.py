"""What went into the model: how stale the replies were, whose they were, and which channels they held."""

from covey.reports.figure import Chart, Figure, axis, categories, colour, heat_scale
from covey.reports.history import History

MAX_BARS = 120
MAX_LAYERS = 60
BANDS = 32


def staleness(history: History) -> Chart | None:
    counts = history.staleness
    if not any(counts):
        return None
    steps = sorted(counts)
    bars = {
        "type": "bar",
        "x": steps,
        "y": [counts[step] for step in steps],
        "marker": {"color": colour("blue")},
        "hovertemplate": "%{y:,} replies were %{x} steps old<extra></extra>",
    }
    mean = sum(step * count for step, count in counts.items()) / counts.total()
    layout = {"xaxis": axis("Server steps since the download"), "yaxis": axis("Replies"), "showlegend": False}
    caption = f"How old accepted replies were: {mean:.1f} steps on average, and {steps[-1]:,} at most."
    return Chart("Staleness", caption, {"": Figure([bars], layout)})


def merge_shares(history: History) -> Chart | None:
    merges = history.merges
    if not merges:
        return None
    names = history.start.get("names") or []
    clients = sorted(merges.keys() | range(len(names)), key=lambda client: (-merges[client], client))
    shown = clients if len(clients) <= MAX_BARS else clients[: MAX_BARS // 2] + clients[-MAX_BARS // 2 :]
    total = history.staleness.total()
    bars = {
        "type": "bar",
        "x": categories(names[client] if client < len(names) else client for client in shown),
        "y": [round(merges[client] / total, 6) for client in shown],
        "marker": {"color": colour("blue")},
        "hovertemplate": "<b>%{x}</b><br>%{y:.2%} of the merges<extra></extra>",
    }
    layout = {
        "xaxis": {"type": "category", "nticks": 12},
        "yaxis": {"tickformat": ".1~%"},
        "showlegend": False,
    }
    note = (
        f"Showing the {MAX_BARS} most and least frequent of {len(clients):,}." if shown is not clients else ""
    )
    caption = "Each client's share of the accepted replies. The model leans toward those that reply most."
    return Chart("Share of merges", caption, {"": Figure([bars], layout, note)})


def trained_channels(history: History) -> Chart | None:
    observed = history.observations["channels"].items()
    if not observed:
        return None
    layers = dict(list(observed[-1].values.items())[:MAX_LAYERS])
    shares = {
        "type": "heatmap",
        "y": categories(layers),
        "x": [(band + 0.5) / BANDS for band in range(BANDS)],
        "z": [[bands[band * len(bands) // BANDS] for band in range(BANDS)] for bands in layers.values()],
        "zmin": 0,
        "zmax": 1,
        "ygap": 2,
        "colorscale": heat_scale(),
        "colorbar": {"tickformat": ".0%", "thickness": 8, "outlinewidth": 0},
        "hovertemplate": "<b>%{y}</b><br>in %{z:.1%} of the merges<extra></extra>",
    }
    layout = {
        "height": 110 + 24 * max(len(layers), 4),
        "xaxis": axis("From the layer's first channel to its last", tickformat=".0%", showgrid=False),
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
    }
    note = f"Showing the first {MAX_LAYERS} layers." if len(observed[-1].values) > MAX_LAYERS else ""
    caption = "The share of merged replies that held each cut layer's channels."
    return Chart("Channels trained", caption, {"": Figure([shares], layout, note)}, wide=True)

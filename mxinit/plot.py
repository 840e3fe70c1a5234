"""Figures of traces, diagnoses and reports. Each function returns a matplotlib Figure."""

from __future__ import annotations

import io
import math
import zlib
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np

from .comparing.comparison import Candidate, Comparison
from .errors import MxinitError, choice
from .recording.trace import LayerStats, Trace
from .training.trials import Trial

__all__ = ["comparison", "depth", "histograms", "report", "training"]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9")
_USUAL_COLORS = {
    "as it is": "#000000",
    **dict(zip(("suggest", "Xavier", "Kaiming", "LSUV"), COLORS)),
}
_OTHER_COLORS = (*COLORS[4:], "#882255", "#999933", "#332288", "#888888", "#44AA99")
_STATISTICS = ("signal", "std", "mean", "dead", "saturated", "grad_std")
_MAX_PANELS = 12  # histograms that get a panel each
_MAX_NAMES = 20  # layer names along an axis
_MAX_LINES = 4  # layers that are named in the legend of a deep net


class Figure(matplotlib.figure.Figure):
    """A Figure that needs no pyplot and no screen, and still shows in a notebook."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(rows: int, columns: int, size: tuple[float, float], **shared: Any) -> Any:
    """An empty figure in the house style, and its axes as a 2-D array."""
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(color=COLORS)
    return figure, axes


def depth(*results: Any, labels: Sequence[str] | None = None) -> Figure:
    """Signal and gradient along the main path, a line for each Trace or Diagnosis.

    Give two to see a net before and after a fix. Values of zero and NaN leave gaps.
    """
    paths = [_main_path(_trace(result)) for result in results]
    if not paths or (labels is not None and len(labels) != len(paths)):
        raise MxinitError("pass at least one Trace or Diagnosis, and as many labels, if any")
    figure, ((forward, backward),) = new_figure(1, 2, (10, 4.4))
    names = [layer.name for layer in max(paths, key=len)]
    ticks = range(0, len(names), math.ceil(len(names) / _MAX_NAMES))
    short = [_literal(_short(names[i], 26)) for i in ticks]
    for ax, statistic, title in (
        (forward, "signal", "Forward: signal (std across samples)"),
        (backward, "grad_std", "Backward: std of the gradient"),
    ):
        for path in paths:
            values = _positive([getattr(layer, statistic) for layer in path])
            ax.plot(values, ".-", linewidth=1, markersize=4)
        ax.set_title(title)
        ax.set_xticks(ticks, short, rotation=60, ha="right", rotation_mode="anchor", fontsize=7)
        _log_scale(ax, [line.get_ydata() for line in ax.lines])
    if labels or len(paths) == 2:
        _legend(forward, forward.lines, labels or ("before", "after"))
    return figure


def _main_path(trace: Trace) -> list[LayerStats]:
    """The layers of the longest path, after those of a path that joins it, such as an encoder.

    The layers that feed a norm layer are left out, as their scale means nothing.
    """
    path = [trace[name] for name in (*trace.side_path, *max(trace.paths, key=len, default=()))]
    return [layer for layer in path if not layer.feeds_norm] or list(trace.layers)


def histograms(result: Any, kind: str | None = None) -> Figure:
    """The distribution of each layer's values, or of the layers of one `kind`, such as "relu".

    Up to 12 layers get a panel each. More become the columns of one picture, each stretched
    over its own range, above a plot of that range.
    """
    layers = _trace(result).layers
    if kind is not None:
        kind = choice("kind", kind, dict.fromkeys(layer.kind for layer in layers))
        layers = tuple(layer for layer in layers if layer.kind == kind)
    if len(layers) > _MAX_PANELS:
        return _histogram_columns(layers)
    columns = min(len(layers), 4)
    rows = math.ceil(len(layers) / columns)
    figure, axes = new_figure(rows, columns, (2.6 * columns, 2.1 * rows))
    for ax, layer in zip(axes.flat, layers):
        draw_histogram(ax, layer)
        ax.set_title(_literal(layer.name), fontsize=9)
    for ax in axes[:, 0]:
        ax.set_ylabel("share of values")
    for ax in axes.flat[len(layers) :]:
        ax.remove()
    return figure


def draw_histogram(ax: Any, layer: LayerStats, color: str = COLORS[1]) -> None:
    """One layer's histogram, as shares of all its values."""
    ax.stairs(_shares(layer), layer.histogram.edges, fill=True, color=color)


def _histogram_columns(layers: Sequence[LayerStats]) -> Figure:
    # Kinds alternate, and so would the columns: each kind gets its own picture.
    kinds = list(dict.fromkeys(layer.kind for layer in layers))
    figure, axes = new_figure(len(kinds) + 1, 1, (10, 1.7 * len(kinds) + 2.2), sharex=True)
    for ax, kind in zip(axes[:, 0], kinds):
        places = [i + 1 for i, layer in enumerate(layers) if layer.kind == kind]
        chosen = [layers[place - 1] for place in places]
        middles = [(a + b) / 2 for a, b in zip(places, places[1:])]
        shares = np.sqrt([_shares(layer) for layer in chosen]).T
        mesh = ax.pcolormesh(
            [places[0] - 0.5, *middles, places[-1] + 0.5],
            np.linspace(0, 1, len(shares) + 1),
            shares,
            cmap="Blues",
            vmin=0,
            vmax=0.6,
        )
        ax.set_yticks([0, 1], ["min", "max"])
        ax.set_ylabel(kind)
        axes[-1, 0].plot(places, _positive([_width(layer) for layer in chosen]), ".", label=kind)
    colorbar = figure.colorbar(mesh, ax=axes[:-1, 0], label="share of values", extend="max")
    colorbar.set_ticks([0, 0.1, 0.1**0.5, 0.3**0.5], labels=["0", "1%", "10%", "30%"])
    axes[-1, 0].set(xlabel="layers and activations, in call order", ylabel="max - min")
    _log_scale(axes[-1, 0], [line.get_ydata() for line in axes[-1, 0].lines])
    axes[-1, 0].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def training(recorded: Any, statistics: Sequence[str] = ("signal", "grad_std", "dead")) -> Figure:
    """The loss and each layer's statistics over the steps of a watch, a recorder or its traces.

    Of more than six layers, those that end furthest from the rest are named.
    """
    traces = list(getattr(recorded, "traces", recorded))
    if not traces:
        raise MxinitError("nothing was recorded: no batch has been observed")
    tables = [_layers_by_name(trace) for trace in traces]
    names = list(dict.fromkeys(name for table in tables for name in table))
    steps = [i if trace.step is None else trace.step for i, trace in enumerate(traces)]
    statistics = [statistics] if isinstance(statistics, str) else statistics
    loss_steps, losses = getattr(recorded, "losses", (steps, [trace.loss for trace in traces]))
    has_loss = any(loss is not None for loss in losses)
    count = len(statistics) + 1 if has_loss else len(statistics)
    figure, (axes,) = new_figure(1, count, (3.4 * count + 0.4, 4.4))
    if has_loss:
        _draw_loss(axes[0], loss_steps, np.array(losses, dtype=float))
        axes = axes[1:]
    for ax, statistic in zip(axes, statistics):
        statistic = choice("statistic", statistic, _STATISTICS)
        _draw_layers(ax, statistic, steps, names, _over_time(tables, names, statistic))
    return figure


def _layers_by_name(trace: Trace) -> dict[str, LayerStats]:
    """The trace's layers. An unrolled cell is represented by its last step."""
    return {name: rows[-1] for name, rows in trace.folded().items()}


def _over_time(tables: list[dict[str, LayerStats]], names: list[str], statistic: str) -> np.ndarray:
    """One statistic, with a row for each layer and a column for each trace. Gaps are NaN."""
    rows = [[getattr(table.get(name), statistic, None) for table in tables] for name in names]
    return np.array(rows, dtype=float)


def _draw_loss(ax: Any, steps: list[int], losses: np.ndarray) -> None:
    finite = np.where(np.isfinite(losses), losses, np.nan)
    ax.plot(steps, finite, ".-", markersize=1, linewidth=0.7, color="0.75")
    ax.plot(steps, _smoothed(finite), color="0.1")
    ax.set(title="loss", xlabel="step")
    _fit_scale(ax, losses)


def _draw_layers(ax: Any, statistic: str, steps: list[int], names: list[str], table: Any) -> None:
    is_scale = statistic in ("signal", "std", "grad_std")
    lines = ax.plot(steps, (_positive(table) if is_scale else table).T, color="0.8", linewidth=0.7)
    measured = np.flatnonzero(~np.isnan(table).all(axis=1))
    ends = np.log10(np.maximum(table[measured, -1], 1e-12)) if is_scale else table[measured, -1]
    middle = np.median(ends[np.isfinite(ends)]) if np.isfinite(ends).any() else 0
    distance = np.nan_to_num(abs(ends - middle), nan=np.inf)
    furthest = np.argsort(-distance, kind="stable")[: min(_MAX_LINES, np.count_nonzero(distance))]
    named = measured if len(measured) <= len(COLORS) else measured[np.sort(furthest)]
    for place, color in zip(named, COLORS):
        lines[place].set(color=color, linewidth=1.4, marker=".", markersize=3, zorder=3)
    ax.set(title=statistic, xlabel="step")
    if is_scale:
        _log_scale(ax, [line.get_ydata() for line in lines])
    elif statistic != "mean":
        ax.set_ylim(-0.03, 1.03)
    below = {"loc": "upper left", "bbox_to_anchor": (0, -0.16), "fontsize": 8}
    _legend(ax, [lines[i] for i in named], [_short(names[i], 40) for i in named], **below)


def comparison(result: Any) -> Figure:
    """Each initializer's smoothed loss at its best learning rate, and its loss by learning rate.

    The learning rates are compared after the steps of the first round, which all of them took. A
    run that has blown up by then is a cross at the top.
    """
    if not isinstance(result, Comparison):
        raise MxinitError(f"expected a Comparison, not {type(result).__name__}")
    figure, ((by_step, by_rate),) = new_figure(1, 2, (10, 4.4))
    rows = [row for row in result.rows if row.curves]
    colors = _colors_of([row.name for row in rows])
    steps = min(result.measures, default=1)
    labels = []
    drawn = [np.empty(0)]
    for place, row in enumerate(rows):
        color = colors[row.name]
        is_second = any(other.name == row.name for other in rows[:place])
        label, losses = _best_curve(row)
        labels.append(label)
        by_step.plot(_smoothed(losses), "--" if is_second else "-", color=color)
        if not is_second:
            drawn.append(_draw_rates(by_rate, row.curves, steps, color, 0.98 - 0.03 * place))
    by_step.set(title="Smoothed training loss at the best learning rate", xlabel="step")
    is_script = any(row.rate_factor for row in rows)
    rate_name = "factor on the script's learning rate" if is_script else "learning rate"
    by_rate.set(title=f"Loss after {steps} steps (× blew up)", xlabel=rate_name, xscale="log")
    _fit_scale(by_step, np.concatenate([[], *(line.get_ydata() for line in by_step.lines)]))
    _fit_scale(by_rate, np.concatenate(drawn))
    _legend(by_step, by_step.lines, labels, loc="upper left", bbox_to_anchor=(0, -0.16), ncols=3)
    return figure


def _best_curve(row: Candidate) -> tuple[str, Sequence[float]]:
    """A candidate's label in the legend, and its losses at its best learning rate."""
    rate = row.rate or row.rate_factor
    label = f"{row.name}, {rate:g}" if rate else row.name
    fallback = next(iter(row.curves.values())) if row.steps else (np.nan,)
    return label, row.curves.get(rate or 0, fallback)


def _draw_rates(
    ax: Any, curves: dict[float, Any], steps: int, color: str, top: float
) -> np.ndarray:
    """Draw the loss after `steps` against the learning rate. Returns the finite losses."""
    tried = np.array(list(curves))
    scores = np.array(
        [Trial("", rate, list(losses)).score(steps) for rate, losses in curves.items()]
    )
    is_lost = np.isinf(scores)
    ax.plot(tried, np.where(is_lost, np.nan, scores), "o-", color=color, markersize=4)
    crosses = np.full(is_lost.sum(), top)
    ax.plot(tried[is_lost], crosses, "x", color=color, transform=ax.get_xaxis_transform())
    return scores[~is_lost]


def _colors_of(names: Sequence[str]) -> dict[str, str]:
    """A name has the same colour in every plot, unless another name in this one has that too."""
    colors = {name: _USUAL_COLORS[name] for name in names if name in _USUAL_COLORS}
    for name in sorted(set(names) - set(colors)):
        first = zlib.crc32(name.encode(errors="replace")) % len(_OTHER_COLORS)
        choices = _OTHER_COLORS[first:] + _OTHER_COLORS[:first]
        colors[name] = next(
            (color for color in choices if color not in colors.values()), choices[0]
        )
    return colors


def _smoothed(losses: Any) -> np.ndarray:
    """Each loss as the mean of those around it, in a window that widens with the step."""
    values = np.array(losses, dtype=float)
    reaches = np.arange(len(values)) // 6
    return np.array([values[i - reach : i + reach + 1].mean() for i, reach in enumerate(reaches)])


def report(result: Any) -> Figure:
    """The measured and the intended std of each random parameter in a Report."""
    rows = [row for row in result.rows if row.std]
    figure, ((ax,),) = new_figure(1, 1, (8, 3.4))
    places = np.arange(1, len(rows) + 1)
    ax.plot(places, _positive([row.intended_std for row in rows]), "_", ms=10, label="intended")
    ax.plot(places, _positive([row.std for row in rows]), ".", label="measured")
    ax.set(xlabel="parameters that are not constant, in order", ylabel="std")
    ax.xaxis.get_major_locator().set_params(integer=True)
    _log_scale(ax, [line.get_ydata() for line in ax.lines])
    ax.legend(frameon=False)
    return figure


def _trace(result: Any) -> Trace:
    trace = getattr(result, "trace", result)
    if not isinstance(trace, Trace):
        raise MxinitError(f"expected a Trace or a Diagnosis, not {type(result).__name__}")
    return trace


def _shares(layer: LayerStats) -> np.ndarray:
    return layer.histogram.counts / max(layer.histogram.total, 1)


def _width(layer: LayerStats) -> float:
    return float(np.ptp(layer.histogram.edges)) if layer.std > 0 else 0


def _positive(values: Any) -> np.ndarray:
    array = np.array(values, dtype=float)
    return np.where(np.isfinite(array) & (array > 0), array, np.nan)


def _fit_scale(ax: Any, losses: np.ndarray) -> None:
    finite = losses[np.isfinite(losses)]
    if finite.size and 0 < 10 * finite.min() < finite.max():
        ax.set_yscale("log")


def _short(name: str, longest: int) -> str:
    return name if len(name) <= longest else "…" + name[1 - longest :]


def _log_scale(ax: Any, series: list[np.ndarray]) -> None:
    values = np.concatenate([[], *series])
    if np.isfinite(values).any():
        ax.set_yscale("log")
        low = np.nanmin(values)
        high = np.nanmax(values)
        if high < 100 * low:  # or noise of a few percent would fill the plot
            ax.set_ylim(10 ** np.floor(np.log10(low / 1.2)), 10 ** np.ceil(np.log10(high * 1.2)))
        ax.grid(axis="y", color="0.92")
    else:
        ax.text(0.5, 0.5, "all zero or not finite", ha="center", transform=ax.transAxes)


def _literal(text: str) -> str:
    """`text` with nothing in it that matplotlib takes for markup, or for a hidden label."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def _legend(ax: Any, lines: Any, labels: Sequence[str], **place: Any) -> None:
    ax.legend(list(lines), [_literal(str(label)) for label in labels], frameon=False, **place)

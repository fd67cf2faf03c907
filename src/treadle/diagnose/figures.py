"""Plot activations and learning rate sweeps. Import it lazily, as matplotlib loads slowly."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from treadle.checkpoint.files import PathLike
from treadle.plots import panels, save

Array = NDArray[Any]

MOST_NAMED = 12
LABELS = {
    "mean": "mean",
    "std": "standard deviation",
    "dead": "share within 0.25 of zero",
    "grad_norm": "gradient norm",
    "update_ratio": "update norm / weight norm",
}


def plot_layers(
    layers: Mapping[str, Mapping[str, Array]], keys: tuple[str, ...], path: PathLike | None
) -> Figure:
    """Draw a panel for each of `keys`, with a line for each layer that has such values."""
    figure, axes = panels(len(keys))
    figure.set_figwidth(figure.get_figwidth() + 1.5)  # For the legend.
    names = [name for name in layers if not np.isnan(layers[name][keys[0]]).all()]
    colors: Any = colormaps["tab10"].colors  # type: ignore[attr-defined]
    if len(layers) > len(colors):  # Then the colour shows the depth.
        colors = colormaps["turbo"](np.linspace(0.05, 0.95, len(layers)))
    color_of = dict(zip(layers, colors, strict=False))  # The same in each figure.
    for panel, key in zip(axes, keys, strict=True):
        for name in names:
            steps = layers[name]["step"]
            marker = "." if len(steps) <= 30 else ""
            panel.plot(steps, layers[name][key], color=color_of[name], marker=marker, linewidth=1.2)
        panel.set(xlabel="step", ylabel=LABELS[key])
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if key == "dead":
            panel.set_ylim(-0.02, 1.02)
        elif key in ("grad_norm", "update_ratio") and panel.dataLim.ymax > 0:
            panel.set_yscale("log", nonpositive="mask")
    if shown := _spread(len(names)):
        lines, labels = [axes[0].lines[i] for i in shown], [_plain(names[i]) for i in shown]
        figure.legend(
            lines, labels, loc="outside right upper", title="layer", fontsize=8, frameon=False
        )
    return save(figure, path)


def plot_histograms(
    layers: Mapping[str, tuple[Array, Array]], top: float, path: PathLike | None
) -> Figure:
    """Draw an image for each layer's steps and counts, whose bins reach from 0 to `top`."""
    everything = list(layers)
    names = [everything[index] for index in _spread(len(everything))]
    figure, axes = panels(len(names))
    figure.set_figheight(max(3.2, 0.7 * figure.get_figheight()))
    scale = LogNorm(1e-4, 1, clip=True)
    for panel, name in zip(axes, names, strict=True):
        steps, counts = layers[name]
        shares = np.maximum(counts / counts.sum(1, keepdims=True), 1e-9)
        edges = np.r_[steps[0] - 0.5, (steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5]
        bins = np.linspace(0, top, counts.shape[1] + 1)
        panel.grid(False)
        image = panel.pcolormesh(edges, bins, shares.T, norm=scale, rasterized=True)
        panel.set(xlabel="step", ylabel="absolute value")
        panel.set_title(f"layer {_plain(name)}", fontsize=10)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5]))
    figure.colorbar(image, ax=axes, label="share of outputs", aspect=30)
    return save(figure, path)


def plot_sweep(
    rates: Array,
    losses: Array,
    smoothed: Array,
    marks: Mapping[str, float],
    scale: str,
    path: PathLike | None,
) -> Figure:
    """Draw the loss against the learning rate, with the suggestions marked."""
    figure, [panel] = panels(1)
    figure.set_size_inches(6, 3.6)
    panel.plot(rates, losses, color="C0", alpha=0.3, linewidth=1, label="each batch")
    panel.plot(rates, smoothed, color="C0", label="smoothed")
    for (name, rate), color, marker in zip(marks.items(), ("C1", "C2", "C3"), "os^", strict=False):
        height = np.interp(rate, rates, smoothed)
        panel.plot(rate, height, marker, color=color, label=f"{name}: {rate:.2g}")
    # A divergence would flatten the descent, which is the part to read.
    calm = losses[: smoothed.argmin() + 1]
    low, high = losses.min(), calm.max()
    if high > low:
        panel.set_ylim(low - 0.08 * (high - low), high + 0.3 * (high - low))
    panel.set(xscale=scale, xlabel="learning rate", ylabel="loss")
    if not marks:
        panel.set_title("no usable descent")
    panel.legend(frameon=False)
    return save(figure, path)


def _spread(count: int) -> list[int]:
    """Pick as many indices as a figure can name, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, MOST_NAMED)).round().astype(int).tolist()


def _plain(name: str) -> str:
    """Keep a name short, and from being read as mathematics."""
    return (name if len(name) <= 36 else f"…{name[-35:]}").replace("$", r"\$")

"""The geometry of the page's pictures, as SVG paths. The page's style gives them their colours."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ktlite.profile.format import Shape, Usage

HEAT_STEPS = (0.25, 0.5, 1, 2, 4)  # times an even share of a layer's uses


def heat_map(shape: Shape, usage: Usage) -> dict[str, str]:
    """A path of unit squares for each CSS class."""
    levels = np.digitize(usage.per_token(shape) * shape.experts / shape.top_k, HEAT_STEPS)
    paths = defaultdict(list)
    for layer in range(shape.table_layers, shape.layers):
        resident = set(usage.resident[layer])
        for expert, level in enumerate(levels[layer].tolist()):
            paths[f"{'hot' if expert in resident else 'cold'} use{level}"].append(f"M{expert} {layer}h1v.9h-1z")
    return {kind: "".join(squares) for kind, squares in paths.items()}


def line(xs: Sequence[float], ys: Sequence[float], right: float, top: float) -> str:
    """In a box of 100 by 100, whose lower left corner is zero."""
    return "M" + " ".join(f"{100 * x / right:.2f} {100 - 100 * y / top:.2f}" for x, y in zip(xs, ys, strict=True))


def round_top(most: float) -> float:
    """A round figure for an axis's end."""
    power = 10 ** math.floor(math.log10(most or 1))
    return next(factor * power for factor in (1, 2, 4, 6, 8, 10, 20) if factor * power >= most)

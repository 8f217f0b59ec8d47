"""The function between an expert's two products, as data."""

import math
from typing import NamedTuple


class Activation(NamedTuple):
    """gate · sigmoid(alpha · gate) · (up + up_offset), after clamping gate ≤ limit and |up| ≤ limit.

    The defaults make it plain SwiGLU.
    """

    limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0

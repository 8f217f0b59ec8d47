"""How well a layer's experts can be guessed by running its router on an earlier layer's input.

The residual stream hardly changes from layer to layer, so by itself such a guess would be exact. Each router therefore
also reads a few signs of the token's identity code, which adds noise to its logits. The norm before that router
silences those channels, so its real choice is untouched, while other layers' norms let them through.
"""

import numpy as np

from ktlite.errors import ConfigError
from ktlite.family.synthetic import Sizes, identity_size

USUAL_ACCURACY = 0.7

_CHANNELS = 32  # for each router
_SAMPLES = 4096
_WEAKEST_SIGNAL = 0.01  # against noise of deviation 1. Guesses are then no better than chance


class Guesses:
    def __init__(self, sizes: Sizes, accuracy: float | None, rng: np.random.Generator) -> None:
        """`accuracy` is the share of a token's experts that the guess names. None is the usual one, or else chance."""
        chance = sizes.top_k / sizes.experts
        if accuracy is None:
            accuracy = max(USUAL_ACCURACY, chance)
        if not chance <= accuracy <= 1:
            raise ConfigError(
                f"The guesses' accuracy is a share from {chance:.4g}, which chance alone gives with {sizes.top_k} of "
                f"{sizes.experts} experts, to 1. It cannot be {accuracy}."
            )
        self.are_exact = accuracy == 1
        self._hidden = sizes.hidden
        self._groups = identity_size(sizes.hidden) // _CHANNELS - 1  # the code's first signs are not random
        self._signal = max(_signal_for(accuracy, sizes, rng), _WEAKEST_SIGNAL)

    def channels(self, layer: int) -> slice:
        """Those that this layer's router reads and its norm silences."""
        end = self._hidden - _CHANNELS * (layer % self._groups)
        return slice(end - _CHANNELS, end)

    def noise(self, experts: int, chosen_logit: float, rng: np.random.Generator) -> np.ndarray:
        """The router's weights for those channels."""
        return _unit_rows(experts, rng) * (chosen_logit / self._signal)


def _signal_for(accuracy: float, sizes: Sizes, rng: np.random.Generator) -> float:
    """By how much the chosen experts must lead the others, when noise of deviation 1 is added to all."""
    noise = rng.choice([-1.0, 1.0], (_SAMPLES, _CHANNELS)) @ _unit_rows(sizes.experts, rng).T
    noise = rng.permuted(noise, axis=1)  # so any columns can stand for the chosen experts
    weakest_chosen = np.sort(noise[:, : sizes.top_k])
    others = np.pad(noise[:, sizes.top_k :], ((0, 0), (0, sizes.top_k)), constant_values=-1e9)
    strongest_others = -np.sort(-others)[:, : sizes.top_k]
    # The n-th weakest of the chosen stays in the guess unless the n-th strongest of the others passes it.
    return float(np.quantile(strongest_others - weakest_chosen, accuracy))


def _unit_rows(rows: int, rng: np.random.Generator) -> np.ndarray:
    weights = rng.standard_normal((rows, _CHANNELS))
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)

"""DeepSeek-V4 as the engine sees it."""

from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek.model import CommonArchitecture, unscaled_tensors
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek.tensors import DRAFT_PREFIX
from ktlite.models.deepseek_v4.config import Config, DraftKind
from ktlite.models.deepseek_v4.layout import state_layout
from ktlite.models.deepseek_v4.network import Network
from ktlite.models.deepseek_v4.tensors import draft_tensors, expected_tensors


class DeepSeekV4(CommonArchitecture):
    name = "DeepSeek-V4"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self._config = config = checkpoint.settings(Config)
        self._draft = draft = choose_draft_head(_stored_head(checkpoint, config), speculate)
        unscaled = unscaled_tensors(checkpoint)
        expected = expected_tensors(config, unscaled)
        if draft:
            expected |= draft_tensors(config, draft, unscaled)
        checkpoint.verify(expected, skipped=(DRAFT_PREFIX,))
        super().__init__(checkpoint, config, draft, expected)

    def state_layout(self, numerics: Numerics) -> StateLayout:
        return state_layout(self._config, numerics, self._draft)

    def footprint(self, numerics: Numerics) -> Footprint:
        return self._footprint(numerics, further_states=2 if self._draft == "dspark" else 0)

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(Parts(self._config, weights, kernels, state), numerics.activations, self._draft)


def _stored_head(checkpoint: Checkpoint, config: Config) -> DraftKind | None:
    if config.draft_layers and "mtp.0.main_proj.weight" in checkpoint.tensors:
        return "dspark"
    return "mtp" if len(config.draft_layers) == 1 and "mtp.0.e_proj.weight" in checkpoint.tensors else None


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return DeepSeekV4(checkpoint, speculate)

"""MiniMax-M2 in GGUF files, which hold its tensors as they are."""

from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.family.blocks.gguf import MoeTranslation


class Translation(MoeTranslation):
    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        super().__init__(splits, keys, vocab_size)
        self.config = self.common | {"model_type": "minimax_m2"}
        width = self.common["intermediate_size"]
        keys.fix({"feed_forward_length": width, "expert_shared_count": 0, "expert_weights_scale": 1.0})
        keys.refuse_unread()

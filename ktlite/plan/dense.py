"""What the dense weights cost a token, from the headers of any family's checkpoint."""

import math
from typing import NamedTuple

from ktlite.checkpoint import Checkpoint
from ktlite.family.contract import PRECISIONS, Architecture
from ktlite.family.tables import tables_of


class DenseWork(NamedTuple):
    step_bytes: int  # that a decode step reads: the layers and the head
    layer_parameters: int  # by which each token of a prompt is multiplied
    # Heads × their size, summed over the layers that attend to every earlier token. A family that has such layers
    # gives it as its architecture's `full_attention_width`.
    attention_width: int


def dense_work(checkpoint: Checkpoint, model: Architecture) -> DenseWork:
    """`model` is described without a draft head."""
    table_names = {name for table in tables_of(model) for name in table.tensors}
    matrices = [
        stored
        for name, stored in checkpoint.tensors.items()
        if len(stored.shape) == 2 and name.endswith(".weight") and ".experts." not in name and name not in table_names
    ]
    of_layers = [each for each in matrices if each.shape[0] != model.vocab_size]
    # A token reads one row of the embedding, unless that is the head too. Of the two, the head is never the coarser.
    head = max(each.size for each in matrices if each.shape == (model.vocab_size, model.experts.hidden))
    footprint = model.footprint(PRECISIONS["fast"])
    layer_bytes = footprint.weights - footprint.embedding - head
    parameters_per_byte = sum(math.prod(each.shape) for each in of_layers) / sum(each.size for each in of_layers)
    attention_width = getattr(model, "full_attention_width", 0)
    return DenseWork(layer_bytes + head, int(layer_bytes * parameters_per_byte), attention_width)

"""Telling a hole in a file from zeros that belong to the model.

Download managers give a file its full length before they fill it, and a crash can leave zeros in a copy. Either ignores
the shapes of the tensors, whereas a model's own zeros follow them. These are taken as the model's:

- an expert's matrix that is zero from end to end, and likewise a tensor that is no weight, such as a bias;
- whole rows of a table over the tokens or the experts;
- whole rows of another matrix, if they are few or scattered, as dead channels are;
- short runs all over a matrix, or a matrix with hardly anything else, as synthetic checkpoints have.

So a hole goes unseen if it fits one of these, or is under 1 KB and inside one tensor.
"""

import re

import numpy as np

_TABLE = re.compile(r"embed|head\.|router|\.gate\.weight")

_WORD = 8  # bytes are compared this many at a time, so a run's ends are known only this well
_SHORTEST_RUN = 64  # shorter ones come about by chance
_SHORTEST_HOLE = 1024
_SHORTEST_AT_EDGE = 16  # the rest of such a hole lies in the next tensor, which it may make look dead
_FEW_ROWS = 4
_MOST_HOLES = 16  # in one matrix. More runs than that are its pattern


def has_hole(name: str, data: np.ndarray, is_expert: bool) -> bool:
    """`data` is as `Checkpoint.read` gives it. Sound weights cost a look at one word in 512 bytes."""
    is_weight = name.endswith(".weight")
    words = data.ravel()[: data.size - data.size % _WORD].view(np.uint64)
    if not words.size or (words[-1] and words[:: _SHORTEST_HOLE // 2 // _WORD].all()):
        return False
    if data.ndim > 2:
        return any(has_hole(name, matrix, is_expert) for matrix in data)
    if not words.max():
        return is_weight and not is_expert
    if data.ndim == 1 and not is_weight:
        return False
    return _has_unexplained_run(words, data.shape[-1], is_table=bool(_TABLE.search(name)))


def lacks_scales(scales: np.ndarray, codes: np.ndarray) -> bool:
    """Whether a row of E8M0 scales is zero although its codes are not. No quantiser writes that."""
    zero_rows = ~scales.reshape(len(scales), -1).any(axis=1)
    return bool(codes.reshape(len(scales), -1).max(axis=1)[zero_rows].any())


def _has_unexplained_run(words: np.ndarray, row_bytes: int, is_table: bool) -> bool:
    # In bytes: where each run of zeros starts, and where it ends.
    runs = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2) * _WORD
    stretches_between = np.diff(runs.ravel(), prepend=0, append=words.nbytes)[::2]
    if stretches_between.max() <= 2 * _WORD:  # lone values, as in a matrix that only selects
        return False

    lengths = runs[:, 1] - runs[:, 0]
    at_edge = (runs[:, 0] == 0) | (runs[:, 1] == words.nbytes)
    is_long = lengths > _FEW_ROWS * row_bytes
    suspect = lengths >= np.where(at_edge, _SHORTEST_AT_EDGE, _SHORTEST_HOLE - _WORD)
    count = np.count_nonzero(lengths >= _SHORTEST_RUN)
    if count > _MOST_HOLES:
        suspect &= is_long

    columns = runs[suspect] % row_bytes
    if (np.minimum(columns, row_bytes - columns) > _WORD).any():  # it starts or ends inside a row
        return True
    is_scattered = count > 2
    return not (is_table or is_scattered) and bool(is_long[suspect].any())

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from cpu_experts.formats import FORMATS
from gpu_attention.dense.embedding import look_up, look_up_twin
from gpu_attention.dense.linear import Matrix
from ktlite.experts.pinning import allocate_pinned
from tests.gpu_attention.batches import BF16, DEVICE, F32, normal
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.formats.matrices import dequantized, random_matrix


@pytest.mark.parametrize(("width", "dtype"), [(96, F32), (1100, BF16), (2048, torch.float16)])
def test_rows_are_copied_as_stored(width, dtype):
    torch.manual_seed(0)
    values = normal(20, width, dtype=dtype)
    ids = torch.tensor([5, 19, 5, 0, 5, 7, 5, 7], dtype=torch.int32, device=DEVICE)[1::2]
    assert torch.equal(look_up(ids, Matrix(values)), values[[19, 0, 7, 7]])


@pytest.mark.gpu
@pytest.mark.parametrize("stored", ["BF16", "Q8_0", "Q4_K"])
def test_a_graph_reads_rows_from_pinned_ram(stored):
    torch.manual_seed(0)
    matrix = Matrix(normal(50, 512, dtype=BF16)) if stored == "BF16" else random_matrix(FORMATS[stored], 50, 512)
    field = "values" if stored == "BF16" else "memory"
    on_gpu = getattr(matrix, field)
    expected = on_gpu if stored == "BF16" else dequantized(matrix).float()
    with closing(allocate_pinned(on_gpu.nbytes)) as pinned:
        in_ram = torch.from_numpy(pinned.memory).view(on_gpu.dtype).view(on_gpu.shape).copy_(on_gpu)
        matrix = replace(matrix, **{field: in_ram})
        ids = torch.zeros(3, dtype=torch.int32, device=DEVICE)
        look_up(ids, matrix)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows = look_up(ids, matrix)
        ids.copy_(torch.tensor([49, 0, 7]))
        graph.replay()
        assert torch.equal(rows, expected[ids])
        torch.testing.assert_close(look_up_twin(ids, matrix), rows)


def launch():
    with torch.device("meta"):
        look_up(torch.empty(1, dtype=torch.int32), Matrix(torch.empty(129280, 4096, dtype=BF16)))


def test_it_fits_blackwell():
    assert_fits_blackwell(launch)

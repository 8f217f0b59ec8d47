"""Dense matrices in GGUF's types, from the reader through the CPU's kernels and their check."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.crew import Crew
from cpu_experts.formats import FORMATS, GGUF_FORMATS
from cpu_experts.tiers import Tier, best_tier
from gpu_attention.checks.comparison import tensors_in
from gpu_attention.checks.differences import relative_difference
from gpu_attention.dense.activation import swiglu
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.stored import Stored
from ktlite.engine.runner.kernel_checker import KernelChecker
from ktlite.errors import KtliteError
from ktlite.experts.without_gpu import with_cpu_kernels
from ktlite.family.weights import WeightReader, embedding_bytes
from tests.cpu_experts.reference import gguf_blocks, random_matrix

ROWS, COLUMNS = 18, 256
MIXTURE = ("Q8_0", "Q8_0", "F16", "MXFP4", "F32", "BF16")


class Matrices:
    """A checkpoint that holds a random matrix of each type, named by its position."""

    def __init__(self, *types):
        rng = np.random.default_rng(0)
        self.names = [str(index) for index in range(len(types))]
        self.rows = {}
        self.tensors = {}
        for name, dtype in zip(self.names, types, strict=True):
            if dtype in FORMATS:
                rows = gguf_blocks(random_matrix(rng, FORMATS[dtype], ROWS, COLUMNS))
            else:
                floats = rng.standard_normal((ROWS, COLUMNS), np.float32) / 8
                rows = gguf.quantize(floats, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
            self.rows[f"{name}.weight"] = rows
            self.tensors[f"{name}.weight"] = Stored(Path("model.gguf"), dtype, (ROWS, COLUMNS), 0, rows.size, None)
        self.progress = []
        self.reader = WeightReader(self, torch.device("cpu"), self.progress.append)

    def read(self, name):
        return self.rows[name].copy()

    read_quantized = Checkpoint.read_quantized

    def weights(self):
        types = (gguf.GGMLQuantizationType[each.dtype] for each in self.tensors.values())
        return torch.from_numpy(np.vstack(list(map(gguf.dequantize, self.rows.values(), types))))

    def matrix(self):
        return self.reader.matrix(*self.names)


def cpu_kernels(tier):
    return with_cpu_kernels(Kernels.twins(), Crew(2), tier, {})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_rows_are_looked_up_and_small_matrices_expanded(name):
    file = Matrices(name)
    ids = torch.tensor([17, 0, 3, 3], dtype=torch.int32)
    torch.testing.assert_close(Kernels.twins().look_up(ids, file.reader.embedding("0")), file.weights()[ids])
    torch.testing.assert_close(file.reader.floats("0.weight"), file.weights())


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q6_K"])
def test_an_embedding_fills_the_ram_that_it_is_given(name):
    file = Matrices(name)
    memory = np.zeros(embedding_bytes(file, "0"), np.uint8)
    matrix = WeightReader(file, torch.device("cpu"), file.progress.append, memory).embedding("0")
    ids = torch.tensor([17, 0], dtype=torch.int32)
    torch.testing.assert_close(Kernels.twins().look_up(ids, matrix).float(), file.weights()[ids])
    memory[:] = 0
    assert not Kernels.twins().look_up(ids, matrix).any()


def test_parts_of_any_types_keep_their_size():
    file = Matrices(*MIXTURE)
    matrix = file.matrix()
    stored = sum(each.size for each in file.tensors.values())
    assert sum(file.progress) == stored
    slack = sum(FORMATS[name].matrix_bytes(16, COLUMNS) for name in ("Q8_0", "MXFP4"))
    assert sum(each.nbytes for each in tensors_in(matrix)) <= stored + slack
    for rows in (slice(None), slice(40, 41), slice(20, 75)):
        assert torch.equal(matrix.expand(rows), file.weights()[rows])


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("types", [MIXTURE[:2], MIXTURE])
def test_products_are_exact_in_the_portable_tier(types, tokens):
    file = Matrices(*types)
    x = torch.randn(2, tokens, COLUMNS)
    first, second = file.weights().chunk(2)
    for kernels in (cpu_kernels(Tier.PORTABLE), Kernels.twins()):
        grouped = kernels.linear(torch.cat([*x], 1), file.matrix(), groups=2)
        assert relative_difference(grouped, torch.cat([x[0] @ first.T, x[1] @ second.T], 1)) < 2e-6
        gated = kernels.gated_linear(x[0], file.matrix(), Activation(1.5))
        assert relative_difference(gated, swiglu(x[0] @ first.T, x[0] @ second.T, Activation(1.5))) < 2e-6


@pytest.mark.parametrize("types", [MIXTURE[:2], MIXTURE])
@pytest.mark.parametrize(("name", "options"), [("linear", {}), ("gated_linear", {"activation": Activation(10.0)})])
def test_the_check_passes_outliers_and_catches_two_percent(name, options, types):
    file = Matrices(*types)
    for key in ("0.weight", "1.weight"):
        file.rows[key][:, 2] = 0  # the weight that meets the outlier, whose neighbours int8 rounds to zero
    x = torch.randn(4, COLUMNS, dtype=torch.bfloat16)
    x[:, 0] = 3000
    kernels = cpu_kernels(best_tier())
    right = getattr(kernels, name)

    def check(kernel):
        checker = KernelChecker(kernels.replacing(**{name: kernel}), debug_numerics=False)
        with checker.comparing():
            return getattr(checker.kernels, name)(x, file.matrix(), **options)

    assert torch.equal(check(right), right(x, file.matrix(), **options))
    with pytest.raises(KtliteError, match=f"kernel {name} fails"):
        check(lambda *arguments: 1.02 * right(*arguments))

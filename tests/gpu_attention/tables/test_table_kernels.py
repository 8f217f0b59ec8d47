import pytest
import torch

from gpu_attention.checks.comparison import compare_examples
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.dense.hyper_connection import Streams
from gpu_attention.tables.engram import add_engram
from gpu_attention.tables.ngrams import NgramHash, hash_ngrams, hash_ngrams_twin
from gpu_attention.tables.rows import FAULTS, RowBell, collect_rows, post_rows, record_bytes, unpack_rows
from tests.conftest import HAS_GPU
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.interpreter import mend_narrow_floats

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else ["cpu"]


@pytest.fixture(params=DEVICES)
def random(request):
    mend_narrow_floats()
    return RandomInputs(torch.device(request.param))


def assert_passes_its_check(launcher, *arguments):
    check = launcher.declaration.check
    differences = [check.difference(*pair) for pair in compare_examples(launcher.declaration, launcher, arguments)]
    assert differences and max(differences) <= check.tolerance


def hashing(random, tables=2, columns=6):
    def integers(low, high, *shape):
        return random.integers(low, high, *shape, dtype=torch.int64)

    ranges = [integers(16_000_000, 16_001_000, tables, columns) for _ in range(2)]
    return NgramHash(integers(0, 99_092, 500), 2, integers(0, 1 << 46, 4, tables, columns), *ranges)


def bell(random, tables=2, per_token=24, width=256):
    def shared(dtype, *shape):
        return random.on_host(torch.zeros(shape, dtype=dtype))

    return RowBell(
        torch.zeros(FAULTS + tables * 16, dtype=torch.int32, device=random.device),
        shared(torch.int32, 2),
        shared(torch.int64, 16, tables, per_token),
        shared(torch.int32, tables),
        shared(torch.uint8, tables, 16, per_token, record_bytes(width)),
        shared(torch.int32, tables, 16, per_token),
        2000,
    )


def test_hashes_at_a_sequences_start_and_across_runs(random):
    tokens = random.tokens([(0, 5), (1, 3), (2, 3), (29, 34), (0, 1)], longest=128)
    tokens.lanes[-1] = 0
    arguments = random.integers(0, 500, len(tokens)), random.integers(0, 500, 6, 15, 1), tokens, hashing(random)
    rows = hash_ngrams(*arguments)
    assert rows.equal(hash_ngrams_twin(*arguments))
    assert (rows[-1] == -1).all() and (rows[:-1] >= 0).all()


@pytest.mark.parametrize(("per_token", "width", "dtype"), [(9, 96, torch.float32), (4, 32, torch.bfloat16)])
def test_unpacking(random, per_token, width, dtype):
    assert_passes_its_check(unpack_rows, random.integers(0, 1, 3, per_token, record_bytes(width)), width, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_update", [False, True])
def test_the_update(random, dtype, has_update):
    width = 5120 if HAS_GPU else 96
    streams = Streams(random.normal(2, 4, width, dtype=dtype), random.normal(2, 20) if has_update else None)
    update = random.normal(2, width) if has_update else None
    looked_up = random.normal(2, 5 * width, dtype=dtype)
    assert_passes_its_check(add_engram, streams, update, looked_up, random.normal(4, width), 1e-20)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
def test_the_doorbell(random, tokens):
    assert_passes_its_check(post_rows, random.integers(0, 9, tokens, 2, 24, dtype=torch.int64), bell(random))
    assert_passes_its_check(collect_rows, bell(random), 1, tokens, 256, torch.bfloat16)


def launch_at_true_size():
    random = RandomInputs(torch.device("cpu"))
    tokens = random.tokens([(0, 4)], longest=128)
    rows = hash_ngrams(tokens.positions, random.integers(0, 9, 2, 15, 1), tokens, hashing(random, columns=24))
    post_rows(rows, bell(random))
    collect_rows(bell(random), 1, 4, 256, torch.bfloat16)
    unpack_rows(bell(random).records[0], 256, torch.bfloat16)
    streams = Streams(torch.zeros(4, 4, 5120).bfloat16(), torch.zeros(4, 20))
    add_engram(streams, torch.zeros(4, 5120), torch.zeros(4, 25600).bfloat16(), torch.zeros(4, 5120), 1e-20)


def test_they_fit_blackwell():
    assert_fits_blackwell(launch_at_true_size)

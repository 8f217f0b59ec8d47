import gzip
import json
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.tables.ngrams import hash_ngrams_twin
from ktlite.errors import CheckpointError
from ktlite.models.deepseek_v41 import engram_hash
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.models.deepseek_v41.engram import EngramDescription

CPU = torch.device("cpu")
IMAGE_TOKEN = 129264


@pytest.fixture
def config(shared_data):
    published = json.loads((shared_data / "deepseek-v4.1/flash/config.json").read_text())
    return msgspec.convert(published["text_config"], TextConfig)


def described(config, tokenizer):
    return EngramDescription(SimpleNamespace(tokenizer=lambda: tokenizer, path="DIR", config_origin="FILE"), config)


def test_the_real_models_classes_numbers_and_rows(shared_data, config):
    folder = shared_data / "deepseek-v4.1"
    golden = load_file(folder / "ops.safetensors")
    tokenizer = Tokenizer.from_buffer(gzip.decompress((folder / "tokenizer.json.gz").read_bytes()))
    hashing = described(config, tokenizer)._hashing(CPU)
    assert hashing.classes.tolist() == golden["engram.classes"].tolist()
    assert hashing.primes.tolist() == golden["engram.primes"].tolist()
    assert engram_hash.multipliers(config).tolist() == golden["engram.multipliers"].tolist()

    # An image's span cuts the history, so the text after it is hashed as a sequence's start is.
    ids = golden["engram.input_ids"].int()
    span = (ids == IMAGE_TOKEN).nonzero().flatten().tolist()
    for text in slice(span[0]), slice(span[-1] + 1, None):
        tokens = RandomInputs(CPU).tokens([(0, len(ids[text]))], longest=128)
        rows = hash_ngrams_twin(ids[text], torch.zeros(2, 15, 1, dtype=torch.int32), tokens, hashing)
        assert rows.tolist() == golden["engram.rows"][text].tolist()


def test_what_does_not_belong_together_is_refused(config):
    with pytest.raises(CheckpointError, match="has 2 classes of tokens, where engram_compressed_vocab_size is 99092"):
        described(config, Tokenizer(models.WordLevel({"a": 0, "Á": 1, "b": 2}, "a")))
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        described(config, None)._hashing(CPU)
    for size in 15_000_000, 10**18:
        with pytest.raises(CheckpointError, match="engram_num_embeddings does not follow"):
            described(msgspec.structs.replace(config, engram_vocab_size=size), None).tables()

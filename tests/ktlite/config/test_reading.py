import re
from pathlib import Path

import pytest

from ktlite.config import Config, Pool, Promotion, load_config
from ktlite.errors import ConfigError

TEXT = """# für den großen Rechner
gpu-experts = 12
gpu_memory = "24 GiB"

[promotion]
half-life = 16

[[pools]]
node = 1
cores = "0-15,32-47"
"""
MEANT = Config(
    gpu_experts=12, gpu_memory=24, promotion=Promotion(half_life=16), pools=(Pool(node=1, cores="0-15,32-47"),)
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **flags):
        (tmp_path / "my.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "my.toml", **flags)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_editors_save_it(read, encoding, newline):
    assert read(TEXT.replace("\n", newline), encoding) == MEANT


def test_no_break_spaces_are_spaces_except_in_quotes(read):
    assert read('\xa0model\xa0=\xa0"a\xa0b"\xa0').model == "a\xa0b"


def test_a_bare_fraction_is_one_where_fractions_are_allowed(read):
    config = read("cache_ram = 1.125\nmax_model_len = 1e3\n[promotion]\nmargin = 1.000")
    assert (config.cache_ram, config.max_model_len, config.promotion.margin) == (1.125, 1000, 1)


@pytest.mark.parametrize("file", sorted((Path(__file__).parents[3] / "configs").iterdir()), ids=lambda file: file.name)
def test_the_examples_load(file):
    assert load_config(file) != Config()


def test_flags_win(read):
    config = read(TEXT, gpu_experts="auto")
    assert (config.gpu_experts, config.gpu_memory) == ("auto", 24)


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *(("gpu_memory", size, 24) for size in ("24GB", "24 GiB", "24g", "24576 MB", " 24 ", "24.0", 24)),
        ("ram", "1.5TB", 1536),
        ("max_model_len", "128k", 131072),
        ("max_model_len", "1_000_200", 1000200),
        ("max_model_len", "auto", None),
        *((key, word, None) for key in ("max_tokens", "max_model_len") for word in ("-1", -1, "none")),
        ("max_model_len", "1.5K", 1536),
        ("max_model_len", "128.0", 128),
        ("gpu_memory", "23.125", 23.125),
        ("gpu_memory", "0.125GB", 0.125),
        ("gpu_memory", "1.1250", 1.125),
        ("ram", "1.500TB", 1536),
        *(("idle_sleep", time, 1800) for time in ("1800", "1800s", "30m", "30 min", "0.5h")),
        *(("idle_sleep", word, None) for word in ("never", "Off", "none", False)),
        ("drain_seconds", "2m", 120),
        ("disk_rate", "7000 MB/s", 7),
        *(("gpu_bandwidth", rate, 1500) for rate in ("1500 GB/s", "1.5TB/s")),
        ("reasoning", "none", "off"),
        ("pcie_share", "25%", 0.25),
        ("pcie_share", "1.000", 1),
        *((key, word, None) for key in ("cache_dir", "profile") for word in ("none", " None", "OFF", "null", False)),
        ("api_key_file", "none", None),
        ("cache_dir", "./none", "./none"),
        ("model", "none", "none"),
        ("allowed_origin", "none", ()),
        ("cpu_tier", "AVX2", "avx2"),
        ("device", "CUDA:1", "cuda:1"),
        ("huge_pages", "no", False),
        ("allowed_host", "box.lan", ("box.lan",)),
        ("served_model_name", "007", "007"),
        ("pools", {"cores": "3"}, (Pool(cores="3"),)),
        ("pools", [{"cores": [0, "4 - 7"], "share": "50%"}], (Pool(cores="0,4-7", share=0.5),)),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    assert getattr(load_config(**{key: typed}), key) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu_expert = 3", "no setting 'gpu_expert'. The nearest is 'gpu_experts'"),
        ("[[pool]]\nnode = 0", "The nearest is 'pools'"),
        ("[[pools]]\n[[pools]]\nthread = 2", "pools[1]: there is no setting 'thread'. The nearest is 'threads'"),
        ("[[pools]]\ngpu_experts = 2", "belongs at the top"),
        ("half_life = 2", "belongs under [promotion]"),
        ("gpu-experts = 1\ngpu_experts = 2", "set twice"),
        ('cpu_tier = "avx-512"', 'The nearest is "avx512"'),
        ("port = 70000", "from 0 to 65535. The nearest is 65535"),
        ("gpu_experts = -1", 'at least 0 or "auto". The nearest is 0'),
        ("idle_sleep = 0", 'Use seconds, or a time such as "30m" or "never"'),
        ("gpu_bandwidth = 1.792", "Use GB/s from 10 to 100000"),
        ("gpu_experts = 2.6", "The nearest is 3"),
        ("gpu_experts = true", "gpu_experts cannot be True"),
        ('gpu_memory = "24,5 GB"', 'a size such as 24 or "24GB"'),
        ('max_model_len = "131,072"', "a whole number such as"),
        ('max_model_len = "128.000"', "thousands or a fraction. Write 128000 or 128."),
        ("max_model_len = 128.000", "cannot be 128.000. Its dot may mark thousands"),
        ('max_model_len = "32.768"', "Write 32768 or"),
        ('max_model_len = "1.048.576"', "a whole number such as"),
        ('max_model_len = "1.000K"', "Write 1000K or 1K."),
        ("prefill_chunk = 8.000", "Write 8000 or 8."),
        ("port = 8.000", "Write 8000 or 8."),
        ("[promotion]\nuploads_per_step = 1.000", "Write 1000 or 1."),
        ('gpu_memory = "24.576 MB"', "Write 24576MB or 24.5760MB."),
        ('ram = "1.024 GB"', "Write 1024GB or 1.0240GB."),
        *((f"cache_dir = {value}", 'or "none"') for value in ('"auto"', '"on"', "true", "1.5")),
        ("[promotion]\nmargin = inf", "margin cannot be inf"),
        ('device = "gpu"', "Use auto, cpu or cuda[:N]."),
        ('[[pools]]\ncores = "7-0"', "a list of cores such as"),
        ("[[pools]]\ncores = 16", "`threads` for a count"),
        *((f'{key} = "~models/v4"', 'or "~/name"') for key in ("model", "api_key_file", "cache_dir", "profile")),
        ("gpu_memory = 24GB\n", "The line is: gpu_memory = 24GB (Words and sizes need straight quotes"),
        ("version = 2\nnew_key = 1", "Upgrade ktlite"),
        ('version = "2"', "Upgrade ktlite"),
        pytest.param("#" * (2 << 20), "over 1 MB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(read, text, message):
    with pytest.raises(ConfigError, match=r"my\.toml.*" + re.escape(message)):
        read(text)


@pytest.mark.parametrize("key", ["max_model_len", "max_tokens", "cache_tokens", "prefill_chunk"])
def test_no_tokens_leads_to_auto_and_not_to_one_token(key):
    with pytest.raises(ConfigError, match=r'or "auto"\.$'):
        load_config(**{key: "0"})


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(ConfigError, match="with a slash"):
        load_config(Path("~configs/my.toml"))


def test_the_manual_names_every_setting():
    manual = (Path(__file__).parents[3] / "docs/configuration.md").read_text().replace("-", "_")
    names = [name for table in (Config, Pool, Promotion) for name in table.__struct_fields__]
    assert [name for name in names if not re.search(rf"`(__|\[+)?{name}\b", manual)] == []

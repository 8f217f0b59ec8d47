import pytest

from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.engine.headers import describe_without_weights
from ktlite.errors import CheckpointError
from tests.ktlite.checkpoint.stand_in_hub import MODEL

SPLITS = [f"UD-Q2_K_XL/m-UD-Q2_K_XL-0000{number}-of-00004.gguf" for number in (1, 2, 3, 4)]
SINGLES = ["m-IQ1_M.gguf", "m-IQ1_M-XL.gguf", "m-IQ2XXS-w2Q2K-imatrix.gguf", "m-Q8_0.gguf"]


@pytest.fixture
def hub(hub, granite_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    granite_gguf.changed({"general.description": "x" * 600_000}).write(folder / "UD-Q2_K_XL/m-UD-Q2_K_XL.gguf", 8)
    hub.files = {name: (folder / name).read_bytes() for name in SPLITS}
    hub.files |= dict.fromkeys(SINGLES, granite_gguf.write(folder / "m.gguf").read_bytes())
    hub.files |= {"mmproj-Q8_0.gguf": b"x", "mtp-m-Q8_0.gguf": b"x", "config.json": b"{}"}
    return hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [("q2_k_xl", SPLITS), (SPLITS[2], SPLITS), ("Q8_0", SINGLES[3:]), ("m-IQ1_M.gguf", SINGLES[:1])],
)
def test_only_that_model_is_fetched_and_only_once(hub, quant, files):
    first = locate(f"{MODEL}:{quant}")
    assert sorted(hub.downloads) == files and first.read_bytes() == hub.files[files[0]]
    assert locate(f"{MODEL}:{quant}") == first and len(hub.downloads) == len(files)


def test_a_cached_model_needs_no_network(hub):
    by_ending, by_middle = (locate(f"{MODEL}:{quant}") for quant in ("Q2_K_XL", "IQ2XXS"))
    hub.requests = 0
    assert (locate(f"{MODEL}:Q2_K_XL"), hub.requests) == (by_ending, 0)
    hub.shutdown()
    hub.server_close()
    assert locate(f"{MODEL}:IQ2XXS") == by_middle


@pytest.mark.parametrize(
    ("name", "listed"),
    [(":IQ1_M", SINGLES[:2]), (":Q2_K", [SPLITS[0], *SINGLES]), ("", [SPLITS[0], *SINGLES])],
)
def test_several_matches_or_none_are_listed_whatever_is_cached(hub, name, listed):
    locate(f"{MODEL}:IQ1_M-XL")
    with pytest.raises(CheckpointError) as error:
        locate(MODEL + name)
    assert str(error.value).split("\n  ")[1:] == [f"{MODEL}:{each}" for each in sorted(listed)]


def test_a_repository_s_only_model_needs_no_name_but_all_its_splits(hub):
    hub.files = {name: hub.files[name] for name in SPLITS}
    (locate(MODEL).parents[1] / SPLITS[1]).unlink()
    del hub.files[SPLITS[1]]
    with pytest.raises(CheckpointError, match=f"lacks the split {SPLITS[1]}"):
        locate(MODEL)


def test_a_plan_fetches_only_headers_and_names_their_faults(hub):
    config = Config(model=f"{MODEL}:Q2_K_XL", device="cpu")
    assert describe_without_weights(config).experts.count == 20
    hub.files[SPLITS[2]] = hub.files[SPLITS[2]][:-100]
    with pytest.raises(CheckpointError, match=f"^{MODEL}/{SPLITS[2]} is cut short"):
        describe_without_weights(config)
    assert not hub.downloads


def test_a_refusal_comes_before_the_download(hub):
    def refuse():
        raise CheckpointError("no room")

    with pytest.raises(CheckpointError, match="no room"):
        locate(f"{MODEL}:Q8_0", before_weights=refuse)
    assert not hub.downloads

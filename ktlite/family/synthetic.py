"""What a family says about itself for `ktlite bench checkpoint`. Its `synthetic` module has a `Synthetic` of that name.

The family gives a config, and the shape, storage and role of each tensor. The tool makes up the values.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from ktlite.errors import ConfigError

Pattern = Literal["official", "repeating"]

FIRST_WORD = 16  # control tokens have lower ids


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    ROUTER = auto()
    HASH_TABLE = auto()  # each token's experts
    RANDOM = auto()  # a matrix keeps the size of its input
    QUIET = auto()  # random, and so small that what it writes to the residual stream does not drown the embedding
    ONES = auto()
    TENTHS = auto()
    ZEROS = auto()
    # A draft head's.
    DRAFT_EMBEDDING = auto()  # the projection whose first columns take the next token's embedding
    MARKOV_IN = auto()
    MARKOV_OUT = auto()
    CONFIDENCE = auto()


class Layout(NamedTuple):
    """How safetensors files hold a quantised matrix `M.weight`: as several tensors `M.suffix`."""

    codes_suffix: str
    codes_dtype: str  # FP8, or bytes of two FP4 codes
    scales_suffix: str
    scales_dtype: str
    block: tuple[int, int]  # the rows and columns that share a scale
    global_scale_suffix: str | None = None
    calibration_suffix: str | None = None

    @property
    def is_fp4(self) -> bool:
        return self.codes_dtype != "F8_E4M3"


class Part(NamedTuple):
    """One of the model's tensors."""

    shape: tuple[int, ...]  # in values
    storage: str | Layout  # a type such as "BF16" or, in GGUF, "Q8_0"
    role: Role
    layer: int = 0  # of a router or its norm: the router's number among those that score their experts
    feeds_router: bool = False  # it is the weight of that norm


class Sizes(NamedTuple):
    layers: int
    scored_layers: int  # whose routers choose by scores
    experts: int
    top_k: int
    hidden: int
    inter: int
    vocabulary: int
    positions: int


class Choices(NamedTuple):
    width: str
    layers: int
    experts: int
    pattern: Pattern
    draft: str | None


class GgufContents(NamedTuple):
    architecture: str
    keys: dict[str, Any]  # the architecture's
    tensors: dict[str, tuple[str, list[str]]]  # each one's type, and the official names of the parts stacked in it


class SyntheticFamily(ABC):
    name: str
    tiny_width: str  # the one with which `ktlite doctor` checks the family's kernels
    widths: Mapping[str, dict[str, Any]]  # the config at full depth, by a name that no other family uses
    controls: Mapping[int, str]  # the spelling of each token that is no word. 1 ends a reply
    drafts: tuple[str, ...] = ()
    fewest_layers = 1

    @abstractmethod
    def sizes(self, config: dict[str, Any]) -> Sizes: ...

    @abstractmethod
    def config(self, choices: Choices) -> dict[str, Any]: ...

    @abstractmethod
    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        """By their official names."""

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        """Further JSON files."""
        return {}

    def gguf(self, config: dict[str, Any], parts: Mapping[str, Part], expert_types: tuple[str, str]) -> GgufContents:
        """`expert_types` are those of gate and up, and of down."""
        raise ConfigError("This width cannot be written as GGUF. Leave --gguf out.")


def identity_size(hidden: int) -> int:
    """How many of the embedding's last channels hold the token's identity. The others are for routing."""
    return min(hidden // 4, 1024)


def role_by_ending(name: str, endings: Mapping[str, Role]) -> Role:
    """The first that fits."""
    return next((role for ending, role in endings.items() if name.endswith(ending)), Role.RANDOM)

"""The disk format: one file for each page or snapshot, whose name places it in the tree of prefixes."""

import re
import struct
import zlib
from hashlib import sha256
from typing import NamedTuple

from ktlite.engine.cache.index import SnapshotKind

VERSION = 1
MAGIC = b"KTLCACHE"
# Magic, version, identity, key, whether it is a snapshot, the payload's size and its CRC-32.
HEADER = struct.Struct("<8sI32s32sIQI")
TAG_BYTES = 8  # how much of the identity and of the parent's key a name carries

_SUFFIXES = {None: "page"} | {kind: kind.name.lower() for kind in SnapshotKind}
_KINDS = {suffix: kind for kind, suffix in _SUFFIXES.items()}
_NAME = re.compile(rf"([0-9a-f]{{16}})-([1-9][0-9]*)-([0-9a-f]{{16}})-([0-9a-f]{{64}})\.({'|'.join(_KINDS)})")


class BadEntryError(Exception):
    pass


class Address(NamedTuple):
    """A page and the snapshot after it have the same key."""

    key: bytes
    is_snapshot: bool


class Label(NamedTuple):
    """What a file's name says. Tags are the first bytes of a digest."""

    identity_tag: bytes
    depth: int
    parent_tag: bytes
    key: bytes
    kind: SnapshotKind | None  # None for a page

    @property
    def is_snapshot(self) -> bool:
        return self.kind is not None

    @property
    def address(self) -> Address:
        return Address(self.key, self.is_snapshot)

    @property
    def file_name(self) -> str:
        return f"{self.identity_tag.hex()}-{self.depth}-{self.parent_tag.hex()}-{self.key.hex()}.{_SUFFIXES[self.kind]}"


def parse_name(name: str) -> Label | None:
    match = _NAME.fullmatch(name)
    if not match:
        return None
    identity, depth, parent, key, suffix = match.groups()
    return Label(bytes.fromhex(identity), int(depth), bytes.fromhex(parent), bytes.fromhex(key), _KINDS[suffix])


def digest_identity(identity: str, page_bytes: int, snapshot_bytes: int) -> bytes:
    return sha256(f"{VERSION} {page_bytes} {snapshot_bytes} {identity}".encode(errors="surrogatepass")).digest()


def pack_header(identity: bytes, label: Label, payload: memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, identity, label.key, label.is_snapshot, len(payload), zlib.crc32(payload))


def unpack(identity: bytes, label: Label, size: int, content: memoryview) -> memoryview:
    """The payload of a file's content, once it has proved to be the entry asked for."""
    if len(content) < HEADER.size:
        raise BadEntryError("it is truncated")
    magic, version, stored_identity, key, is_snapshot, stored_size, checksum = HEADER.unpack_from(content)
    payload = content[HEADER.size :]
    if magic != MAGIC:
        raise BadEntryError("it is not a cache entry")
    if version != VERSION:
        raise BadEntryError(f"its format is version {version}, and this ktlite reads version {VERSION}")
    if stored_identity != identity:
        raise BadEntryError("it belongs to another model or precision")
    if (key, is_snapshot) != (label.key, label.is_snapshot):
        raise BadEntryError("it holds another entry than its name says")
    if not len(payload) == stored_size == size:
        raise BadEntryError("it is truncated" if len(payload) < size else "its size is wrong")
    if zlib.crc32(payload) != checksum:
        raise BadEntryError("its checksum is wrong")
    return payload

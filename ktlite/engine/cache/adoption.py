"""Taking over a folder's entries that were written under a model's former, weaker identity."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from ktlite.engine.cache.entry_file import HEADER, TAG_BYTES, Label, parse_name
from ktlite.engine.cache.folder import SUBFOLDER

log = logging.getLogger(__name__)


def adopt_entries(folder: Path, former: bytes, current: bytes, files_changed_ns: int) -> None:
    """Both identities are digests. Afterwards the entries are this model's alone, whoever shares its former one.

    An entry from before the weight files last changed was computed from others. Later ones may continue its prefix, or
    come from a server that had loaded those others. So one such entry rules them all out.
    """
    try:
        entries = _list_entries(folder / SUBFOLDER, former[:TAG_BYTES])
    except OSError:
        return  # there is no folder yet, or `Folder` will say what is wrong with it
    if not entries:
        return
    if min(status.st_mtime_ns for _, _, status in entries) <= files_changed_ns:
        log.info("%d cache entries are older than the model's files, so they are not used", len(entries))
        return
    for path, label, status in entries:
        with suppress(OSError):  # another server was first, or the disk is read-only
            # The rename claims it. If the header is then left as it was, the entry is only a miss.
            renamed = path.rename(path.with_name(label._replace(identity_tag=current[:TAG_BYTES]).file_name))
            with renamed.open("r+b") as file:
                header = file.read(HEADER.size)
                file.seek(0)
                file.write(header.replace(former, current))
            os.utime(renamed, ns=(status.st_atime_ns, status.st_mtime_ns))  # its time of use decides when it leaves


def _list_entries(folder: Path, identity_tag: bytes) -> list[tuple[Path, Label, os.stat_result]]:
    if folder.lstat().st_uid != os.geteuid():
        return []
    entries = []
    with os.scandir(folder) as listing:
        for item in listing:
            label = parse_name(item.name)
            if label and label.identity_tag == identity_tag and item.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    entries.append((Path(item), label, item.stat()))
    return entries

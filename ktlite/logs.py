"""The one log. Every process writes its lines to the same stderr, under its own name."""

import logging
import re

WAITING = "ktlite.waiting"  # the logger of long waits. It keeps its level when a command quietens the rest
CLEAR_LINE = "\x1b[K"  # on a terminal, where a wait may be showing

_PART = re.compile(r"scheduler|pool\d+")  # with --in-process, these are threads


def start_logging(process: str, level: str = "info") -> None:
    def name_part(record: logging.LogRecord) -> bool:
        record.part = record.threadName if _PART.fullmatch(record.threadName or "") else process
        return True

    handler = logging.StreamHandler()
    handler.addFilter(name_part)
    clear = CLEAR_LINE if handler.stream.isatty() else ""
    logging.basicConfig(
        level=level.upper(), format=f"{clear}%(asctime)s %(levelname)s %(part)s: %(message)s", handlers=[handler]
    )
    logging.getLogger(WAITING).setLevel(level.upper())
    logging.captureWarnings(True)
    for chatty in ("asyncio", "filelock", "httpcore", "httpcore2", "httpx", "httpx2", "numba", "uvicorn"):
        logging.getLogger(chatty).setLevel(max(logging.WARNING, logging.getLogger().level))

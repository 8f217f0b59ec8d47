"""The one log. Every process writes its lines to the same stderr, under its own name."""

import logging
import re

_PART = re.compile(r"scheduler|pool\d+")  # with --in-process, these are threads


def start_logging(process: str) -> None:
    def name_part(record: logging.LogRecord) -> bool:
        record.part = record.threadName if _PART.fullmatch(record.threadName or "") else process
        return True

    handler = logging.StreamHandler()
    handler.addFilter(name_part)
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(part)s: %(message)s", handlers=[handler]
    )
    logging.captureWarnings(True)
    for chatty in ("httpx", "httpx2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)

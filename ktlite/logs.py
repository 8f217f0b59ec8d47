"""The one log. Every process writes its lines to the same stderr, under its own name."""

import logging


def start_logging(process: str) -> None:
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s %(levelname)s {process}: %(message)s")
    logging.captureWarnings(True)
    for chatty in ("httpx", "httpx2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)

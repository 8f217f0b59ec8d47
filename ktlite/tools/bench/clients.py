"""Several clients at once."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_clients(work: Callable[[Job], Result], jobs: Sequence[Job], clients: int) -> list[Result]:
    """Each client takes the next job as soon as it has ended its last. After an error, none is begun."""
    outcomes = [Future[Result]() for _ in jobs]
    pending = zip(jobs, outcomes, strict=True)
    lock = threading.Lock()
    failed = threading.Event()

    def take() -> tuple[Job, Future[Result]] | None:
        with lock:
            return None if failed.is_set() else next(pending, None)

    def client() -> None:
        for job, outcome in iter(take, None):
            try:
                outcome.set_result(work(job))
            except Exception as error:
                failed.set()
                outcome.set_exception(error)

    # Not an executor, whose threads would hold up Ctrl-C until their replies end.
    threads = [threading.Thread(target=client, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [outcome.result() for outcome in outcomes]  # any that was never begun comes after one that raises

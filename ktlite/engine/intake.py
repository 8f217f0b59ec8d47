"""Requests on their way into the engine. A grammar is compiled on another thread, so that no stream waits for it."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from ktlite.engine.engine import Engine
from ktlite.family.chat.constraint import STACK_BYTES, Constraint
from ktlite.messages import Generate


class Intake:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._compiling: dict[str, tuple[Generate, Future[Constraint | None]]] = {}
        self._compiler = ThreadPoolExecutor(1, "grammars")
        usual_stack = threading.stack_size(STACK_BYTES)
        self._compiler.submit(int)  # starts the thread
        threading.stack_size(usual_stack)

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def add(self, request: Generate) -> None:
        if request.grammar:
            self._compiling[request.id] = request, self._compiler.submit(self._compile, request)
        else:
            self._engine.add(request)

    def abort(self, request_id: str) -> None:
        if request_id in self._compiling:
            self._compiling.pop(request_id)[1].cancel()
        else:
            self._engine.abort(request_id)

    def add_compiled(self) -> None:
        for request, compiled in list(self._compiling.values()):
            if not compiled.done():
                return  # nor is any after it
            del self._compiling[request.id]
            self._engine.add(request, compiled)

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)

    def _compile(self, request: Generate) -> Constraint | None:
        constraint = self._engine.compile(request)
        if constraint:
            constraint.keep_spare(self._compiler)
        return constraint

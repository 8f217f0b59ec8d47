"""The engine behind its ZeroMQ pipes."""

import gc
import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import zmq

from cpu_experts.pool.pools import PoolError
from ktlite.config import Config
from ktlite.engine.assembly import open_engine
from ktlite.engine.compiling import compiling
from ktlite.engine.engine import Engine
from ktlite.engine.intake import Intake
from ktlite.engine.runner.memory import GpuMemory
from ktlite.engine.sleep import Sleeper
from ktlite.errors import KtliteError
from ktlite.messages import Abort, Addresses, Failed, FromEngine, Generate, Outputs, Sleep, WakeUp, from_frames

log = logging.getLogger(__name__)

_STATUS_INTERVAL_S = 0.5
_IDLE_POLL_MS = 250
_COMPILING_POLL_MS = 1


def run_engine(config: Config, folder: Path, sockets: Path) -> None:
    """Load the model and serve until `Shutdown`. The front end hears of any other end as `Failed`."""
    addresses = Addresses.inside(sockets)
    context = zmq.Context()
    requests = context.socket(zmq.PULL)
    replies = context.socket(zmq.PUSH)
    for pipe, address in ((requests, addresses.requests), (replies, addresses.replies)):
        pipe.hwm = 0
        pipe.connect(address)
    with ExitStack() as resources:
        resources.callback(context.destroy, linger=1000)
        # A failure is reported before the engine is closed, which takes long, and for ever on a hung GPU.
        try:
            with compiling("Starting the engine"):
                engine = resources.enter_context(open_engine(config, folder, sockets))
                _send(replies, engine.first_profile())
            gc.collect()
            gc.freeze()  # a full collection of torch's objects would stall decode for 100 ms
            resources.callback(gc.unfreeze)  # or Triton's bindings complain of leaks at exit
            _send(replies, engine.limits)
            memory = GpuMemory(engine.runner.lasting_tensors) if engine.runner.state.pages.is_cuda else None
            sleeper = Sleeper(engine, memory, config.idle_sleep)
            _serve(engine, resources.enter_context(closing(Intake(engine))), sleeper, requests, replies)
            _send_steps(engine, replies)
        except KtliteError as error:
            _send(replies, Failed(str(error)))
        except PoolError as error:
            _send(replies, Failed(f"The expert pools cannot go on: {error}."))
        except Exception as error:
            log.exception("The scheduler failed")
            _send(replies, Failed(f"The scheduler failed: {type(error).__name__}: {error}"))


def _serve(engine: Engine, intake: Intake, sleeper: Sleeper, requests: zmq.Socket, replies: zmq.Socket) -> None:
    reported = 0.0
    was_asleep = False
    while True:
        if engine.has_work or engine.rest():
            timeout_ms = 0
        else:
            timeout_ms = _COMPILING_POLL_MS if intake.is_compiling else _IDLE_POLL_MS
        while requests.poll(timeout_ms):
            timeout_ms = 0
            message = from_frames([frame.buffer for frame in requests.recv_multipart(copy=False)])
            if isinstance(message, Generate):
                if sleeper.wake_for(message.id):
                    intake.add(message)
            elif isinstance(message, Abort):
                intake.abort(message.id)
            elif isinstance(message, Sleep):
                sleeper.order_sleep(message.id)
            elif isinstance(message, WakeUp):
                sleeper.order_wake(message.id)
            else:
                return
        intake.add_compiled()
        sleeper.sleep_if_due(is_busy=engine.has_work or intake.is_compiling)
        if sleeper.is_asleep != was_asleep:  # before any answer, so that /health agrees with that
            was_asleep = sleeper.is_asleep
            _send_status(engine, sleeper, replies)
        if outputs := sleeper.take_outputs():
            _send(replies, Outputs(outputs))
        if engine.has_work and (outputs := engine.step()):
            _send(replies, Outputs(outputs))
        engine.runner.experts.host.pools.check()
        # The watchdog takes these as proof that the loop turns.
        if time.monotonic() - reported > _STATUS_INTERVAL_S:
            reported = time.monotonic()
            _send_steps(engine, replies)
            _send_status(engine, sleeper, replies)
        elif not engine.has_work:
            _send_steps(engine, replies)


def _send_status(engine: Engine, sleeper: Sleeper, replies: zmq.Socket) -> None:
    _send(replies, msgspec.structs.replace(engine.status(), asleep=sleeper.is_asleep))


def _send_steps(engine: Engine, replies: zmq.Socket) -> None:
    if steps := engine.take_steps():
        _send(replies, steps)


def _send(pipe: zmq.Socket, message: FromEngine) -> None:
    pipe.send(msgspec.msgpack.encode(message))

"""Run the service under uvicorn."""

import gc
import logging
import signal
import socket

import uvicorn

from expost.errors import InputError
from expost.serving.app import create_app
from expost.serving.dispatch import DirectDispatcher
from expost.serving.routes import answers, scoring
from expost.serving.service import Service

log = logging.getLogger(__name__)

DRAIN_SECONDS = 150
# Above the objects of all running requests, which the default of 2,000 would scan again and again.
GC_ALLOCATION_THRESHOLD = 50_000


def run_service(service: Service) -> None:
    """Open the port and serve until SIGTERM, which lets running requests finish.

    Raises:
        InputError: The address can't be bound.
        LogError: Decisions could be neither logged nor spilled at shutdown.
    """
    host, port = service.settings.host, service.settings.port
    config = uvicorn.Config(
        DirectDispatcher(create_app(service), [answers.router, scoring.router]),
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=config.backlog)
    except OSError as error:
        raise InputError(f"can't listen on {host}:{port}: {error.strerror}.") from None
    # The models are never freed, and a full collection over their objects would stall requests.
    gc.freeze()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # uvicorn raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    mode = " in observe mode: nothing is withheld" if service.settings.observe else ""
    log.info("Serving at http://%s:%d/v1%s", host, listener.getsockname()[1], mode)
    try:
        uvicorn.Server(config).run([listener])
    finally:
        # Otherwise extension modules report the frozen objects as leaks at exit.
        gc.unfreeze()
        # A forced exit skips the lifespan's shutdown, which also can't set the exit status.
        service.writer.spill()

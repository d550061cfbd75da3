"""OpenTelemetry spans. They hold no prompt, candidate or error message."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from expost.serving.result import RoutingResult

# Any other stage's span has the stage's name.
SPAN_NAMES = {"generate": "draw"}
TRACED_FIELDS = "id policy policy_version action probability samples tokens model".split()


class Tracer:
    """Exports spans by OTLP over HTTP, configured by the standard `OTEL_*` variables."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "expost"}).merge(OTELResourceDetector().detect())
        # A global provider would also turn on FastAPI's telemetry, which exports error messages.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("expost")

    @contextmanager
    def trace_decision(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Open a `decide` span, as a child of the `traceparent` in `headers` if there is one."""
        with self._tracer.start_as_current_span(
            "decide",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except BaseException as error:
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                raise

    def record_stage(self, stage: str, seconds: float) -> None:
        """Add a child span for a stage that took `seconds` and has just ended."""
        start_time = time.time_ns() - int(seconds * 1e9)
        self._tracer.start_span(SPAN_NAMES.get(stage, stage), start_time=start_time).end()

    def record_result(self, result: RoutingResult) -> None:
        """Set the attributes of the current `decide` span."""
        span = trace.get_current_span()
        for name, value in result.details.items():
            if name in TRACED_FIELDS and isinstance(value, str | int | float):
                span.set_attribute(f"expost.{name}", value)

    def close(self) -> None:
        """Export the buffered spans."""
        self._provider.shutdown()

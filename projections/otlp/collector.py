"""Handing spans to the official OTLP/HTTP exporter, and telling when it could not deliver them."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing
from logging.handlers import BufferingHandler
from typing import Any
from urllib.parse import urlsplit

from kernel.errors import InvalidInput, KernelError, missing_extra
from kernel.events import Record, Score
from kernel.formats.rendering import encodable
from kernel.redaction.masking import mask, redact

from ..reports.run_counts import shown
from ..reports.tables import micros
from .attributes import Attributes
from .spans import Span

try:
    from opentelemetry import trace
    from opentelemetry.attributes import BoundedAttributes
    from opentelemetry.exporter.otlp.proto.http import trace_exporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits
    from opentelemetry.sdk.trace.export import SpanExportResult
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
except ImportError as error:
    raise missing_extra("otlp", "Sending spans") from error

_MOST_SPANS, _MOST_CHARACTERS = 512, 1_000_000
_LARGEST = 2**63 - 1
_SCOPE = InstrumentationScope("agent-event-kernel", None, "https://opentelemetry.io/schemas/1.41.1")


class Undelivered(KernelError):
    """The collector is down, or refuses."""


class Collector:
    """With `content`, spans carry text."""

    def __init__(self, endpoint: str | None, content: bool) -> None:
        self.url, self.content = _url(endpoint), content
        try:
            self._resource = Resource.create()
            self._longest = SpanLimits().max_span_attribute_length
        except ValueError as error:
            raise InvalidInput(f"{error}. Correct it, or unset it.") from None

    def send(self, spans: Iterable[Span]) -> int:
        """Gives how many there were, once the collector has taken them all."""
        batch: list[ReadableSpan] = []
        count = size = 0
        with closing(_Exporter(self.url)) as exporter:
            for span in spans:
                batch.append(ready := self._readable(span))
                count += 1
                size += sum(len(v) for v in (ready.attributes or {}).values() if type(v) is str)
                if len(batch) == _MOST_SPANS or size > _MOST_CHARACTERS:
                    exporter.deliver(batch)
                    batch, size = [], 0
            if batch:
                exporter.deliver(batch)
        return count

    def _readable(self, span: Span) -> ReadableSpan:
        def context(id: int) -> trace.SpanContext:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            return trace.SpanContext(span.place.trace or 0, id, False, sampled)

        # A child's spans are part of the conversation that began it.
        conversation = span.place.runs[0][0] if span.place.runs else span.last.session
        found = span.attributes | {
            "gen_ai.conversation.id": mask(conversation),
            "kernel.session": mask(span.last.session),
        }
        status = trace.Status()
        if "error.type" in found:
            message = mask(span.error)[:1000] if self.content and span.error else None
            status = trace.Status(trace.StatusCode.ERROR, encodable(message))
        is_model = found["gen_ai.operation.name"] == "chat"
        return ReadableSpan(
            encodable(span.name),
            context(span.id),
            context(span.place.under) if span.place.under else None,
            self._resource,
            self._sendable(found | span.content() if self.content else found),
            [self._evaluation(record) for record in span.scores],
            kind=trace.SpanKind.CLIENT if is_model else trace.SpanKind.INTERNAL,
            status=status,
            start_time=_nanos(span.start),
            end_time=_nanos(max(span.start, span.end)),
            instrumentation_scope=_SCOPE,
        )

    def _evaluation(self, record: Record) -> Event:
        score = record.event
        assert isinstance(score, Score)
        found: Attributes = {
            "gen_ai.evaluation.name": score.name,
            "gen_ai.evaluation.explanation": redact(score).comment if self.content else None,
        }
        if isinstance(score.value, str):
            found["gen_ai.evaluation.score.label"] = shown(score.name, score.value)
        else:
            found["gen_ai.evaluation.score.value"] = float(score.value)
        return Event("gen_ai.evaluation.result", self._sendable(found), _nanos(micros(record.at)))

    def _sendable(self, found: Attributes) -> Any:
        """One value that protobuf cannot hold would fail its whole batch, at every try."""
        kept = {
            name: value
            for name, value in encodable(found).items()
            if value is not None and not (type(value) is int and abs(value) > _LARGEST)
        }
        return BoundedAttributes(attributes=kept, max_value_len=self._longest)


class _Exporter:
    def __init__(self, url: str) -> None:
        self._exporter = trace_exporter.OTLPSpanExporter(url)
        self._where = urlsplit(url).netloc.rpartition("@")[2]

    def deliver(self, batch: list[ReadableSpan]) -> None:
        # The exporter tells the cause of a failure only to its logger.
        logger, heard = logging.getLogger(trace_exporter.__name__), BufferingHandler(1000)
        logger.addHandler(heard)
        try:
            result = self._exporter.export(batch)
        finally:
            logger.removeHandler(heard)
        if result is not SpanExportResult.SUCCESS:
            cause = mask(heard.buffer[0].getMessage()).rstrip(".") if heard.buffer else "no answer"
            raise Undelivered(
                f"The collector at {self._where} did not take the spans ({cause}). Check that it "
                "is up and takes OTLP over HTTP, and any key in OTEL_EXPORTER_OTLP_HEADERS."
            )

    def close(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]


def _url(endpoint: str | None) -> str:
    """The address of traces. It is worked out here because a checkpoint is kept for each."""
    base = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or trace_exporter.DEFAULT_ENDPOINT
    usual = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base.rstrip('/')}/v1/traces"
    url = usual if endpoint is None else endpoint
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InvalidInput(f"{url!r} is no endpoint. Give a URL such as http://localhost:4318.")
    bare = endpoint is not None and parts.path in ("", "/") and not parts.query
    return f"{url.rstrip('/')}/v1/traces" if bare else url


def _nanos(micros: int) -> int:
    return min(max(micros * 1000, 1), _LARGEST)

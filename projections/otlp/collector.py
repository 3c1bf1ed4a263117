"""Handing spans to the official OTLP/HTTP exporter, and telling when it could not deliver them."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from logging.handlers import BufferingHandler
from typing import Any
from urllib.parse import urlsplit

from kernel.errors import InvalidInput, KernelError, missing_extra
from kernel.events import Record, Score
from kernel.formats import encodable
from kernel.redaction import mask, redact

from ..reports.tables import micros, shown
from ..wording import counted
from .spans import Attributes, Span

try:
    import requests
    from google.protobuf import json_format, message
    from opentelemetry import trace
    from opentelemetry.attributes import BoundedAttributes
    from opentelemetry.exporter.otlp.proto.http import trace_exporter
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
except ImportError as error:
    raise missing_extra("otlp", "Sending spans") from error

_MOST_SPANS, _MOST_BYTES = 512, 1_000_000
_LARGEST = 2**63 - 1
_SCOPE = InstrumentationScope("agent-event-kernel", None, "https://opentelemetry.io/schemas/1.41.1")


class Undelivered(KernelError):
    """The collector is down, or refuses."""


class Rejected(KernelError):
    """The collector will never take some spans whole, so they are not sent again."""


class Collector:
    """With `content`, spans carry text."""

    def __init__(self, endpoint: str | None, content: bool) -> None:
        self.url, self.content = _url(endpoint), content
        self._rejected, self._why, self._shortened = 0, "", 0
        try:
            self._resource = Resource.create()
            self._longest = SpanLimits().max_span_attribute_length
        except ValueError as error:
            raise InvalidInput(f"{error}. Correct it, or unset it.") from None

    def send(self, spans: Iterable[Span]) -> int:
        """Gives how many the collector took, once it has answered for them all."""
        batch: list[tuple[Span, ReadableSpan]] = []
        count = size = 0
        with closing(_Exporter(self.url)) as exporter:
            for span in spans:
                ready = self._readable(span, self.content)
                texts = (text for text in (ready.attributes or {}).values() if type(text) is str)
                own = sum(len(text.encode()) for text in texts)
                if len(batch) == _MOST_SPANS or (batch and size + own > _MOST_BYTES):
                    count += self._deliver(exporter, batch)
                    batch, size = [], 0
                batch.append((span, ready))
                size += own
            return count + self._deliver(exporter, batch) if batch else count

    def raise_for_losses(self) -> None:
        """Raises `Rejected` for what was lost since this was last called."""
        losses = []
        if self._rejected:
            why = mask(" ".join(self._why.split()))[:200].rstrip(".") or "it gave no reason"
            losses.append(
                f"The collector rejected {counted(self._rejected, 'span')} ({why}). "
                "Mend that, then send those runs again with `kernel otlp --since`."
            )
        if self._shortened:
            losses.append(
                f"{counted(self._shortened, 'span')} went without content, which was too large "
                "for the collector. Set OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
            )
        self._rejected = self._shortened = 0
        if losses:
            raise Rejected(" ".join(losses))

    def _deliver(self, exporter: "_Exporter", batch: list[tuple[Span, ReadableSpan]]) -> int:
        try:
            rejected, why = exporter.deliver([ready for _, ready in batch])
        except _TooLarge:
            if half := len(batch) // 2:
                return self._deliver(exporter, batch[:half]) + self._deliver(exporter, batch[half:])
            rejected, why = exporter.deliver([self._readable(batch[0][0], content=False)])
            self._shortened += 1
        self._rejected, self._why = self._rejected + rejected, why if rejected else self._why
        return len(batch) - rejected

    def _readable(self, span: Span, content: bool) -> ReadableSpan:
        def context(id: int) -> trace.SpanContext:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            return trace.SpanContext(span.place.trace or 0, id, False, sampled)

        # A child's spans are part of the conversation that began it.
        conversation = span.place.turns[0].session if span.place.turns else span.last.session
        found = span.attributes | {
            "gen_ai.conversation.id": mask(conversation),
            "kernel.session": mask(span.last.session),
        }
        status = trace.Status()
        if "error.type" in found:
            cause = mask(span.error)[:1000] if content and span.error else None
            status = trace.Status(trace.StatusCode.ERROR, encodable(cause))
        is_model = found["gen_ai.operation.name"] == "chat"
        return ReadableSpan(
            encodable(span.name),
            context(span.id),
            context(span.place.under) if span.place.under else None,
            self._resource,
            self._sendable(found | span.content() if content else found),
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


class _TooLarge(Undelivered):
    """The collector may take it in smaller pieces."""


class _Http(requests.Session):
    """Keeps the last answer. The exporter takes even a redirect for success, and reads no body."""

    asked = False
    answer: requests.Response | None = None

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        self.asked, self.answer = True, None
        self.answer = super().send(request, **options | {"allow_redirects": False})
        return self.answer


class _Exporter:
    def __init__(self, url: str) -> None:
        self._http = _Http()
        self._exporter = trace_exporter.OTLPSpanExporter(url, session=self._http)
        self._where = urlsplit(url).netloc.rpartition("@")[2]

    def deliver(self, batch: list[ReadableSpan]) -> tuple[int, str]:
        """Gives how many of them the collector rejected, and its reason."""
        # The exporter tells the cause of a failure only to its logger.
        logger, heard = logging.getLogger(trace_exporter.__name__), BufferingHandler(1000)
        logger.addHandler(heard)
        self._http.asked, self._http.answer = False, None
        try:
            self._exporter.export(batch)
        except requests.RequestException as error:  # Older exporters let these through.
            logger.error("%s", error)
        finally:
            logger.removeHandler(heard)
        answer = self._http.answer
        if answer is None:
            cause = mask(heard.buffer[0].getMessage()).rstrip(".") if heard.buffer else "no answer"
        elif answer.status_code >= 300:
            cause = f"HTTP {answer.status_code} {answer.reason}"
        elif answer.content.lstrip().lower().startswith((b"<!doctype html", b"<html")):
            cause = "it answered with a web page"
        else:
            rejected, why = _rejection(answer)
            return min(max(rejected, 0), len(batch)), why
        # The exporter has a limit of its own, over which it asks nothing.
        too_large = not self._http.asked or (answer is not None and answer.status_code == 413)
        raise (_TooLarge if too_large else Undelivered)(
            f"The collector at {self._where} did not take the spans ({cause}). Check that it "
            "is up and takes OTLP over HTTP, and any key in OTEL_EXPORTER_OTLP_HEADERS."
        )

    def close(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]


def _rejection(answer: requests.Response) -> tuple[int, str]:
    parsed = trace_service_pb2.ExportTraceServiceResponse()
    # Many services answer a success with a body of their own.
    with suppress(message.DecodeError, json_format.ParseError):
        if "json" in answer.headers.get("content-type", ""):
            json_format.Parse(answer.text, parsed, ignore_unknown_fields=True)
        else:
            parsed.ParseFromString(answer.content)
    return parsed.partial_success.rejected_spans, parsed.partial_success.error_message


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

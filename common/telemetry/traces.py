"""Opens a tracer for --otlp-endpoint. OpenTelemetry is imported only if that flag is given."""

from urllib.parse import urlsplit

from common.telemetry.spans import Tracer

_PATH = "/v1/traces"


def traces_url(endpoint: str) -> str:
    """From --otlp-endpoint, which may or may not end in the path for traces."""
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    # The value is not repeated, since it may hold a password.
    if not valid or url.query or url.fragment or endpoint.split() != [endpoint]:
        raise ValueError("--otlp-endpoint takes an OTLP/HTTP collector's URL, as http://host:4318")
    if "@" in url.netloc:
        raise ValueError("--otlp-endpoint takes no credentials: set $OTEL_EXPORTER_OTLP_HEADERS")
    return endpoint.rstrip("/").removesuffix(_PATH) + _PATH


def check_tracing(endpoint: str | None) -> None:
    """Fail as `open_tracer` would, without starting a thread."""
    if endpoint is None:
        return
    traces_url(endpoint)
    try:
        import common.telemetry.otlp  # noqa: F401
    except ImportError as error:
        raise ValueError(
            "--otlp-endpoint needs the packages opentelemetry-sdk and "
            f"opentelemetry-exporter-otlp-proto-http: {error}"
        ) from None


def open_tracer(endpoint: str | None, service: str) -> Tracer | None:
    if endpoint is None:
        return None
    check_tracing(endpoint)
    from common.telemetry.otlp import OtlpTracer

    return OtlpTracer(traces_url(endpoint), service)

"""The router's settings. Each field is one flag of `router`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from typer import Option

from common.telemetry.logs import LogFormat, LogLevel
from common.wire.media import MAX_MEDIA_BYTES
from router.core.policy import Routing
from router.environment import ADMIN_KEY_VARIABLES, API_KEY_VARIABLES, checked_key
from router.media.files import MediaLimits
from router.text.chat import ReasoningParser, ToolParser

MAX_TTFT_TARGET_MS = 3_600_000

_ADDRESSES = "Repeat it, or give a comma list. A name means every address that it resolves to."


@dataclass(frozen=True)
class RouterSettings:
    prefill: Annotated[
        list[str] | None, Option(help=f"A prefill worker's host:port. {_ADDRESSES}")
    ] = None
    decode: Annotated[
        list[str] | None, Option(help=f"A decode worker's host:port. {_ADDRESSES}")
    ] = None

    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000
    processes: Annotated[int, Option(min=1, help="Router processes that share the port.")] = 1

    policy: Annotated[
        Routing, Option(help="How workers are chosen. All but adaptive keep the roles apart.")
    ] = "adaptive"
    ttft_target_ms: Annotated[
        int,
        Option(
            min=0,
            max=MAX_TTFT_TARGET_MS,
            help="The TTFT that clients accept. Within it, a stream begins only when it can go on "
            "without a pause. 0: no target.",
        ),
    ] = 0
    local_prefill_tokens: Annotated[
        int,
        Option(
            min=0,
            max=2**31 - 1,
            help="A decode worker that caches all but so many tokens computes them. 0: never.",
        ),
    ] = 512
    cache_index_pages: Annotated[
        int, Option(min=0, help="Most cached pages that one process keeps track of. 0: none.")
    ] = 1_000_000
    auto_balance: Annotated[
        bool, Option(help="Switch workers to the role that stays the bottleneck.")
    ] = False
    balance_seconds: Annotated[
        float, Option(min=1, help="How long a role must stay the bottleneck for that.")
    ] = 30.0
    state_dir: Annotated[
        Path | None,
        Option(
            exists=True,
            file_okay=False,
            writable=True,
            help="Keep weight updates and loaded adapters here, to outlast a full restart.",
        ),
    ] = None

    chat_template: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A Jinja file to use in place of the model's."),
    ] = None
    tool_parser: Annotated[
        ToolParser,
        Option(help="The format of the model's tool calls."),
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser, Option(help="How the model marks its thinking.")
    ] = "auto"

    allowed_media_domains: Annotated[
        list[str] | None,
        Option(help="Fetch pictures and videos from this host[:port]. Repeat it, or use commas."),
    ] = None
    max_media_bytes: Annotated[
        int,
        Option(min=1, max=MAX_MEDIA_BYTES, help="Most bytes in a prompt's pictures and videos."),
    ] = MediaLimits.max_media_bytes
    max_media_files: Annotated[
        int, Option(min=0, help="Most pictures and videos in a request.")
    ] = MediaLimits.max_media_files
    max_media_pixels: Annotated[
        int, Option(min=1, max=89_000_000, help="Most pixels in a picture, or in a video's frame.")
    ] = MediaLimits.max_media_pixels
    max_video_frames: Annotated[
        int, Option(min=1, help="Most frames in a video. One beyond full HD counts as several.")
    ] = MediaLimits.max_video_frames
    max_image_tokens: Annotated[
        int | None, Option(min=1, help="Scale pictures down to about so many tokens.")
    ] = None

    response_store: Annotated[
        str,
        Option(help="Where /v1/responses stores: embedded, none, or redis://host:port to share."),
    ] = "embedded"
    response_store_bytes: Annotated[
        int, Option(min=1024, help="The store's size. Responses unused for longest make room.")
    ] = 256 << 20
    response_store_seconds: Annotated[
        float, Option(min=1, max=10**9, help="How long a response is stored at most.")
    ] = 86400.0

    api_key: Annotated[
        str | None,
        Option(
            envvar=API_KEY_VARIABLES,
            callback=checked_key,
            help="The bearer token that clients need.",
        ),
    ] = None
    admin_key: Annotated[
        str | None,
        Option(
            envvar=ADMIN_KEY_VARIABLES,
            callback=checked_key,
            help="The bearer token for workers, caches and weights.",
        ),
    ] = None
    cors_origin: Annotated[
        list[str] | None,
        Option(help="Let pages of this origin, or * for all, call the API. It may be repeated."),
    ] = None
    tls_cert_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Serve HTTPS with this PEM chain.")
    ] = None
    tls_key_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The certificate's private key.")
    ] = None
    secret_file: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The cluster secret. Default: $BATON_SECRET."),
    ] = None

    max_requests: Annotated[
        int, Option(min=1, help="Most open requests in one process; a choice counts as one.")
    ] = 4096
    max_open_bytes: Annotated[
        int, Option(min=1, help="Most bytes in the bodies of those requests. More get a 429.")
    ] = 256 << 20
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request body.")] = 8 << 20
    max_unread_bytes: Annotated[
        int, Option(min=1, help="A client that is this far behind its stream is disconnected.")
    ] = 1 << 20
    max_worker_deaths: Annotated[
        int,
        Option(min=1, help="A request fails once so many workers in a row died on it alone."),
    ] = 3

    worker_wait: Annotated[
        float, Option(min=0, help="Seconds that a request waits while no worker can serve it.")
    ] = 60.0
    prefill_wait: Annotated[
        float,
        Option(min=0, help="At start-up, seconds that decode workers wait for a prefill worker."),
    ] = 30.0
    client_timeout: Annotated[
        float,
        Option(min=0.1, help="Seconds that a client may take to send a request, or read nothing."),
    ] = 60.0
    drain_timeout: Annotated[
        float, Option(min=0, help="Seconds to finish requests after SIGTERM or Ctrl-C.")
    ] = 25.0
    access_log: Annotated[bool, Option(help="Log a line for each request, without its text.")] = (
        True
    )
    log_level: Annotated[LogLevel, Option(help="The least severe messages to log.")] = "info"
    log_format: Annotated[LogFormat, Option(help="json: one object a line.")] = "text"
    otlp_endpoint: Annotated[
        str | None, Option(help="Send traces to this OTLP/HTTP collector: http://host:4318.")
    ] = None

    @property
    def media_limits(self) -> MediaLimits:
        return MediaLimits(**{each.name: getattr(self, each.name) for each in fields(MediaLimits)})

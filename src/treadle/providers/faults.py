"""One table that says what an error means, whether it came as a status or inside a stream."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import pycurl

from treadle.kernel.errors import Fault, ProviderError
from treadle.providers.endpoint import Endpoint
from treadle.providers.transport import TransferFailed

IN_STREAM = 200
LONGEST_MESSAGE = 600

# The first row that matches decides: one of its statuses, or its pattern anywhere in the body.
TABLE: tuple[tuple[Fault, tuple[int, ...], str], ...] = (
    (
        "quota",
        (402,),
        r"insufficient_quota|credit_balance_exhausted|billing_hard_limit_reached|_spend_limit_(exceeded|reached)"
        r"|organization_usage_limit_exceeded|credit balance is too low|API usage limits|quotaId\W+[\w-]*PerDay",
    ),
    ("malformed_call", (), r"tool_use_failed|error parsing tool call|failed to parse tool call"),
    ("image", (), r"images? (exceeds|is too large|too large|dimensions)"),
    (
        "overflow",
        (413,),
        r"prompt is too long|context_length_exceeded|exceeds? the (available )?context (window|size|length|limit)"
        r"|input token count.{0,40}exceeds the maximum|maximum (context|prompt) length|exceed_context_size"
        r"|reduce the length of the messages|(greater|longer) than the context length|exceeded max context length"
        r"|exceed context limit|context size has been exceeded|request too large for|input is too long",
    ),
    ("transient", (408, 409, 429), r"rate_limit_(error|exceeded)|overloaded"),
    ("auth", (401,), r"API_KEY_INVALID|invalid_api_key|authentication_error|(incorrect|invalid) api key"),
    ("refusal", (), r"content_filter|content_policy_violation|content management policy|flagged (as|for|by)"),
    ("auth", (403,), r"permission_error"),
    ("image", (), r"image|multimodal|\bvision\b"),
    ("rejected", (501, 505), r"invalid_request_error|not_found_error|invalid_prompt|roles must alternate"),
    ("transient", (IN_STREAM, *range(500, 600)), r"server_error"),
)
_REMEDIES = {
    "auth": " It needs a valid key. {}",
    "quota": " Add credit or wait for the quota to renew, or go on with another --model.",
}
_CERTIFICATE = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE)
_ABSENT = (pycurl.E_COULDNT_CONNECT, pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY)
_HOPELESS = (pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL)


class RateLimited(ProviderError):
    """Other threads that use the model would meet the same limit."""


class Unreachable(ProviderError):
    """Nothing answers at the address."""


def classify(endpoint: Endpoint, status: int, body: bytes, headers: Mapping[str, str], sent: int = 0) -> ProviderError:
    """`sent` is the size of the request in bytes."""
    text = body.decode(errors="replace")
    if text.lstrip().startswith("<"):  # a gateway's page, of which only the title is about the failure
        text = title[1] if (title := re.search("<title>([^<]*)", text, re.IGNORECASE)) else ""
    try:
        parsed = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        parsed = None
    error = _innermost(parsed)
    if isinstance(problems := error.get("detail"), list):  # FastAPI's form, with each input that it disliked
        error = {"detail": "; ".join(f"{p.get('msg')} at {p.get('loc')}" for p in problems if isinstance(p, dict))}
    if error:  # what surrounds it may echo the request, whose words must not decide
        text = msgspec.json.encode(error).decode()
    if status == IN_STREAM and isinstance(code := error.get("code"), int) and code >= 400:
        status = code
    rows = (
        fault for fault, statuses, pattern in TABLE if status in statuses or re.search(pattern, text, re.IGNORECASE)
    )
    fault: Fault = next(rows, "rejected")
    allowance = re.search(r'InputTokens.{0,400}?"quotaValue":"(\d{1,12})', text)
    if allowance and sent // 4 > int(allowance[1]):
        fault = "overflow"  # larger than a whole minute's allowance, so waiting never helps
    if fault in ("transient", "rejected") and (advice := headers.get("x-should-retry")):
        fault = "transient" if advice == "true" else "rejected"
    said = " ".join((" ".join(_messages(error)) or text).split())[:LONGEST_MESSAGE].rstrip(".") or "no reason given"
    how = "failed" if status == IN_STREAM else f"answered {status}"
    remedy = _REMEDIES.get(fault, " Check the model's name and the base_url." if status in (404, 301, 308) else "")
    message = f"{endpoint.name} {how}: {said}.{remedy.format(endpoint.key_advice)}"
    kind = RateLimited if status == 429 or "rate_limit" in text else ProviderError
    return kind(message, fault, _retry_after(headers, text))


def broken(endpoint: Endpoint, failure: TransferFailed) -> ProviderError:
    message = f"The connection to {endpoint.name} failed: {str(failure).rstrip('.')}."
    if failure.code in _ABSENT:
        return Unreachable(f"{message} Check that it is running, and its address.", "transient")
    if failure.code in _CERTIFICATE:
        return ProviderError(f"{message} To trust another authority, set SSL_CERT_FILE.")
    return ProviderError(message, "rejected" if failure.code in _HOPELESS else "transient")


def _innermost(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if not isinstance(body, dict):
        return {}
    return _innermost(body.get("error")) or _innermost(body.get("response")) or body


def _messages(error: dict[str, Any]) -> Iterator[str]:
    upstream = metadata.get("raw") if isinstance(metadata := error.get("metadata"), dict) else None
    return (text for text in (*map(error.get, ("message", "error", "detail")), upstream) if isinstance(text, str))


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    if value:
        from email.utils import parsedate_to_datetime

        with suppress(ValueError):
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    delay = re.search(r'(?:"retryDelay":"|try again in )(\d{1,12}(?:\.\d+)?)s', body)
    return float(delay[1]) if delay else None

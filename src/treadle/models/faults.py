"""One table that says what an error means, whether it came as a status or inside a stream."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
import pycurl

from treadle.base.http import TransferFailed
from treadle.kernel.errors import Fault, InvalidRequest, ProviderError, RateLimited, Unreachable
from treadle.models.endpoint import Endpoint
from treadle.models.protocols.reader import at

IN_STREAM = 200
MAX_MESSAGE_CHARS = 600

# The first row that matches decides: one of its statuses, or its pattern anywhere in the body.
TABLE: tuple[tuple[Fault, tuple[int, ...], str], ...] = (
    ("malformed_call", (), r"tool_use_failed|output_parse_failed|error parsing tool call|failed to parse tool call"),
    (
        "quota",
        (402,),
        r"insufficient[_ ](quota|balance|credits)|credit_balance_exhausted|billing_hard_limit_reached"
        r"|_spend_limit_(exceeded|reached)|usage_limit_(exceeded|reached)|credit balance is too low|API usage limits"
        r"|quotaId\W+[\w-]*PerDay|spending (limit|cap)|credits are depleted|models-per-day|key limit exceeded"
        r"|exceeded_current_quota|have any credits|billing_error",
    ),
    ("image", (), r"images? (exceeds|is too large|too large|dimensions)|image_content_policy"),
    (
        "overflow",
        (413,),
        r"(prompt|input) is too long|context[_ ](length|window)[_ ]exceeded|exceed_context_size"
        r"|exceeds? (the )?(available )?context (window|size|length|limit)|maximum (context|prompt|model) length"
        r"|input token count.{0,40}exceeds the maximum|reduce the length of the (messages|input)"
        r"|(greater|longer) than the (model's )?context length|exceeded (max context length|model token limit)"
        r"|context size has been exceeded|context (window exceeds|overflows)|request too large for"
        r"|input tokens exceed the configured limit|prompt (too long|exceeds max length)|configured context size"
        r"|maximum allowed input length|range of input length",
    ),
    ("transient", (408, 409, 429, 498, 503, 504, 529), r"rate_limit_(error|exceeded)|overloaded"),
    ("auth", (401,), r"API_KEY_INVALID|invalid_api_key|authentication_error|(incorrect|invalid) api key"),
    ("rejected", (), r"misalignment_policy"),  # for the user to judge, and not for another model to carry on
    (
        "refusal",
        (),
        r"content.filter|content_policy_violation|content management policy|(bio|cyber)_policy|flagged (as|for|by)"
        r'|Content Exists Risk|"error_type":"refusal"',
    ),
    ("auth", (403,), r"permission_error"),
    ("image", (), r"(?<![-/])(image|multimodal|\bvision\b)(?!s?-)"),  # but not within a model's name
    (
        "rejected",
        (501, 505),
        r"invalid_request_error|not_found_error|model_not_found|invalid_prompt|data_residency|roles must alternate"
        r"|requires --jinja|requires more system memory|validationException|subscription_sharing_unsupported",
    ),
    ("transient", (IN_STREAM, *range(500, 600)), r"server_error"),
)
_REMEDIES = {
    "auth": " It needs a valid key. {}",
    "quota": " Add credit or wait for the quota to renew, or go on with another --model.",
}
_CERTIFICATE = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE)
_UNRESOLVED = (pycurl.E_COULDNT_RESOLVE_HOST, pycurl.E_COULDNT_RESOLVE_PROXY)
_ABSENT = (*_UNRESOLVED, pycurl.E_COULDNT_CONNECT, pycurl.E_SSL_CONNECT_ERROR)
_MISPLACED = (301, 302, 303, 307, 308, 404, 405)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(?:\d{1,12}(?:\.\d+)?(?:ms|[hms]))+"
_HOPELESS = (pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL)


def classify(endpoint: Endpoint, status: int, body: bytes, headers: Mapping[str, str], sent: int = 0) -> ProviderError:
    """The error that a server's answer stands for. `sent` is the size of the request in bytes."""
    text, said = _read(body)
    if (in_stream := status == IN_STREAM) and (code := re.search(r'"(?:status_)?code":"?([45]\d\d)\b', text)):
        status = int(code[1])
    rows = (fault for fault, statuses, words in TABLE if status in statuses or re.search(words, text, re.IGNORECASE))
    fault: Fault = next(rows, "rejected")
    allowance = re.search(r'InputTokens.{0,400}?"quotaValue":"(\d{1,12})', text)
    if allowance and sent // 4 > int(allowance[1]):
        fault = "overflow"  # larger than a whole minute's allowance, so waiting never helps
    if fault in ("transient", "rejected") and (advice := headers.get("x-should-retry")):
        fault = "transient" if advice == "true" else "rejected"
    how = "failed" if status == IN_STREAM else f"answered {status}"
    remedy = _REMEDIES.get(fault, " Check the model's name and the base_url." if status in _MISPLACED else "")
    message = f"{endpoint.name} {how}: {said}.{remedy.format(endpoint.key_advice)}"
    kind = RateLimited if status == 429 or re.search("rate_limit|throttlingException", text) else ProviderError
    if fault == "rejected" and status in (400, 422) and not in_stream:
        kind = InvalidRequest
    wait = _retry_after(headers, text)
    if wait is None and (kind is RateLimited or fault == "quota"):
        wait = _until_reset(headers, text)
    return kind(message, fault, wait)


def broken(endpoint: Endpoint, failure: TransferFailed) -> ProviderError:
    message = f"The connection to {endpoint.name} failed: {str(failure).rstrip('.')}."
    if failure.code in _ABSENT:
        return Unreachable(f"{message} Check that it is running, and its address.", "transient")
    if failure.code in _CERTIFICATE:
        return ProviderError(f"{message} To trust another authority, set SSL_CERT_FILE.")
    return ProviderError(message, "rejected" if failure.code in _HOPELESS else "transient")


def _read(body: bytes) -> tuple[str, str]:
    """The part of a body that tells what kind of error it is, and the part to show."""
    text = body.decode(errors="replace")
    if text.lstrip().startswith("<"):  # a gateway's page, of which only the title is about the failure
        text = title[1] if (title := re.search("<title>([^<]*)", text, re.IGNORECASE)) else ""
    try:
        error = _innermost(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        error = {}
    # An error may echo the request or the reply, whose words must not decide.
    error.pop("failed_generation", None)
    if isinstance(problems := error.get("detail"), list):  # FastAPI's form, with each input that it disliked
        error = {"detail": "; ".join(f"{p.get('msg')} at {p.get('loc')}" for p in problems if isinstance(p, dict))}
    if error:
        text = msgspec.json.encode(error).decode()
    messages = (*map(error.get, ("message", "error", "detail")), at(error, "metadata", "raw"))
    said = " ".join(message for message in messages if isinstance(message, str)) or text
    return text, " ".join(said.split())[:MAX_MESSAGE_CHARS].rstrip(".") or "no reason given"


def _innermost(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        return _innermost(body[0])
    if not isinstance(body, dict):
        return {}
    return next(filter(None, (_innermost(body.get(key)) for key in ("error", "response", "message"))), body)


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    if value:
        from email.utils import parsedate_to_datetime  # noqa: PLC0415

        with suppress(ValueError):
            return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    delay = re.search(f'(?:"retryDelay":"|try again in )({_DURATION})', body)
    return _seconds_until(delay[1]) if delay else None


def _until_reset(headers: Mapping[str, str], body: str) -> float | None:
    """The seconds until every limit that is used up has been renewed. The headers name the other limits too."""
    if field := re.search(r'"resets_in_seconds":(\d{1,12})', body) or re.search(r'"resets_at":"?([\w:.+-]+)', body):
        return _seconds_until(field[1])
    resets = (name for name in headers if "ratelimit" in name and "reset" in name)
    spent = (name for name in resets if headers.get(name.replace("reset", "remaining"), "0") == "0")
    rejected = (name for name in spent if headers.get(name.replace("reset", "status"), "rejected") == "rejected")
    return max(filter(None, (_seconds_until(headers[name]) for name in rejected)), default=None)


def _seconds_until(when: str) -> float | None:
    """`when` is a duration such as `6m0s`, a date, or a number: of seconds, or of seconds or ms since 1970."""
    if re.fullmatch(_DURATION, when):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(r"([\d.]+)(ms|[hms])", when))
    if re.fullmatch(r"\d{1,15}(\.\d+)?", when):
        number = float(when)
        return number if number < 1e9 else max(0, (number if number < 1e12 else number / 1000) - time.time())
    with suppress(ValueError):
        return max(0, datetime.fromisoformat(when).timestamp() - time.time())
    return None

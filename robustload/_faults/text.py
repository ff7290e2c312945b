"""Text that is safe to show and to store: no secret, and nothing that acts on a terminal.

Every record of the `robustload` logger passes through `_clean`, from the import of this module on.
"""

import logging
import re

_LONGEST_LINE = 600
_MASK = "***"
_USER = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
_QUERY = re.compile(r"(?<=[?&])([\w.~%-]+=)([^&\s'\"<>)]*[^&\s'\"<>),.])")
_SECRET_NAME = re.compile(r"sig|token|key|secret|pass|pwd|cred|auth|policy|session|code", re.I)
_LONG_VALUE = 20
_LABELLED = re.compile(
    r"""(
        \b(?:authorization|x-api-key|x-amz-security-token|cookie)['"]?\s*[:=]\s*(?:b?['"])?
            (?:(?:bearer|basic|token)\s+)?
      | \bbearer\s+(?=\S*[\d_.-]|\S{16})
      | (?<![/\\\w?&])\w*(?:password|passwd|secret|token|(?:api|access)_?key)
            (?:=(?:b?['"])?|['"]\s*:\s*b?['"])
      | \s(?:-u|--user)\s+['"]?[^\s:]+:
    )(?:(?<=['"])[^'"\n]+|[^\s'",&]+)""",
    re.I | re.X,
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

logger = logging.getLogger("robustload")


def masked(text: str) -> str:
    """The text without the passwords and signatures of URLs, and without tokens."""
    return _LABELLED.sub(rf"\1{_MASK}", _QUERY.sub(_parameter, _USER.sub(_MASK, text)))


def _parameter(found: re.Match[str]) -> str:
    secret = _SECRET_NAME.search(found[1]) or len(found[2]) >= _LONG_VALUE
    return found[1] + _MASK if secret else found[0]


def shown(text: str) -> str:
    """The masked text, with control characters written as escapes."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], masked(text))


def one_line(message: str) -> str:
    """A message for a list or a log, cut short."""
    text = shown(" | ".join(" ".join(line.split()) for line in message.split("\n") if line.strip()))
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."


def _clean(record: logging.LogRecord) -> bool:
    record.msg, record.args = shown(record.getMessage()), None
    return True


logger.addFilter(_clean)

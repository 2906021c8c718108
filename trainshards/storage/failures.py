"""Why a request to an object store failed, in terms that hold for every client."""

import re
from dataclasses import dataclass
from http import HTTPStatus

_CAUSE_CHARACTERS = 300
_NOT_CREDENTIALS = re.compile(r"(?i)quota|billing|TimeTooSkewed")
_LASTING = (501, 505, 507)  # not implemented, wrong version of HTTP, and no room


@dataclass(frozen=True)
class Failure:
    """`status` is None if no answer came. A failure that `may_pass` is worth another try."""

    cause: str
    status: int | None = None
    may_pass: bool = False
    is_about_credentials: bool = False

    @classmethod
    def answer(cls, status: int, message: str, *, may_pass: bool = False) -> "Failure":
        """The store's own refusal. `may_pass` is for one whose status does not show that."""
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        detail = "" if message.strip() in ("", phrase) else f" ({_short(message)})"
        return cls(
            f"the store answered {status} {phrase}".rstrip() + detail,
            status,
            may_pass or status in (408, 429) or (status >= 500 and status not in _LASTING),
            status in (401, 403) and not _NOT_CREDENTIALS.search(message),
        )

    @classmethod
    def of_connection(cls, error: BaseException) -> "Failure":
        """Goes by the innermost error, since the clients wrap a plain one in several layers."""
        while inner := error.__cause__ or _wrapped_in(error):
            error = inner
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "TimeoutError" in kinds:
            return cls("no answer came in time", may_pass=True)
        if "IncompleteRead" in kinds:
            return cls("the answer was cut short", HTTPStatus.OK, may_pass=True)
        detail = _short(getattr(error, "strerror", None) or str(error))
        return cls(
            f"the connection failed ({detail})", may_pass="SSLCertVerificationError" not in kinds
        )

    @classmethod
    def other(cls, error: BaseException, **facts: bool) -> "Failure":
        """In the client's own words."""
        return cls(_short(str(error)).removesuffix("."), None, **facts)


def _wrapped_in(error: BaseException) -> BaseException | None:
    parts = [*error.args, *getattr(error, "kwargs", {}).values()]  # botocore's have kwargs
    return next((part for part in parts if isinstance(part, BaseException)), None)


def _short(text: str) -> str:
    return " ".join(text.split())[:_CAUSE_CHARACTERS]

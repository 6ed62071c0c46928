"""A reviewer's answer."""

from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta, Struct

Severity = Literal["critical", "high", "medium", "low"]


class Finding(Struct, frozen=True):
    """One fault, and where it is."""

    SEVERITIES: ClassVar[tuple[Severity, ...]] = get_args(Severity)

    path: Annotated[str, Meta(description="Relative to the repository's root")]
    line: Annotated[int, Meta(ge=1, description="In the new version of the file")]
    severity: Severity
    title: str
    detail: Annotated[str, Meta(description="When it goes wrong, and how to fix it")]


class Review(Struct, frozen=True):
    """The findings, and one or two sentences on the change as a whole."""

    findings: tuple[Finding, ...]
    summary: str

    @property
    def text(self) -> str:
        findings = (
            f"{number}. {f.path}:{f.line} [{f.severity}] {f.title}\n   " + f.detail.strip().replace("\n", "\n   ")
            for number, f in enumerate(self.findings, 1)
        )
        return "\n\n".join(filter(None, (*findings, "" if self.findings else "No findings.", self.summary)))

"""The outcome of an accuracy check, kept with a calibration so that a build needs no data of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from tensorgraft.summary import Check


@dataclass(frozen=True)
class Verdict:
    """What a default int8 build in one scheme needed to pass. It holds names and scores, and no sample."""

    check: Check
    raised: Mapping[str, Literal["fp16", "fp32"]]  # by node name
    outliers: bool  # as in `Precisions`

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        verdict = cls(Check.from_json(fields["check"]), dict(fields["raised"]), bool(fields["outliers"]))
        check = verdict.check
        texts = (check.detail, *check.raised, *(t for s in check.scores for t in (s.output, s.metric)))
        if not (
            check.status == "passed"
            and set(verdict.raised.values()) <= {"fp16", "fp32"}
            and all(isinstance(text, str) for text in texts)
            and all(isinstance(n, float) for score in check.scores for n in (score.error, score.tolerance))
        ):
            raise ValueError("no check gives this verdict")
        return verdict

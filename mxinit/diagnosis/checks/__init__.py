"""The static checks, which name causes. Each takes an Examination, and gives a Finding or None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Optional

from ..examination import Examination
from ..findings import Finding
from . import labels, signal, values, wiring

Check = Callable[[Examination], Optional[Finding]]

#: These read only the trace, so they cost nothing.
OF_THE_TRACE: Sequence[Check] = (
    *(signal.duplicate_units, signal.dead_units, signal.saturated, signal.exploding_signal),
    *(signal.collapsed, signal.alike_tokens, signal.constant_output, signal.vanishing_signal),
    *(signal.gradient_through_depth, values.non_finite),
)
#: These make sense also where values are not finite, as they may name the reason.
OF_THE_INPUT: Sequence[Check] = (
    *(values.unscaled_input, labels.bad_label, signal.exploding_signal, values.non_finite),
    wiring.fixed_statistics,
)
ALL: Sequence[Check] = (
    *dict.fromkeys((*OF_THE_TRACE, *OF_THE_INPUT)),
    *(labels.limited_output, labels.high_loss, signal.one_feature),
    *(wiring.mixed_samples, wiring.recurs_across_samples, wiring.no_gradient),
)


def findings_of(exam: Examination, checks: Sequence[Check] = ALL) -> list[Finding]:
    """What `checks` find, as far as the data and the values allow them to run."""
    if blank := values.blank_data(exam):
        exam.skipped.append("everything else, as that takes real data.")
        return [blank]
    if values.non_finite(exam):
        exam.skipped.append("everything else, as some values are not finite.")
        checks = [check for check in checks if check in OF_THE_INPUT]
    return [finding for check in checks if (finding := check(exam))]

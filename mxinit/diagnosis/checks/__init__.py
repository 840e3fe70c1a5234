"""The static checks, which name causes. Each takes an Inspection, and gives a Finding or None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Optional

from ..findings import Finding
from ..inspection import Inspection
from . import labels, signal, values, wiring

Check = Callable[[Inspection], Optional[Finding]]

#: These read only the trace, so a run repeats them on each one that it records.
TRACE_CHECKS: Sequence[Check] = (
    signal.duplicate_units,
    signal.dead_units,
    signal.saturated,
    signal.exploding_signal,
    signal.collapsed,
    signal.alike_tokens,
    signal.constant_output,
    signal.vanishing_signal,
    signal.gradient_through_depth,
    values.non_finite,
)
#: These make sense also where values are not finite, as they may name the reason.
INPUT_CHECKS: Sequence[Check] = (
    values.unscaled_input,
    labels.bad_label,
    signal.exploding_signal,
    values.non_finite,
    wiring.fixed_statistics,
)
#: These run once, on the first weights.
ALL: Sequence[Check] = (
    *dict.fromkeys((*TRACE_CHECKS, *INPUT_CHECKS)),
    labels.limited_output,
    labels.high_loss,
    signal.one_feature,
    wiring.mixed_samples,
    wiring.recurs_across_samples,
    wiring.no_gradient,
)


def findings_of(inspection: Inspection, checks: Sequence[Check] = ALL) -> list[Finding]:
    """What `checks` find, as far as the data and the values allow them to run."""
    if blank := values.blank_data(inspection):
        inspection.skipped.append("everything else, as that takes real data.")
        return [blank]
    if values.non_finite(inspection):
        inspection.skipped.append("everything else, as some values are not finite.")
        checks = [check for check in checks if check in INPUT_CHECKS]
    return [finding for check in checks if (finding := check(inspection))]

"""One run of a script under a watch, with `--init` and `--rate-factor` in force."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import mxnet as mx

from ..errors import MxinitError
from ..model import open_model
from ..replica import describe
from ..watching.passes import Pass
from ..watching.steps import Step
from ..watching.watch import Watch
from .execute import StopTraining, execute
from .init_config import InitConfig
from .init_override import InitOverride
from .rate_factor import RateFactor

_STEPS_TO_SEE_ALL_NETS = 3


class Session:
    """An option that cannot take effect stops the script, as soon as that is known."""

    def __init__(
        self, watch: Watch, init: mx.init.Initializer | None = None, rate_factor: float = 1
    ) -> None:
        self.watch = watch
        watch.rate_factor = rate_factor
        self.most_steps: float = math.inf
        self.was_cut_short = False
        #: Gets the lines on what `init` has initialized, and what it has kept.
        self.say: Callable[[str], None] = lambda line: None
        self.after_step: Callable[[Step], None] = lambda step: None
        self._override = InitOverride(InitConfig(init)) if init else None
        self._rate_factor = RateFactor(rate_factor)
        self._refusal: MxinitError | None = None
        self._has_account = False

    def run(self, words: Sequence[str], path: str | None = None) -> int:
        """Run the script, and return its exit code. Raises if an option has no effect."""
        steps = self.watch.steps
        steps.before_backward = self._or_stop(self._before_backward)
        steps.after_step = self._or_stop(self._after_step)
        with ExitStack() as patches:
            patches.enter_context(self._rate_factor.installed())
            if self._override:
                patches.enter_context(self._override.installed(self._or_stop))
                self.watch.passes.before_pass = self._or_stop(self._override.before_pass)
            with self.watch:
                code = execute(words, path)
        if self._refusal:
            raise self._refusal
        if not code:
            self._rate_factor.require_reached(None)
            if self._override and not self._has_account:
                raise MxinitError("--init cannot take effect: no block and no Module has trained")
            if self._override:
                self._override.config.require_matches()
        return code

    def _or_stop(self, action: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            try:
                action(*args, **kwargs)
            except MxinitError as error:
                self._refusal = error
                raise StopTraining from None

        return call

    def _before_backward(self, training_pass: Pass) -> None:
        if self.most_steps < math.inf and self.watch.steps.count >= self.most_steps:
            self.was_cut_short = True
            raise StopTraining
        if (
            not (self._override and training_pass.sample)
            or self.watch.steps.count > _STEPS_TO_SEE_ALL_NETS
        ):
            return
        config = self._override.config
        model = open_model(training_pass.sample.model)
        if config.has_unmatched_rules:  # they may be for what the script has loaded
            config.note_matches(describe(model, training_pass.sample.data))
        if not self._has_account:
            self._has_account = True
            for line in config.account(model, self._override.unchanged(model)):
                self.say(line)

    def _after_step(self, step: Step) -> None:
        if self._override:
            self._override.config.has_trained = True
        # AMP skips its first updates, until it has found a loss scale.
        if step.optimizer is None or step.optimizer.num_update or not step.is_amp:
            self._rate_factor.require_reached(step.optimizer)
        if self._override and step.run.steps == _STEPS_TO_SEE_ALL_NETS:
            if not self._has_account:
                raise MxinitError("--init cannot take effect: the script trains plain arrays")
            self._override.config.require_matches()
        self.after_step(step)

"""Race starts and factors on the rate, with the user's script as the trial."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mxnet as mx

from ..comparing.candidates import AS_IT_IS, SUGGESTED
from ..comparing.comparison import Comparison
from ..comparing.race import Race
from ..errors import MxinitError
from ..initializers.config import loads
from ..initializers.constant import Keep
from ..initializers.variance import Kaiming, Xavier
from ..progress import progress
from ..schemes.scheme import Scheme
from ..training.baseline import Baseline
from ..training.trials import Trial

_ALIVE = 3  # processes
_PATIENCE, _LEAST_PATIENCE, _FIRST_PATIENCE = 8, 15, 1800  # times the longest wait; seconds


class Process:
    """The script in a process group of its own, with a scratch folder."""

    def __init__(
        self, words: Sequence[str], init: Any, rate_factor: float, suggests: bool = False
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="mxinit-")
        folder, self._unread, self.longest_wait = Path(self._scratch.name), b"", 0.0
        if init is not None:
            (folder / "init.json").write_text(init.dumps(), encoding="utf-8")
        (orders, self._orders), (self._reports, reports) = os.pipe(), os.pipe()
        job = {
            "words": list(words),
            "rate_factor": rate_factor,
            "suggests": suggests,
            "scratch": str(folder),
        }
        job.update(init=init and str(folder / "init.json"), orders=orders, reports=reports)
        self._log = folder / "errors.log"
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-B", "-m", "mxinit.watching.trial", json.dumps(job)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=(orders, reports),
                start_new_session=True,
            )
        os.close(orders)
        os.close(reports)

    def order(self, steps: int) -> None:
        """Have it take that many more steps."""
        with suppress(BrokenPipeError):  # `read` will say why
            os.write(self._orders, b"%d\n" % steps)

    def read(self, patience: float) -> dict[str, Any]:
        """Its next message. Raises if it has crashed, or is silent for `patience` seconds."""
        began = time.monotonic()
        while b"\n" not in self._unread:
            if not select.select([self._reports], [], [], patience)[0]:
                raise MxinitError(f"it hangs: it took no step in {patience:.0f} seconds")
            more = os.read(self._reports, 1 << 22)
            self._unread += more or b'{"code": 1}\n'
        line, self._unread = self._unread.split(b"\n", 1)
        self.longest_wait, message = (
            max(self.longest_wait, time.monotonic() - began),
            json.loads(line),
        )
        if message.get("code"):
            said = (
                self._log.read_text(errors="replace").split("Stack trace:")[0].strip().splitlines()
            )
            last = said[-1][:300] if said else "without a word"
            _, is_ours, reason = last.partition("MxinitError: ")
            raise MxinitError(reason if is_ours else f"it crashed: {last}")
        return message

    def close(self) -> None:
        """End it and all that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._orders)
        os.close(self._reports)
        self._scratch.cleanup()


def suggestion_for(words: Sequence[str], patience: float = _FIRST_PATIENCE) -> mx.init.Initializer:
    """`suggest`, fitted to the first batches of the script, which runs that far as a trial."""
    process = Process(words, None, 1, suggests=True)
    try:
        process.order(0)
        while "config" not in (message := process.read(patience)):
            pass
        return loads(message["config"])
    finally:
        process.close()


class ScriptRace:
    """`inits` race the script's own start. By default: `suggest`'s, Xavier and Kaiming."""

    def __init__(self, words: Sequence[str], inits: dict[str, Any] | None) -> None:
        self._words = words
        self._inits: dict[str, Any] = inits or {
            SUGGESTED: None,
            "Xavier": Xavier(),
            "Kaiming": Kaiming(),
        }
        self._errors: dict[str, str] = {}
        self._alive: dict[Trial, Process] = {}
        self._patience = _FIRST_PATIENCE * 1.0
        self._inits[AS_IT_IS] = Scheme(default=Keep())

    def run(self, steps: int) -> Comparison:
        """The result of `steps` in all."""
        with ExitStack() as undo:
            undo.callback(self._stop_all)
            self._bar = undo.enter_context(progress(steps, "compare"))
            race = self._race = Race(list(self._inits), (), 1, (AS_IT_IS, 1), self._advance)
            winner = race.run(steps, max(steps // 4, 1))
        rows = race.rows(self._inits, self._errors, winner)
        rows = [replace(row, rate=None, rate_factor=row.rate, unseen_loss=None) for row in rows]
        first = min(trial.losses[0] for trial in race.trials.values() if trial.name == AS_IT_IS)
        learns = bool(winner and Baseline(first, abs(first) or 1).learns(winner.score()))
        return Comparison(tuple(rows), learns, race.used, tuple(race.notes(rows)))

    def _stop_all(self) -> None:
        for trial in list(self._alive):
            self._stop(trial)

    def _stop(self, trial: Trial) -> None:
        trial.state = None
        self._alive.pop(trial).close()

    def _advance(self, trial: Trial, steps: int) -> bool:
        is_own = (trial.name, trial.rate) == (AS_IT_IS, 1)
        self._bar.set_postfix_str(f"{trial.name} at {trial.rate:g}", refresh=False)
        if trial.name in self._errors:
            return False
        try:
            self._go_on(trial, steps, is_own)
        except MxinitError as error:
            if trial in self._alive:
                self._stop(trial)
            if is_own and not trial.losses:
                raise MxinitError(f"the script as it stands cannot be compared: {error}") from None
            if not trial.losses or trial.rate == 1 and not is_own:
                self._errors[trial.name] = str(error)
            trial.losses += [float("nan")] * bool(trial.losses)
        return bool(trial.losses)

    def _go_on(self, trial: Trial, steps: int, is_own: bool) -> None:
        if self._inits[trial.name] is None:
            self._inits[trial.name] = suggestion_for(self._words, 20 * self._patience)
        if trial not in self._alive:
            for other in sorted(self._alive, key=self._race.outlook)[_ALIVE - 1 :]:
                self._stop(other)
            init = None if trial.name == AS_IT_IS else self._inits[trial.name]
            trial.state = self._alive[trial] = Process(self._words, init, trial.rate)
            trial.losses = []
        process = self._alive[trial]
        process.order(steps - len(trial.losses))
        while len(trial.losses) < steps and not (trial.losses and trial.has_exploded):
            message = process.read(self._patience)
            if "refusal" in message:
                trial.losses = []
                raise MxinitError(message["refusal"])
            if message.get("loss") is None:
                if not trial.losses:
                    why = "its loss is unknown" if "loss" in message else "nothing trained"
                    raise MxinitError(f"{why}. {message.get('failure', '')}".strip())
                self._race.longest = len(trial.losses)  # the script has ended
                self._stop(trial)
                return
            trial.losses.append(message["loss"])
            self._bar.update()
        if is_own:
            self._patience = max(_PATIENCE * process.longest_wait, _LEAST_PATIENCE)
        if trial.has_exploded:
            self._stop(trial)

"""Steps, validation and checkpoints, until the run is done or stopped."""

import filecmp
import itertools
import json
import os
import shutil
import statistics
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import signals
from halfbyte._cli.console import note
from halfbyte._cli.training import records
from halfbyte._cli.training.ranks import Ranks
from halfbyte._cli.training.samples import Samples

OUTPUTS = ("log.jsonl", "loss.svg", "report.json", "diffusers/pytorch_lora_weights.safetensors")
"""What a new run replaces. It refuses a folder that has a state or a LoRA."""

_SECONDS_BETWEEN_LINES = 1.0
_STEPS_AVERAGED = 50
# The report and the plot hold every step, so in a long run they are written less often than the checkpoint.
_GROWTH_BETWEEN_REPORTS = 1.1


class Loop:
    """Every rank steps and validates. The first alone prints and writes."""

    def __init__(
        self, trainer: _core.Trainer, begun: Report, inputs: Report, folder: Path, ranks: Ranks, samples: Samples | None
    ) -> None:
        """`begun` is from `_core.begin_train_run`, and `inputs` go into the state."""
        self._trainer, self._inputs, self._folder, self._ranks = trainer, inputs, folder, ranks
        self._settings, self._exported = begun["settings"], begun["exported_steps"]
        self._log = records.Log(folder / "log.jsonl", trainer.steps_done) if ranks.is_first else None
        self._samples = samples
        self._saved = self._first_step = trainer.steps_done
        self._reported = 0
        validations = self._log.having("validation_loss") if self._log else []
        self._validated = validations[-1]["step"] if validations else None
        self._recent: list[Report] = []
        self._printed = 0.0

    def run(self) -> Report:
        """Returns the report, which is empty on all ranks but the first."""
        trainer = self._trainer
        try:
            self._between_steps()  # a stopped run may have left some of that undone
            while not self._is_done():
                with signals.held_back() as poll:  # or the log could lack a step that the checkpoint has
                    self._record(trainer.step(poll))
                self._between_steps()
        except BaseException:
            # A step changes nothing before its very end, so the last whole one can be kept, whatever stopped the next.
            if trainer.steps_done > self._saved and not trainer.has_diverged:
                with suppress(_core.Error, OSError):  # the first failure is the one to report
                    self._save(keeps_copy=False)
            if self._log is not None and self._saved > 0:
                note(f"saved at step {self._saved}; --resume goes on from there")
            raise
        report = self._save(keeps_copy=False)
        self._render_samples()
        return report

    def _between_steps(self) -> None:
        self._validate_if_due()
        step = self._trainer.steps_done
        if step > 0 and step % self._settings["save_every"] == 0 and not self._is_done():
            self._save(keeps_copy=True)
            self._render_samples()

    def _render_samples(self) -> None:
        if self._samples is not None and self._saved > self._first_step:
            self._samples.render(self._trainer)

    def _is_done(self) -> bool:
        return bool(self._trainer.steps_done >= self._settings["steps"])

    def _record(self, step: Report) -> None:
        if self._log is None:
            return
        self._log.add(step)
        self._recent = [*self._recent, step][-_STEPS_AVERAGED:]
        if time.monotonic() - self._printed < _SECONDS_BETWEEN_LINES and not self._is_done():
            return
        self._printed = time.monotonic()
        loss, seconds = (statistics.fmean(line[key] for line in self._recent) for key in ("loss", "seconds"))
        total = self._settings["steps"]
        left = timedelta(seconds=round(seconds * (total - step["step"])))
        losses = f"loss {step['loss']:.4f}, lately {loss:.4f}"
        note(f"step {step['step']}/{total}: {losses}; {seconds:.2f} s a step, {left} left")

    def _validate_if_due(self) -> None:
        step, every = self._trainer.steps_done, self._settings["validate_every"]
        if every == 0 or (step % every != 0 and not self._is_done()):
            return
        loss = self._trainer.validate()
        if self._log is not None and step != self._validated:
            self._log.add({"step": step, "validation_loss": loss})
            note(f"step {step}: validation loss {loss:.5f}")

    def _save(self, *, keeps_copy: bool) -> Report:
        if self._log is None:
            return {}
        with signals.held_back():  # or a second Ctrl-C would lose what the first is saving
            if self._exported not in (None, self._trainer.steps_done) and (self._folder / "lora.safetensors").exists():
                self._keep(self._exported)
            files = self._trainer.save(str(self._folder), self._inputs)
            self._saved, self._exported = self._trainer.steps_done, None
        if keeps_copy:
            self._keep(self._saved)
            if self._saved < self._reported * _GROWTH_BETWEEN_REPORTS:
                return {}
        self._reported = self._saved
        files |= {"log": str(self._folder / "log.jsonl"), "plot": str(self._folder / "loss.svg")}
        report = {
            "steps_done": self._saved,
            "steps": self._log.having("loss"),
            "validation": self._log.having("validation_loss"),
            "files": files,
            "settings": self._settings,
            "world_size": self._ranks.count,
            **self._trainer.describe(),
        }
        _core.write_text_file(files["plot"], records.plot(self._log))
        _core.write_text_file(str(self._folder / "report.json"), json.dumps(report, indent=2) + "\n")
        return report

    def _keep(self, step: int) -> None:
        """Puts the present LoRA in `steps`, where nothing is ever replaced."""
        source = self._folder / "lora.safetensors"
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            target = self._folder / "steps" / f"lora-{step:06}{suffix}.safetensors"
            if not target.exists():
                _copy(source, target)
                return
            if filecmp.cmp(source, target, shallow=False):
                return


def _copy(source: Path, target: Path) -> None:
    """The next export replaces `source` and never writes into it, so a second name for it is as good as a copy."""
    target.parent.mkdir(exist_ok=True)
    partial = target.with_name(".partial")
    partial.unlink(missing_ok=True)
    try:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

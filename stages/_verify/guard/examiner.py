"""The guard's replays. All ranks make the same number, as a step may hold collectives."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from trainprep._protocol.monitor import Loop
from trainprep.core._errors import TrainprepError, number
from trainprep.core._lockstep import OutOfStep, lockstep
from trainprep.core._trace.sharded import holds_shards
from trainprep.core._walk import Tree
from trainprep.stages._verify.calls import Key
from trainprep.stages._verify.guard import diagnosis, samples
from trainprep.stages._verify.guard.diagnosis import Alarm
from trainprep.stages._verify.guard.options import GuardOptions
from trainprep.stages._verify.guard.replay import Replayed, replay, rewound
from trainprep.stages._verify.guard.samples import Sample

#: Puts the module back to where a batch found it.
Rewind = Callable[[], None]


class Diagnosis(NamedTuple):
    """An alarm with what the replays added, and the rank and the batch that are to blame."""

    alarm: Alarm
    rank: int
    sample: Sample
    #: Whether a replay had a non-finite loss, and yet none had a culprit.
    is_harmless: bool = False


class Examiner:
    """Measures a healthy batch, finds the culprit in a bad one, and saves that."""

    def __init__(self, name: str, options: GuardOptions, loop: Loop) -> None:
        self._name, self._options, self._loop = name, options, loop
        self._exact: set[Key] = set()
        #: Each layer's range, when a healthy batch was last measured.
        self.usual: dict[str, list[float]] = {}
        #: Whether the shards are DTensors. Those of FSDP1 and DeepSpeed have lost their shapes.
        self.reads_shards = holds_shards(Tree(loop.module))
        #: Why no batch can be replayed. None while they can.
        self.obstacle: str | None = None
        if loop.is_sharded and not self.reads_shards:
            self.obstacle = "the weights are in shards that are no DTensors"

    def _replay(self, sample: Sample, rewind: Rewind, exact: set[Key] | None) -> Replayed | None:
        if self.obstacle is not None:
            return None
        replayed, obstacle = None, None
        if sample.arguments is None:
            obstacle = "the training step draws its batches itself"
        else:
            try:
                with lockstep(same_passes=self.reads_shards), rewound(self._loop, rewind):
                    replayed = replay(self._loop, sample, exact)
            except OutOfStep as error:
                obstacle = f"in a second run of the step, {error}".rstrip(".")
            except TrainprepError:
                raise
            except Exception as error:  # the user's step may raise anything
                obstacle = f"a second run of the step raised {type(error).__name__}: {error}"
        self.obstacle = next(filter(None, self._loop.exchange(obstacle)), None)
        return None if self.obstacle else replayed

    def measure(self, sample: Sample, rewind: Rewind) -> Replayed | None:
        """The statistics of a forward."""
        replayed = self._replay(sample, rewind, self._exact)
        if replayed is not None and any(self._loop.exchange(bool(replayed.needs_exact_pass))):
            if replayed.survey.first_invalid is None:
                self._exact |= replayed.needs_exact_pass  # such as masks, which every batch has
            return self._replay(sample, rewind, self._exact | replayed.needs_exact_pass)
        return replayed

    def broken_rules(self, replayed: Replayed) -> tuple[list[Alarm], list[Alarm]]:
        return diagnosis.broken_rules(replayed, self._options.rules, f"stages.{self._name}.rules")

    def diagnose(
        self, alarm: Alarm, suspects: Sequence[tuple[int, Sample]], rewind: Rewind
    ) -> Diagnosis:
        """`suspects` are this rank's batches of the step, each with the rank to ask first."""
        fallback, is_harmless = None, False
        for likeliest, sample in suspects:
            if (replayed := self._replay(sample, rewind, None)) is None:
                break
            own = diagnosis.explain(alarm, replayed, sample, self.usual)
            has_bad_loss = not all(map(math.isfinite, replayed.losses))
            is_bystander = alarm.check == "finite" and not replayed.has_origin
            told = self._loop.exchange(
                (own, diagnosis.without_culprit(alarm, replayed), has_bad_loss, is_bystander)
            )
            culprits, fallbacks, bad_losses, bystanders = zip(*told, strict=True)
            for rank in sorted((likeliest, *range(len(told))), key=bystanders.__getitem__):
                if culprits[rank] is not None:
                    return Diagnosis(culprits[rank], rank, sample)
            fallback, is_harmless = fallback or fallbacks[likeliest], is_harmless or any(bad_losses)
        return Diagnosis(fallback or alarm, *suspects[0], is_harmless)

    def culprit(self, alarm: Alarm, sample: Sample, rewind: Rewind) -> Alarm | None:
        """For a step that raised: the alarm with the NaN or inf that came first, if one did."""
        replayed = self._replay(sample, rewind, None)
        if replayed is None or not replayed.has_raised:
            return None
        return diagnosis.explain(alarm, replayed, sample, self.usual)

    def save(self, alarm: Alarm, step: int, sample: Sample, rewind: Rewind) -> dict[str, str]:
        """The keys that tell a finding where its batch is. Empty if it could not be written."""
        if sample.arguments is None:
            return {}
        content = samples.to_save(sample)
        if not self._loop.is_sharded:
            with rewound(self._loop, rewind):
                content["weights"] = samples.weights_to_save(self._loop.module)
        content |= {"step": step, "alarm": asdict(alarm), "usual": self.usual}
        with suppress(TrainprepError):  # the fault is the news, and a full disk must not hide it
            where = self._loop.save(self._name, content)
            return where if "weights" in content else {"batch": where["batch"]}
        return {}

    def show_again(self, file: str, live: tuple[Any, ...]) -> tuple[Alarm, int]:
        """What a saved batch does to the weights that were saved with it, and its step."""
        key = f"stages.{self._name}.replay"
        saved = samples.read_saved(file, key)
        alarm, sample = Alarm(**saved["alarm"]), samples.saved_sample(saved, live, key)
        if self._loop.is_sharded:
            self.obstacle = "its weights are whole, and this fit's are in shards"
        rewind = partial(samples.load_weights, saved, self._loop.module, key)
        replayed = self._replay(sample, rewind, None)
        if replayed is None:
            return Alarm("unwatched", f"{file} cannot be replayed: {self.obstacle}"), saved["step"]
        if alarm.check in ("finite", "spike"):
            found = diagnosis.explain(alarm, replayed, sample, saved["usual"])
            found = found or diagnosis.without_culprit(alarm, replayed)
        else:
            again = (each for each in self.broken_rules(replayed)[0] if each.check == alarm.check)
            found = next(again, Alarm(alarm.check, "a second run of the batch keeps to the rules"))
        loss = f", with a loss of {number(sum(replayed.losses))}" if replayed.losses else ""
        return replace(found, text=f"replayed{loss}; {found.text}"), saved["step"]

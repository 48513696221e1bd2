"""The guard during a fit: it judges each step, and decides what becomes of a bad one."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from trainprep._protocol import Finding, finding
from trainprep._protocol.monitor import Loop, Monitor
from trainprep._protocol.plan import Severity
from trainprep.core._curves import Curves, named_for
from trainprep.core._errors import counted, number
from trainprep.core._finite import Soundness, fetched, registered, shared_squares, squared_norms
from trainprep.core._walk import Node, Tree
from trainprep.stages._verify.guard.diagnosis import Alarm, in_buffer
from trainprep.stages._verify.guard.examiner import Diagnosis, Examiner
from trainprep.stages._verify.guard.options import GuardOptions
from trainprep.stages._verify.guard.samples import Buffers, Sample
from trainprep.stages._verify.guard.spikes import Series

#: Beyond so many findings, faults are only counted; and only the first few are saved, each with
#: all the weights. The fault that ends a fit is always listed and saved.
_LISTED, _SAVED = 20, 3
#: The batches kept for a replay, where manual optimisation does not say how many make a step.
_KEPT = 16
#: A scaler has stopped helping after so many overflows in a row, if its scale is below 1.
_OVERFLOWS = 20


class _Reading(NamedTuple):
    """One rank's view of a step."""

    #: For each batch, the sum of its losses; None if it has had no backward for this step.
    losses: list[float | None]
    squares: float
    #: That of its smallest batch.
    size: int
    in_buffer: Alarm | None
    broken_rules: list[Alarm]


class GuardMonitor(Monitor):
    """Decides on what all ranks have read, so that each comes to the same decision."""

    def __init__(self, name: str, options: GuardOptions, loop: Loop) -> None:
        self._options, self._loop = options, loop
        self._examiner, self._soundness = Examiner(name, options, loop), Soundness(loop.module)
        self.findings: list[Finding] = []
        self._curves, self._series = Curves(), dict[str, Series]()
        #: Batches that ended with a step, over resumes too; and this fit's counts.
        self._rounds = 0
        self._counts: Counter[str] = Counter()
        self._skips_in_a_row = self._overflows_in_a_row = 0
        self._told: set[tuple[str, str, Any]] = set()
        self._never_observed: dict[str, Alarm] | None = None
        self._buffer_nodes: list[Node] = []
        self._start_round()

    def _start_round(self) -> None:
        """A round is the batches up to, and with, the next one in which an optimizer steps."""
        self._samples: list[Sample] = []
        self._buffers = Buffers([])
        self._broken_rules: list[Alarm] = []
        self._ranges: dict[str, list[float]] | None = None
        self._has_stepped = self._has_fault = self._drops = False

    @property
    def is_in_step(self) -> bool:
        return 0 < len(self._samples) < self._kept

    @property
    def _kept(self) -> int:
        return max(self._loop.accumulation, _KEPT)

    def start_batch(self, arguments: tuple[Any, ...]) -> None:
        if self._options.replay is not None:
            alarm, step = self._examiner.show_again(self._options.replay, arguments)
            self._add(alarm, "error", step, "")
            return
        sample = Sample.of(arguments)
        if not self._samples:
            is_due = self._rounds % self._options.every == 0
            if is_due or self._counts["rounds"] < 2:  # a first forward may register buffers
                self._buffer_nodes = [
                    n for n in registered(self._loop.module) if n.kind == "buffer"
                ]
            self._buffers = Buffers(self._buffer_nodes)
            if is_due:
                self._measure(sample)
        self._samples.append(sample)
        del self._samples[: -self._kept]

    def _measure(self, sample: Sample) -> None:
        replayed = self._examiner.measure(sample, lambda: None)
        if replayed is None:
            return
        self._counts["measured"] += 1
        self._ranges = replayed.ranges
        self._curves.add_ranges(self._loop.step, self._ranges)
        self._broken_rules, unobserved = self._examiner.broken_rules(replayed)
        now = {alarm.more["bound_rule"]: alarm for alarm in unobserved}
        before = now if self._never_observed is None else self._never_observed
        self._never_observed = {rule: alarm for rule, alarm in now.items() if rule in before}

    def see_loss(self, loss: Tensor) -> None:
        if self._samples:
            self._samples[-1].losses.append(loss)

    def takes_error(self, error: Exception) -> bool:
        if not self._samples or "finite" in self._options.ignore:
            return False
        name, line = type(error).__name__, str(error).partition("\n")[0].rstrip(".:")
        alarm = Alarm("finite", f"the step raised {name} ({line[:200]})", more={"raised": name})
        sample = self._samples[-1]
        if (full := self._examiner.culprit(alarm, sample, self._buffers.restore)) is None:
            return False
        self._has_stepped |= self._loop.accumulation == 1  # a manual step gets no further
        self._act(alarm, Diagnosis(full, self._loop.rank, sample), 1)
        return True

    def allows_step(self, index: int, optimizer: Optimizer, scale: float | None) -> bool:
        self._has_stepped = bool(self._samples)
        if self._drops or not self._samples:  # one batch has one fault, whatever else it steps
            return not self._drops
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        readings: list[_Reading] = self._loop.exchange(self._read(parameters))
        losses = [loss for each in readings for loss in each.losses if loss is not None]
        squares = [each.squares for each in readings]
        total = sum(squares) if self._loop.is_sharded else sum(squares) / len(squares)
        norm = math.sqrt(total) / (1.0 if scale is None else max(scale, 1e-300))

        if losses:
            self._curves.add(named_for(index, "loss"), self._loop.step, sum(losses) / len(losses))
        self._curves.add(named_for(index, "gradient_norm"), self._loop.step, norm)
        if (rate := optimizer.param_groups[0].get("lr")) is not None:
            self._curves.add(named_for(index, "lr"), self._loop.step, float(rate))

        # Thawing a layer makes the norm another quantity.
        training = sum(each.requires_grad for each in parameters)
        values = {
            self._history(f"{index}", "loss"): max(filter(math.isfinite, losses), default=math.nan)
        }
        values[self._history(f"{index}/{training}", "gradient norm")] = norm
        factor = self._options.spike * self._noise(min(each.size for each in readings))
        alarm = self._non_finite(readings, losses, norm, scale) or self._spike(values, factor)
        if not self._has_fault:
            if alarm is not None and alarm.check not in self._options.ignore:
                self._on_alarm(alarm, readings, scale)
            if alarm is None or alarm.check != "finite":
                self._on_broken_rules(readings)
        if not self._drops and 0 < norm < math.inf:  # a batch without labels says nothing
            for key, value in values.items():
                if math.isfinite(value):
                    self._series[key].add(value)
        return not self._drops

    def _read(self, parameters: list[Tensor]) -> _Reading:
        seen = [loss for sample in self._samples for loss in sample.losses]
        squares_of = shared_squares if self._examiner.reads_shards else squared_norms
        numbers = iter(fetched([*seen, *squares_of(each.grad for each in parameters)]))
        losses: list[float | None] = []
        for sample in self._samples:
            own, sample.losses = [next(numbers) for _ in sample.losses], []
            losses.append(sum(own) if own else None)
        buffer = None
        if spoiled := self._soundness.spoiled(self._buffer_nodes):
            (node, what), network = spoiled[0], Tree(self._loop.network)
            buffer = in_buffer((network.find(node.value) or node).path, what, network)
        broken, self._broken_rules = self._broken_rules, []
        size = min(sample.size for sample in self._samples)
        return _Reading(losses, sum(numbers), size, buffer, broken)

    def _history(self, owner: str, name: str) -> str:
        key = f"{name} of {owner}"
        self._series.setdefault(key, Series(name))
        return key

    def _non_finite(
        self, readings: list[_Reading], losses: list[float], norm: float, scale: float | None
    ) -> Alarm | None:
        loss = next((each for each in losses if not math.isfinite(each)), None)
        buffer = next(filter(None, (each.in_buffer for each in readings)), None)
        if math.isfinite(norm):
            self._overflows_in_a_row = 0
            if loss is not None and buffer is None:
                self._note("harmless")
            return buffer
        if loss is not None:
            return Alarm("finite", f"the loss is {loss}", more={"value": loss})
        if scale is None:
            return Alarm("finite", f"the gradient norm is {norm}", more={"value": norm})
        self._overflows_in_a_row += 1
        if self._overflows_in_a_row >= _OVERFLOWS and scale < 1:
            text = f"the gradients have overflowed in {self._overflows_in_a_row} steps in a row"
            return Alarm("finite", f"{text}, down to a scale of {number(scale)}")
        self._note("overflow")
        return buffer

    def _note(self, what: str) -> None:
        self._counts[what] += 1
        self._curves.add_event(self._loop.step, "finite", what)

    def _noise(self, size: int) -> float:
        """How much more a mean varies over this batch, such as an epoch's last, than is usual."""
        sizes = self._series[self._history("batches", "size")]
        sizes.add(size)
        return math.sqrt(max(sizes.median / size, 1))

    def _spike(self, values: dict[str, float], factor: float) -> Alarm | None:
        for key, value in values.items():
            series = self._series[key]
            limit = series.limit(factor)
            if limit is not None and limit < value < math.inf:
                text = f"the {series.name} is {number(value)}, after about {number(series.median)}"
                return Alarm("spike", text, more={"value": value, "bound": limit})
        return None

    def _on_alarm(self, alarm: Alarm, readings: list[_Reading], scale: float | None) -> None:
        suspects = self._suspects(readings)
        found = Diagnosis(alarm, *suspects[0])
        if self._lists(alarm):
            found = self._examiner.diagnose(alarm, suspects, self._buffers.restore)
        may_be_overflow = scale is not None and alarm.check == "finite"
        if may_be_overflow and found.is_harmless and not any(each.in_buffer for each in readings):
            self._note("overflow")  # in a step that has a batch without labels
        else:
            self._act(alarm, found, len(readings))

    def _suspects(self, readings: list[_Reading]) -> list[tuple[int, Sample]]:
        """This round's batches from the worst loss down, each with the rank that had it."""

        def badness(rank: int, at: int) -> float:
            loss = readings[rank].losses[at]
            return -math.inf if loss is None else loss if math.isfinite(loss) else math.inf

        ranks = sorted(range(len(readings)), key=lambda rank: readings[rank].in_buffer is None)
        worst = [(max(ranks, key=lambda r: badness(r, at)), at) for at in range(len(self._samples))]
        worst.sort(key=lambda place: -badness(*place))
        return [(rank, self._samples[at]) for rank, at in worst]

    def _on_broken_rules(self, readings: list[_Reading]) -> None:
        """Each rule's bound is reported for its first layer, and for each layer only once."""
        firsts: dict[tuple[str, Any], tuple[int, Alarm]] = {}
        for rank, reading in enumerate(readings):
            for alarm in reading.broken_rules:
                if alarm.check not in self._options.ignore:
                    firsts.setdefault((alarm.check, alarm.more.get("bound_rule")), (rank, alarm))
        for rank, alarm in firsts.values():
            self._act(alarm, Diagnosis(alarm, rank, self._samples[0]), len(readings))
            self._told.add(_identity(alarm))

    def _action(self, alarm: Alarm) -> str:
        options = self._options
        is_past_limit = options.on_fail == "skip" and self._skips_in_a_row >= options.max_skips
        cannot_go_on = is_past_limit or (options.on_fail == "warn" and "raised" in alarm.more)
        return "error" if cannot_go_on or alarm.check in options.fail_on else options.on_fail

    def _lists(self, alarm: Alarm) -> bool:
        is_new = len(self.findings) < _LISTED and _identity(alarm) not in self._told
        return is_new or self._action(alarm) == "error"

    def _act(self, alarm: Alarm, found: Diagnosis, ranks: int) -> None:
        """Report a fault, and mark the step as dropped unless the fault is only a warning."""
        full, rank, sample, _ = found
        action, step = self._action(alarm), self._loop.step
        self._curves.add_event(step, alarm.check, action)
        self._counts["faults"] += 1
        if self._lists(alarm):
            where: dict[str, Any] = {}
            if action == "error" or self._counts["saved"] < _SAVED:
                self._counts["saved"] += 1
                if rank == self._loop.rank:
                    where = self._examiner.save(alarm, step, sample, self._buffers.restore)
                where = self._loop.exchange(where)[rank]
            where |= {"rank": rank} if ranks > 1 else {}
            outcome = "The step was dropped." if action == "skip" else ""
            if action == "error" and self._skips_in_a_row >= self._options.max_skips:
                dropped = counted(self._skips_in_a_row, "step")
                outcome = f"It follows {dropped} dropped in a row, and `max_skips` allows no more."
            self._add(
                full,
                "error" if action == "error" else "warning",
                step,
                outcome,
                action=action,
                **where,
            )
        self._has_fault, self._drops = True, self._drops or action != "warn"
        if self._drops:
            self._buffers.restore()

    def _add(self, alarm: Alarm, severity: Severity, step: int, outcome: str, **more: Any) -> None:
        place = f"at step {step:,}" + (f" on rank {more['rank']}" if "rank" in more else "")
        sentences = [
            f"{place}, {alarm.text}.",
            alarm.cause and f"Likely cause: {alarm.cause}.",
            outcome,
        ]
        if "command" in more:
            sentences.append(f"To see it again: {more['command']}")
        elif "override" in more:
            sentences.append(f"To see it again, fit with the override {more['override']}")
        details = {"step": step, "cause": alarm.cause, "operation": None, **alarm.more, **more}
        message = " ".join(filter(None, sentences))
        self.findings.append(finding(alarm.check, severity, alarm.path, message, **details))

    def end_batch(self) -> bool:
        had_fault = self._has_fault
        if self._drops:
            self._buffers.restore()  # a manual step may have run more forwards since
        if self._has_stepped:
            self._rounds += 1
            self._counts.update(rounds=1, skipped=self._drops)
            self._skips_in_a_row = self._skips_in_a_row + 1 if self._drops else 0
            if self._ranges is not None and not had_fault:
                self._examiner.usual = self._ranges
            self._start_round()
        return had_fault

    def end_fit(self) -> None:
        notice, step = self._options.notice, self._loop.step
        if obstacle := self._examiner.obstacle:
            text = f"could not measure activations, check rules or replay a batch: {obstacle}."
            self.findings += notice(text, step=step)
        if self._samples and not self._counts["rounds"]:
            text = "judged no step: no optimizer was stepped through Lightning."
            self.findings += notice(text, step=step)
        unobserved = self._loop.exchange(self._never_observed or {})
        for rule, alarm in unobserved[0].items():
            if all(rule in each for each in unobserved):
                text = f"{alarm.text}. Likely cause: {alarm.cause}."
                self.findings += notice(text, "unobserved", alarm.path, step=step)
        if 0 < self._counts["rounds"] == self._counts["skipped"]:
            check = self._curves.events[-1]["check"]
            text = "every step of the fit was dropped, so nothing has trained."
            self.findings.append(finding(check, "error", "", text, step=step))

    def outcome(self) -> dict[str, Any]:
        counts = self._counts
        steps = counted(counts["rounds"], "step")
        summary = [f"watched {steps}, and measured the layers' outputs in {counts['measured']:,}"]
        for name, words in _COUNTED.items():
            if counts[name]:
                summary.append(f"{counted(counts[name], 'step')} {words}")
        metrics = {name: counts[name] for name in ("faults", "skipped")}
        return {"summary": summary, "metrics": metrics, "curves": self._curves.stored()}

    def state_dict(self) -> dict[str, Any]:
        return {
            # A checkpoint may be saved before the guard has heard of the batch's end.
            "rounds": self._rounds + self._has_stepped,
            "series": {key: asdict(series) for key, series in self._series.items()},
            "curves": asdict(self._curves),
            "usual": self._examiner.usual,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rounds, self._examiner.usual = state["rounds"], state["usual"]
        self._series = {key: Series(**series) for key, series in state["series"].items()}
        self._curves = Curves(**state["curves"])


_COUNTED = {
    "skipped": "dropped",
    "overflow": "left to the gradient scaler, for an overflow",
    "harmless": "with a non-finite loss but finite gradients, as from a batch without labels",
}


def _identity(alarm: Alarm) -> tuple[str, str, Any]:
    return alarm.check, alarm.path, alarm.more.get("bound_rule")

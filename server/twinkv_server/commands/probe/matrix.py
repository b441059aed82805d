"""Runs the probe's cells, and judges them."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from twinkv_common.engine import Engine
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import size_for

from ...paths import cache_dir
from ...runtime.backends import Backend, select_backend
from ...runtime.startup import choose_drafts, find_model, open_service
from ..cli import settings_from
from ..client import Remote, ReplyError
from ..serve import in_background
from .audit import Audit
from .dialogue import Dialogue, Outcome
from .texts import Texts

# In bfloat16, two chunkings of one text differ by some tenths, and a wrong state by whole units.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 1.0}
_EXIT_CODES = {"passed": 0, "failed": 1, "void": 3, "inconclusive": 4}


@dataclass
class Cell:
    name: str
    shown: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


@dataclass
class Result:
    verdict: str
    cells: list[Cell]
    settings: dict[str, Any]


def probe(flags: Namespace) -> None:
    logging.getLogger("twinkv").setLevel(logging.WARNING)
    result = Probe(flags, select_backend(flags.backend, cache_dir())).run()
    print(json.dumps(asdict(result), indent=2) if flags.json else table(result))
    sys.exit(_EXIT_CODES[result.verdict])


def table(result: Result) -> str:
    lines = [", ".join(f"{key} {value}" for key, value in result.settings.items())]
    for cell in result.cells:
        shown = "; ".join(f"{key} {value}" for key, value in cell.shown.items())
        lines.append(f"{cell.name:10} {'FAIL' if cell.faults else 'ok':5} {shown}")
        lines += [f"{'':16} {fault}" for fault in cell.faults]
    return "\n".join([*lines, f"verdict: {result.verdict}"])


class Probe:
    def __init__(self, flags: Namespace, backend: Backend) -> None:
        self._flags, self._backend, self._branches = flags, backend, flags.branches
        self._base = settings_from(flags)
        files = find_model(self._base, backend)
        self._texts = Texts.load(flags.texts, files.folder)
        self._ctx = flags.ctx or min(self._texts.ctx, files.spec.max_positions * 2 // 3)
        self._control_ctx = min(2 * self._ctx, files.spec.max_positions)
        if self._control_ctx < 1.4 * self._ctx:
            most = int(files.spec.max_positions / 1.4)
            raise StartupError(
                f"the control needs more context than the model has: use --ctx {most} or less"
            )
        choose_drafts(self._base, files)  # so that a missing head stops the probe at once
        dtype = None if flags.dtype == "auto" else flags.dtype
        self._dtype = size_for(
            files.spec, backend.device, 2, dtype, tp_size=flags.tensor_parallel
        ).dtype
        self._speculate = "off" if files.spec.generic else flags.speculate  # which has no drafts
        self._cells: list[Cell] = []
        self._scripts: list[list[str]] = []
        self._sizes: list[int] = []
        self._settings = {
            "model": files.name,
            "backend": backend.name,
            "dtype": self._dtype,
            "ctx": self._ctx,
        }

    def run(self) -> Result:
        return Result(self._verdict(), self._cells, self._settings | {"speculate": self._speculate})

    def _verdict(self) -> str:
        with self._server(self._control_ctx, "off", "off") as remote:
            if self._control(remote).faults:
                return "inconclusive"
        with self._server(self._ctx, "off", "off") as remote:
            if self._gate(remote).faults:
                return "void"
        for letter, speculate in [("A", self._speculate)] * (self._speculate != "off") + [
            ("C", "off")
        ]:
            with self._server(self._ctx, "rebuild", speculate, audit=f"{letter} logits") as remote:
                alone, together = (
                    self._cell(f"{letter}{count}", remote, count) for count in (1, 2)
                )
            if bool(alone.faults) != bool(together.faults):
                together.faults.append(f"its verdict differs from {alone.name}'s")
        return "failed" if any(cell.faults for cell in self._cells) else "passed"

    @contextmanager
    def _server(self, ctx: int, shift: str, speculate: str, audit: str = "") -> Iterator[Remote]:
        audits: list[Audit] = []

        def load(*given: Any) -> Engine:
            audits.append(Audit(self._backend.load(*given), given[-1]))
            return cast(Engine, audits[0])

        # Only in fixed shapes do repeated runs in bfloat16 give the same bytes.
        chosen: dict[str, Any] = {
            "ctx": ctx,
            "context_shift": shift,
            "speculate": speculate,
            "parallel": 2,
            "dtype": self._dtype,
        }
        chosen |= {
            "deterministic": self._dtype == "bfloat16",
            "history": "live",
            "transient_tag": (),
            "thinking": False,
            "disk_cache": 0,
            "max_queue": 2,
        }
        backend = replace(self._backend, load=load) if audit else self._backend
        service = open_service(replace(self._base, **chosen), backend)
        with in_background(service) as url:
            yield Remote.at(url)
            if audit:
                service.worker.stop(audits[0].compare)
        if audit:
            worst, tolerance = audits[0].worst, _TOLERANCE[self._dtype]
            cell = self._add(
                audit,
                {"states against a cold run": audits[0].checked, "worst error": f"{worst:.1e}"},
            )
            cell.faults += [f"that is past {tolerance}"] * (
                worst > tolerance or not audits[0].checked
            )
        audits.clear()

    def _add(self, name: str, shown: dict[str, Any]) -> Cell:
        self._cells.append(Cell(name, shown))
        print(f"{name} done", file=sys.stderr)
        return self._cells[-1]

    def _control(self, remote: Remote) -> Cell:
        outcomes = []
        for markers in self._texts.casts:
            dialogue = Dialogue(remote, self._texts)
            try:
                self._scripts.append(dialogue.compose(markers, self._ctx))
                outcomes.append(dialogue.question(markers, self._branches))
            except ReplyError as error:
                raise StartupError(f"the control did not run ({error}): lower --ctx") from error
        self._sizes = [outcome.longest for outcome in outcomes]
        whole = [count for o in outcomes for count in (o.m1_whole, o.recalled[1])]
        cell = self._add(
            "control",
            {
                "M1": self._shares(whole[::2]),
                "M2": self._shares(whole[1::2]),
                "tokens": max(self._sizes),
            },
        )
        cell.faults += ["the model cannot recall the markers even with no shift"] * (
            min(whole) < self._branches
        )
        return cell

    def _gate(self, remote: Remote) -> Cell:
        try:
            self._converse(remote, 0)
            refused = False
        except ReplyError as error:
            refused = "maximum context length" in str(error)
        cell = self._add(
            "gate 0", {"with shift off": "overflow error" if refused else "no overflow error"}
        )
        cell.faults += ["the conversation does not overflow, so it shows nothing"] * (not refused)
        return cell

    def _converse(self, remote: Remote, number: int) -> Outcome:
        dialogue = Dialogue(remote, self._texts)
        for text in self._scripts[number]:
            dialogue.say(text)
        return dialogue.question(self._texts.casts[number], self._branches)

    def _cell(self, name: str, remote: Remote, count: int) -> Cell:
        try:
            with ThreadPoolExecutor(count) as pool:
                runs, repeats = (
                    list(pool.map(self._converse, [remote] * count, range(count))) for _ in "12"
                )
        except ReplyError as error:
            cell = self._add(name, {})
            cell.faults.append(f"a request failed: {error}")
            return cell
        drafted, accepted = sum(run.drafted for run in runs), sum(run.accepted for run in runs)
        shown = {f"M{n + 1}": self._shares([run.recalled[n] for run in runs]) for n in (0, 1)}
        cell = self._add(
            name,
            shown
            | {"shifts": max(run.shifts for run in runs), "drafted": drafted, "accepted": accepted},
        )
        for number, (run, repeat) in enumerate(zip(runs, repeats, strict=True)):
            others, said = self._texts.casts[1 - number], " ".join(run.replies)
            # A cut frees half of what the system prompt leaves: at least a third of the context.
            needed = 1 + (self._sizes[number] - self._ctx) // (self._ctx // 3)
            checks = {
                "no shift happened": not run.shifts,
                "more shifts than the arithmetic needs": run.shifts > needed,
                "M2 was not recalled whole every time": run.recalled[1] < self._branches,
                "M1 outlived its cut": run.recalled[0] > self._branches // 5,
                "a repeated run differs": run.replies != repeat.replies,
                "a word of the other cast appears": any(marker.facts_in(said) for marker in others),
            }
            cell.faults += [
                f"conversation {number + 1}: {fault}" for fault, found in checks.items() if found
            ]
        if name[0] == "A" and self._flags.speculate == "mtp" and 3 * accepted < drafted:
            cell.faults.append(
                "under a third of the head's drafts were accepted: is it this model's?"
            )
        if name[0] == "A" and not 0 < accepted < drafted:
            cell.faults.append("drafts were not both accepted and rejected")
        return cell

    def _shares(self, counts: list[int]) -> str:
        return " and ".join(f"{count}/{self._branches}" for count in counts)

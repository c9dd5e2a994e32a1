"""The world outside a generated workflow. It counts effects itself, and never asks the engine."""

import json
import os
from collections import Counter, defaultdict

import jalon

EDITED = " as edited"
_MAX_PAUSES = 80


class Broken(AssertionError):
    """A promise did not hold."""


class Declined(Exception):
    def __init__(self, *, label):
        self.label = label


class Outside:
    """Steps find it as their resources. Each `on_` hook does nothing here, and is for a checker to override."""

    def __init__(self, pauses=(0,)):
        self.is_healed = False
        self.deploys = 0
        # The call that the deployed code makes with other arguments: the type of its entry, and its label.
        self.edited = None
        self.effects = defaultdict(list)
        self.refusals = Counter()
        # The outcome that the workflow saw for each node, if a checker keeps them.
        self.seen = {}
        self._pauses = pauses
        self._paused = 0

    def pause(self):
        """Seconds for a step to take. A second attempt takes another time, so it ends in another order."""
        self._paused += 1
        # Or a step that always outlasts its time-out would be doubted and tried again for ever.
        return self._pauses[self._paused % len(self._pauses)] if self._paused < _MAX_PAUSES else 0

    def as_deployed(self, kind, label, context):
        return context + EDITED if self.edited == (kind, label) else context

    def note(self, event, label, key, context):
        if event == "refused":
            self.refusals[label] += 1
        else:
            self.effects[label].append((key, context))

    def apply(self, step, label, context):
        """The effect of a step. An idempotent one is dropped if its key has been seen."""
        key = jalon.current().key
        self.on_call(label, context)
        if step.reports:
            jalon.current().spend(0.1)
        if step.is_broken and not self.is_healed:
            raise Declined(label=label) if step.declares else ValueError(label)
        if self.refusals[label] < step.refusals and not step.is_broken:
            self.note("refused", label, key, context)
            refusal = jalon.NotApplied()
            refusal.retry_after = 7 * step.reports
            raise refusal
        if step.effect != "idempotent" or not self.has_applied(label, key):
            self.note("applied", label, key, context)

    def has_applied(self, label, key):
        return any(key == seen for seen, _ in self.effects.get(label, ()))

    def on_call(self, label, context): ...
    def on_start(self, label): ...
    def on_save(self, label): ...
    def on_end(self, label): ...
    def on_outcome(self, label, node, outcome): ...


class OutsideOnDisk(Outside):
    """For processes that are really killed: each event is one append to a file."""

    def __init__(self, path, pauses=(0,)):
        super().__init__(pauses)
        self._path = path
        for line in path.read_text().splitlines() if path.exists() else ():
            super().note(*json.loads(line))

    def note(self, *event):
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, json.dumps(event).encode() + b"\n")
        os.close(descriptor)
        super().note(*event)

"""Checking one run's entries, from a journal or a bundle: their key, their chain, then their sense."""

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from jalon.journal.format import entries as e
from jalon.journal.format.chain import KEY_VARIABLE, Chain, ask_for_key, chain_for_new_runs
from jalon.journal.format.entries import is_final
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.chain_check import ChainEnd, Finding, StoredEntry, find_break
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.lifecycle import next_state


@dataclasses.dataclass
class Verification:
    """`findings` has the first break of each run, and `repaired` those that a reindex has put right.

    `head` is that of the one run that was checked, or that of the record of prunes for a whole journal.
    """

    subject: str
    runs: int = 0
    entries: int = 0
    pruned: int = 0
    head: str | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    repaired: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def verdict(self) -> Literal["intact", "broken", "unchecked"]:
        """`unchecked`: nothing was found broken, but a key is missing."""
        if any(finding.kind != "key" for finding in self.findings):
            return "broken"
        return "unchecked" if self.findings else "intact"

    @property
    def ok(self) -> bool:
        return not self.findings

    def to_json(self) -> dict[str, Any]:
        plain = ("ok", "verdict", "subject", "runs", "entries", "pruned", "head", "notes")
        lists = {key: [finding.to_json() for finding in getattr(self, key)] for key in ("findings", "repaired")}
        return {key: getattr(self, key) for key in plain} | lists


def parse_head(text: str | None) -> bytes | None:
    if text is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise InvalidInput("A head is 64 hexadecimal digits, as `head` in: jalon workflow ID --json")
    return None if text is None else bytes.fromhex(text)


def locate_head(head: bytes | None, run_id: str, links: Sequence[ChainedEntry]) -> str | None:
    """In words, where a checked chain has a head that was kept earlier."""
    for link in links if head else ():
        if link.hash == head:
            later = len(links) - link.seq
            rest = f"it says nothing of the {later:,} added since" if later else "that is its last"
            return f"Run {run_id} contains the head given, at entry {link.seq}: {rest}."
    return None


def choose_chain(what: str, run_id: str, key_id: str, *, allow_plain: bool) -> Chain | Finding:
    """With a key at hand nothing plain is trusted, since anyone can rewrite a keyed chain as a plain one."""
    present = chain_for_new_runs()
    if key_id == present.key_id:
        return present
    if key_id:
        return Finding("key", ask_for_key(what, key_id), run_id)
    if allow_plain:
        return Chain()
    message = (
        f"{what} is not keyed, though {KEY_VARIABLE} is set: it was made without the key, or rewritten by someone "
        "who lacks it. If you know that it was made without, verify with --allow-plain."
    )
    return Finding("plain", message, run_id)


def check_entries(
    run_id: str, stored: Sequence[StoredEntry], end: ChainEnd | None, *, allow_plain: bool
) -> list[ChainedEntry] | Finding:
    """A run's entries, decoded, or else the first thing that is wrong with them."""
    chain = choose_chain(f"Run {run_id}", run_id, _key_id(stored, end), allow_plain=allow_plain)
    if isinstance(chain, Finding):
        return chain
    if broken := find_break(chain, run_id, stored, end):
        return broken
    links, rules = [], _Rules(chain.key_id)
    for row in stored:
        try:
            entry = e.decode_entry(row.body)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            problem: str | None = f"it can't be read ({error})"
        else:
            problem = rules.admit(entry)
        if problem:
            return Finding("illegal", f"Entry {row.seq} of run {run_id} is illegal: {problem}.", run_id, row.seq)
        links.append(ChainedEntry(row.seq, row.body, row.hash, entry))
    return links


def _key_id(stored: Sequence[StoredEntry], end: ChainEnd | None) -> str:
    """The first entry's word, unless the hashes show how they were made: an edit must not pass for a wrong key."""
    present = chain_for_new_runs()
    for chain in (present, Chain()) if len(stored) > 1 else ():
        if chain.next_link(stored[0].hash, stored[1].body) == stored[1].hash:
            return chain.key_id
    with suppress(ValueError, RecursionError, IndexError, msgspec.DecodeError):
        return msgspec.json.decode(stored[0].body, type=e.RunCreated).key_id
    return end.key_id if end else present.key_id


class _Rules:
    """What no engine would have written, however good the hashes are."""

    def __init__(self, key_id: str) -> None:
        self._key_id = key_id
        self._history: History | None = None
        self._states: dict[str, e.State] = {e.ROOT: "pending"}
        self._digests: dict[str, str] = {}
        self._answered: set[str] = set()
        self._is_over = False

    def admit(self, entry: e.Entry) -> str | None:
        """Take the next entry in, or say why it can't come here."""
        if isinstance(entry, e.RunCreated):
            if self._history:
                return "the run was created already"
            if entry.key_id != self._key_id:
                return "it names a key that the chain was not made with"
            self._history = fold([entry])
            return None
        if self._history is None:
            return "a run begins with its creation"
        # Most of a long run's entries are of steps, and no rule but the history's own is about those.
        is_of_step = type(entry) in (e.StepStarted, e.StepFinished) and not self._is_over
        if problem := None if is_of_step else self._of_machine(entry) or self._of_request(entry):
            return problem
        try:
            self._history.apply(entry)
        except (LookupError, ValueError, AssertionError):
            return "it refers to something that no earlier entry began"
        return None

    def _of_machine(self, entry: e.Entry) -> str | None:
        match entry:
            case e.MachineStarted(path=e.ROOT):
                return "the run can't be its own child"
            case e.MachineStarted():
                self._states[entry.path] = "running"
            case e.Transitioned(path=e.ROOT) | e.StepStarted() if self._is_over:
                return "the run was over"
            case e.Transitioned() if entry.path in self._states:
                before = self._states[entry.path]
                if next_state(before, entry.trigger) != entry.state:
                    return f"machine {entry.path} can't go from {before} to {entry.state} by `{entry.trigger}`"
                self._states[entry.path] = entry.state
                self._is_over |= entry.path == e.ROOT and is_final(entry)
        return None

    def _of_request(self, entry: e.Entry) -> str | None:
        match entry:
            case e.RequestOpened():
                if entry.id in self._digests:
                    return f"{entry.id} was opened already"
                self._digests[entry.id] = entry.digest
            case e.RequestAnswered():
                if entry.id in self._answered:
                    return f"{entry.id} was answered already"
                if self._digests.get(entry.id) != entry.digest:
                    return f"it answers something other than what {entry.id} showed"
                self._answered.add(entry.id)
        return None

"""Verifying a journal, or one run in it, and rebuilding its indexes."""

import msgspec

from jalon.common.accounts import system_user
from jalon.journal.format.chain import chain_for_new_runs
from jalon.journal.format.pruned import PrunedRun, StoredRecord, decode_pruned, link_record
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.maintenance.chain_check import Finding
from jalon.statemachine.audit.verify_entries import Verification, check_entries, choose_chain, locate_head, parse_head
from jalon.statemachine.core.engine.lookup import require_run


def check_run(maintenance: Maintenance, run_id: str, *, allow_plain: bool) -> tuple[list[ChainedEntry], Finding | None]:
    """A run's entries if they are sound, and its first break. Call it inside a transaction."""
    # What a prune has yet to delete is no longer a run.
    is_pruned = maintenance.is_pruned(run_id)
    stored, end = [] if is_pruned else maintenance.stored_entries(run_id), maintenance.chain_end(run_id)
    links = check_entries(run_id, stored, end, allow_plain=allow_plain) if stored else []
    if isinstance(links, Finding):
        return [], links
    try:
        difference = maintenance.check_index(run_id, links)
    except msgspec.DecodeError as error:
        return links, Finding("illegal", f"A message in the inbox of run {run_id} can't be read ({error}).", run_id)
    if difference is None:
        return links, None
    if end and not stored and not is_pruned:
        difference += ", or else all of its entries were deleted"
    return links, Finding("index", f"The index disagrees with the entries of run {run_id}: {difference}.", run_id)


def check_records(records: list[StoredRecord], *, allow_plain: bool) -> list[Finding]:
    """The record of prunes: its first break, and the first record that the key at hand doesn't suit."""
    previous, of_keys = b"", dict[str, Finding]()
    for number, stored in enumerate(records, 1):
        what = f"Record {number} of the pruned runs ({stored.run_id})"
        broken = Finding("edited", f"{what} was edited or inserted, or the one before it is missing.", stored.run_id)
        try:
            record = decode_pruned(stored.body)
        except (ValueError, msgspec.DecodeError):
            return [broken]
        chain = choose_chain(what, stored.run_id, record.key_id, allow_plain=allow_plain)
        if isinstance(chain, Finding):
            of_keys.setdefault(record.key_id, chain)
        elif link_record(chain, previous, stored.body) != stored.hash or record.id != stored.run_id:
            return [broken]
        previous = stored.hash
    return list(of_keys.values())


def is_exact(maintenance: Maintenance, reference: str) -> bool:
    """Whether to take this for an id without asking the index, which may be what is broken."""
    return maintenance.read(lambda: not maintenance.has_every_table() or _is_known(maintenance, reference))


def _is_known(maintenance: Maintenance, run_id: str) -> bool:
    return maintenance.has_entries(run_id) or maintenance.is_pruned(run_id)


def _survey(maintenance: Maintenance, run_id: str | None) -> tuple[list[Finding], list[str] | None]:
    """What is wrong with the schema or the file, and the runs to verify: None if a table is missing."""
    findings = maintenance.check_schema()
    if not maintenance.has_every_table():
        return findings, None
    if run_id is None and (of_file := maintenance.check_file()):
        findings.append(of_file)
    if run_id is not None and not _is_known(maintenance, run_id):
        require_run(maintenance.store, run_id)
    return findings, maintenance.mentioned_ids() if run_id is None else [run_id]


class Verifier:
    """Reads each run in a snapshot of its own, so that live runs are neither held up nor caught half-way."""

    def __init__(self, *, head: str | None, reindex: bool, allow_plain: bool, now: int) -> None:
        self._head = parse_head(head)
        self._reindexes = reindex
        self._allow_plain = allow_plain
        self._now = now
        self._head_place: str | None = None
        # Those of the one run that was asked for, if they are sound.
        self.links: list[ChainedEntry] = []

    def verify(self, maintenance: Maintenance, run_id: str | None) -> Verification:
        outcome = Verification(f"Journal {maintenance.location}" if run_id is None else f"Run {run_id}")
        if self._reindexes:
            outcome.repaired += maintenance.write(maintenance.repair_schema)
        of_schema, run_ids = maintenance.read(lambda: _survey(maintenance, run_id))
        if run_ids is None:
            outcome.findings += of_schema
            return outcome
        for id in run_ids:
            links = self._verify_run(maintenance, id, outcome)
            if links and run_id is not None:
                outcome.head, self.links = links[-1].hash.hex(), links
        # After the runs, so that one pruned meanwhile is found here.
        self._verify_records(maintenance, run_id, outcome)
        self._report_head(run_id, outcome)
        outcome.findings += of_schema
        outcome.findings.sort(key=lambda finding: finding.kind == "key")
        return outcome

    def _verify_run(self, maintenance: Maintenance, run_id: str, outcome: Verification) -> list[ChainedEntry]:
        links, finding = maintenance.read(lambda: check_run(maintenance, run_id, allow_plain=self._allow_plain))
        if finding and finding.kind == "index" and self._reindexes:
            links, finding, is_repaired = maintenance.write(lambda: self._check_and_repair(maintenance, run_id))
            if finding and is_repaired:
                outcome.repaired.append(finding)
                finding = None
        outcome.runs += bool(links or finding)
        outcome.entries += len(links)
        outcome.findings += [finding] if finding else []
        self._head_place = self._head_place or locate_head(self._head, run_id, links)
        return links

    def _check_and_repair(
        self, maintenance: Maintenance, run_id: str
    ) -> tuple[list[ChainedEntry], Finding | None, bool]:
        # Again, since the run may have moved on, and with it held still.
        maintenance.store.lock_run(run_id)
        links, finding = check_run(maintenance, run_id, allow_plain=self._allow_plain)
        return links, finding, bool(finding and finding.kind == "index" and self._repair(maintenance, run_id, links))

    def _repair(self, maintenance: Maintenance, run_id: str, links: list[ChainedEntry]) -> bool:
        if maintenance.is_pruned(run_id):
            # A forged record must not get a run's row dropped, and so its entries deleted by the next prune.
            if check_records(maintenance.stored_records(), allow_plain=self._allow_plain):
                return False
        elif not links and (end := maintenance.chain_end(run_id)):
            # The row may be all that is left of a run: its id stays taken, and its loss on record.
            workflow, key_id = str(require_run(maintenance.store, run_id).workflow), chain_for_new_runs().key_id
            now, user = self._now, system_user()
            maintenance.record_pruned(
                PrunedRun(run_id, workflow, "lost", end.head.hex(), end.seq, now, now, user, key_id)
            )
        maintenance.reindex(run_id, links)
        return True

    def _verify_records(self, maintenance: Maintenance, run_id: str | None, outcome: Verification) -> None:
        if run_id is not None and not maintenance.read(lambda: maintenance.is_pruned(run_id)):
            return
        records, half_pruned = maintenance.read(lambda: (maintenance.stored_records(), maintenance.half_pruned_ids()))
        findings = check_records(records, allow_plain=self._allow_plain)
        outcome.findings += findings
        if findings:
            return
        for number, stored in enumerate(records, 1):
            if run_id not in (None, stored.run_id):
                continue
            record = decode_pruned(stored.body)
            outcome.pruned += 1
            outcome.head = stored.hash.hex() if run_id is None else record.head
            if record.outcome == "lost":
                outcome.notes.append(f"Run {record.id} had lost all of its entries when {record.by} reindexed it.")
            elif run_id is not None:
                outcome.notes.append(f"{record.describe()} Only that record was checked.")
            if self._head and self._head.hex() == record.head and record.outcome != "lost":
                self._head_place = f"The head given is the one that run {record.id} had when it was pruned."
            elif self._head == stored.hash:
                self._head_place = f"The record of prunes contains the head given, at record {number}."
        if half_pruned:
            outcome.notes.append("A prune is under way or was cut short. The next one deletes the entries it left.")

    def _report_head(self, run_id: str | None, outcome: Verification) -> None:
        if self._head_place:
            outcome.notes.append(self._head_place)
        elif self._head and not outcome.findings:
            pruned = " Of a pruned run only the last head is kept." if outcome.pruned else ""
            message = f"{outcome.subject} doesn't contain the head given: it was rewritten or cut off, or the head"
            outcome.findings.append(Finding("head", f"{message} comes from elsewhere.{pruned}", run_id))

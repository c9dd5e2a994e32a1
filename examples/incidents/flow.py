"""Triage and plan incidents side by side, ask for each plan's approval, and put approved ones in a ledger.

jalon run flow.py:sweep --input '{"file": "incidents.json", "ledger": "ledger.jsonl"}'
"""

import json
import os
import time
from collections import Counter
from pathlib import Path

import msgspec

import jalon

# The steps pause this long where real ones would call a service, which leaves time to kill the process.
SERVICE_SECONDS = 0.4
RUNBOOK = {
    "deploy": "Roll {service} back to its previous release",
    "disk": "Add storage to {service} and rotate its logs",
    "certificate": "Renew the certificate of {service}",
    "latency": "Double the replicas of {service}",
}


class Incident(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    service: str
    summary: str
    users_affected: int = 0


class Plan(msgspec.Struct):
    incident: str
    severity: str
    action: str


class Report(msgspec.Struct):
    recorded: list[str]
    denied: list[str]
    failed: list[str]


@jalon.step(effect="none")
def read_incidents(file: str) -> list[Incident]:
    incidents = msgspec.json.decode(Path(file).read_text(encoding="utf-8-sig"), type=list[Incident])
    if repeated := [id for id, count in Counter(incident.id for incident in incidents).items() if count > 1]:
        raise ValueError(f"{file} lists {', '.join(repeated)} more than once")
    return incidents


@jalon.step(effect="none", retries=2)
def triage(incident: Incident) -> str:
    time.sleep(SERVICE_SECONDS)
    return "high" if incident.users_affected >= 1000 else "medium" if incident.users_affected else "low"


@jalon.step(effect="none", retries=2)
def make_plan(incident: Incident, severity: str) -> Plan:
    time.sleep(SERVICE_SECONDS)
    known = (action for word, action in RUNBOOK.items() if word in incident.summary.lower())
    action = next(known, "Page the owner of {service}")
    return Plan(incident.id, severity, action.format(service=incident.service))


@jalon.step(lock="ledger")
def record(plan: Plan, approver: str, ledger: str) -> str:
    entry = {**msgspec.structs.asdict(plan), "approver": approver, "key": jalon.current().key}
    with open(ledger, "a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
        file.flush()
        os.fsync(file.fileno())
    time.sleep(SERVICE_SECONDS)
    return plan.incident


@record.reconcile
def find_in_ledger(plan: Plan, approver: str, ledger: str) -> str:
    """After a crash: the step's key is in the ledger if, and only if, its line was written."""
    if Path(ledger).exists() and jalon.current().key in Path(ledger).read_text(encoding="utf-8"):
        return plan.incident
    raise jalon.NotApplied


@jalon.workflow
async def remediate(incident: Incident, ledger: str) -> str:
    plan = await make_plan(incident, await triage(incident))
    approval = await jalon.approve(plan)
    return await record(plan, approval.by, ledger)


@jalon.workflow
async def sweep(file: str, ledger: str = "ledger.jsonl") -> Report:
    incidents = await read_incidents(file)
    outcomes = await jalon.parallel(
        lambda incident: remediate(incident, ledger), incidents, max_concurrency=3, errors="collect"
    )
    report = Report([], [], [])
    for incident, outcome in zip(incidents, outcomes, strict=True):
        if isinstance(outcome, str):
            report.recorded.append(incident.id)
        elif isinstance(outcome, jalon.Rejected):
            report.denied.append(incident.id)
        else:
            report.failed.append(f"{incident.id}: {outcome}")
    return report

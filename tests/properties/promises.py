"""What must be true of a run's journal and of its effects. Each message starts with its promise's number.

The journal is read as plain JSON with sqlite3, so that no bug of the engine's own reader can hide another.
"""

import json
from collections import Counter, defaultdict
from hashlib import sha256

from properties.nodes import Catch, Child, Embed, Finally, Group, Race, Series, Step, model
from properties.outside import Broken

_UNENDED = {"pending", "running", "waiting", "error"}
_LEGAL = {
    "start": ({"pending"}, "running"),
    "wait": ({"running"}, "waiting"),
    "wake": ({"waiting"}, "running"),
    "finish": ({"running"}, "done"),
    "fail": ({"running"}, "error"),
    "resume": ({"error"}, "running"),
    "halt": (_UNENDED, "error"),
    "cancel": (_UNENDED, "error"),
}
CANCELLED = ("error", "Cancelled")
_APART = str.maketrans("[]:>", "    ")
_OUTCOMES = {"step_finished", "attempt_failed", "attempt_voided"}


def require(holds, promise, problem):
    if not holds:
        raise Broken(f"Promise {promise}: {problem}")


def _branches_of(group):
    """What the paths of a group's branches start with."""
    path, position = group
    return f"{path.rstrip('/')}/{position}."


class Auditor:
    """Follows a run's committed entries, and checks each against those before it."""

    def __init__(self, connection, run_id):
        self.entries = []
        self.states = {"/": "pending"}
        self.intents = {}
        self.open = {}
        self.finished = set()
        self.requests = {}
        self.saved = {}
        self.status = {}
        self.is_cancelled = self.is_over = False
        self._connection = connection
        self._run_id = run_id
        self._head = sha256(run_id.encode()).digest()
        self._settled_requests = set()
        self._once_only = set()
        self._winners = {}
        # For each embed: its calls in the order of their ends, each with how many had started, and if it was cancelled.
        self._endings = defaultdict(list)
        self._is_stopped = self._was_retried = False

    def catch_up(self):
        query = "SELECT seq, body, hash FROM entries WHERE run_id = ? AND seq > ? ORDER BY seq"
        for seq, body, link in self._connection.execute(query, (self._run_id, len(self.entries))).fetchall():
            self._head = sha256(self._head + body.encode()).digest()
            require((seq, link) == (len(self.entries) + 1, self._head), 2, f"the chain breaks at entry {seq}")
            self.entries.append(entry := json.loads(body))
            place = (entry.get("path"), entry.get("position"))
            if entry["type"] in _OUTCOMES:
                self.open.pop(place, None)
            getattr(self, f"_{entry['type']}", lambda *_: None)(entry, place)

    def calls(self):
        """The steps, children and requests that are recorded, as `Outside.edited` names them."""
        shown = ((entry["type"], entry.get("input") or entry.get("subject")) for entry in self.entries)
        return sorted(
            {(kind, given["label"]) for kind, given in shown if isinstance(given, dict) and "context" in given}
        )

    def _once(self, entry, place, promise):
        event = (entry["type"], *place)
        require(event not in self._once_only, promise, f"{entry['type']} is recorded twice at {place}")
        self._once_only.add(event)

    def _machine_started(self, entry, place):
        require(entry["path"] not in self.states, 5, f"{entry['path']} started twice")
        self._require_not_left_behind(entry["path"])
        self.states[entry["path"]] = "running"

    def _transitioned(self, entry, place):
        path, (sources, state) = entry["path"], _LEGAL[entry["trigger"]]
        require(self.states[path] in sources and entry["state"] == state, 1, f"{self.states[path]} can't take {entry}")
        require(not self.is_over, 1, f"{entry} comes after the run's end")
        self.states[path] = state
        if entry.get("failure", {}).get("message") == "It lost the race.":
            is_decided = any(path.startswith(_branches_of(race)) for race in self._winners)
            require(is_decided, 5, f"the race at {path} has no recorded winner")
        if path == "/" and state == "done":
            effectful = [intent for intent in self.open.values() if intent["effect"] != "none"]
            require(not effectful, 4, f"the run is done, but these have no outcome: {effectful}")
            require(not self.is_cancelled, 11, "the run is done, though it was cancelled")
        is_refused = entry["trigger"] == "fail" and entry["failure"]["reason"] in ("rejected", "expired")
        self.is_over = path == "/" and (state == "done" or entry["trigger"] == "cancel" or is_refused)

    def _step_started(self, entry, place):
        require(not self._is_stopped, 11, f"an intent at {place} comes after a stop")
        require(place not in self.finished, 4, f"the recorded step at {place} is started again")
        is_doubtful = place in self.open and entry["effect"] == "once"
        require(not is_doubtful, 4, f"the open `once` intent at {place} is run again")
        if place not in self.intents:
            self._require_not_left_behind(entry["path"])
        earlier = self.intents.get(place, entry | {"attempt": 0})
        is_next = (entry["key"], entry.get("attempt", 1)) == (earlier["key"], earlier.get("attempt", 1) + 1)
        require(is_next, 4, f"{entry} is not the attempt after {earlier}")
        self.intents[place] = self.open[place] = entry
        require(len({it["key"] for it in self.intents.values()}) == len(self.intents), 4, "two steps share a key")

    def _require_not_left_behind(self, path):
        for place, winner in self._winners.items():
            group = _branches_of(place)
            has_lost = path.startswith(group) and not f"{path}/".startswith(f"{group}{winner}/")
            require(not has_lost, 9, f"{path} starts something new, after branch {winner} ended its group")
        for place, endings in self._endings.items():
            cancelled = tuple(f"{_branches_of(place)}{branch}/" for branch, _, is_cancelled in endings if is_cancelled)
            require(not f"{path}/".startswith(cancelled), 9, f"{path} starts something new, after it was cancelled")

    def _keyed_call_ended(self, entry, place):
        endings, group = self._endings[place], _branches_of(place)
        require(all(entry["branch"] != it[0] for it in endings), 5, f"{entry} ends a call twice")
        started = sum(path.startswith(group) and "/" not in path.removeprefix(group) for path in self.states)
        endings.append((entry["branch"], started, entry.get("is_cancelled")))

    def _step_finished(self, entry, place):
        self.finished.add(place)

    def _step_saved(self, entry, place):
        require(place in self.open, 4, f"{entry} is from an attempt that has ended")
        self.saved[place] = entry["value"]

    def _status_set(self, entry, place):
        has_gone_on = all(entry["value"].get(label, 0) >= count for label, count in self.status.items())
        require(has_gone_on or self._was_retried, 14, f"the status went back from {self.status} to {entry['value']}")
        self.status = entry["value"]

    def _signal_sent(self, entry, place):
        if "key" in entry:
            self._once(entry, (entry["key"], None), 8)

    def _input_checked(self, entry, place):
        self._once(entry, ("/", None), 6)

    def _resume_requested(self, entry, place):
        self._is_stopped = False

    def check_chunks(self):
        """A reader misses none of an attempt whose outcome is recorded."""
        query = "SELECT number, value, attempt FROM chunks WHERE run_id = ? ORDER BY number"
        chunks = self._connection.execute(query, (self._run_id,)).fetchall()
        require([number for number, *_ in chunks] == list(range(1, len(chunks) + 1)), 14, f"{chunks} have a gap")
        for place in self.saved.keys() & self.finished:
            label = self.intents[place]["input"]["label"]
            is_there = (json.dumps(label), self.saved[place]) in [chunk[1:] for chunk in chunks]
            require(is_there, 14, f"a chunk of {label} is missing from {chunks}")

    def _failure_lifted(self, entry, place):
        """A retry voids what came after the failure in its machine, and reopens the group that it ended."""
        (path, position), self._was_retried = place, True
        voided_calls = ()
        if "branch" in entry:
            endings = self._endings[place]
            at = [ending[0] for ending in endings].index(entry["branch"])
            voided_calls = tuple(f"{_branches_of(place)}{branch}/" for branch in range(endings[at][1], 3))
            del endings[at:]
        for endings in (it for at, it in self._endings.items() if at[0] == path and position is None):
            while endings and endings[-1][2]:
                endings.pop()

        def is_void(at, at_position=None):
            if at == path:
                return at_position is not None and at_position > position
            if f"{at}/".startswith(voided_calls):
                return True
            prefix = path.rstrip("/") + "/"
            return at.startswith(prefix) and int(at.removeprefix(prefix).split("/")[0].split(".")[0]) > position

        if position is not None:
            self.states = {at: state for at, state in self.states.items() if not is_void(at)}
            self.intents = {at: intent for at, intent in self.intents.items() if not is_void(*at)}
            self.saved = {at: value for at, value in self.saved.items() if not is_void(*at)}
            self.finished = {at for at in self.finished if not is_void(*at)}
            self._once_only = {event for event in self._once_only if not is_void(*event[1:])}
            self._endings = defaultdict(list, {at: it for at, it in self._endings.items() if not is_void(*at)})
            self._winners = {at: won for at, won in self._winners.items() if at != place and not is_void(*at)}

    def _request_opened(self, entry, place):
        require(entry["id"] == f"r{len(self.requests) + 1}", 8, f"{entry['id']} is out of turn")
        self.requests[entry["id"]] = entry

    def _request_answered(self, entry, place):
        opened = self.requests[entry["id"]]
        require(entry["id"] not in self._settled_requests or self._was_withdrawn(entry), 8, f"{entry} comes too late")
        require(entry["digest"] == opened["digest"], 8, f"{entry} is for another subject")
        self._settled_requests.add(entry["id"])

    def _was_withdrawn(self, answer):
        """An answer can be accepted into the inbox just as the owner withdraws its request."""
        earlier = [entry for entry in self.entries[:-1] if entry.get("id") == answer["id"]]
        return [entry.get("how") for entry in earlier[1:]] == ["withdrawn"]

    def _request_closed(self, entry, place):
        require(entry["id"] not in self._settled_requests, 8, f"{entry} closes a request twice")
        self._settled_requests.add(entry["id"])

    def _timer_set(self, entry, place):
        self._once(entry, place, 5)

    _group_opened = _value_recorded = _signal_awaited = _signal_received = _timer_set

    def _deadline_passed(self, entry, place):
        self._once(entry, place, 5)
        wait = [it for it in self.entries[:-1] if "deadline" in it and (it["path"], it["position"]) == place][-1]
        require(wait["deadline"] <= entry["at"], 5, f"{wait} ended before its deadline")
        sent = [it for it in self.entries if it["type"] == "signal_sent" and it["name"] == wait.get("name")]
        require(all(it["at"] > wait["deadline"] for it in sent), 10, f"{wait} expired, though {sent} came in time")

    def _group_decided(self, entry, place):
        require(place not in self._winners, 5, f"the group at {place} is decided twice")
        self._winners[place] = entry["branch"]

    def _cancel_delivered(self, entry, place):
        self._once(entry, (entry["path"], None), 11)

    def _stop_requested(self, entry, place):
        self._is_stopped = True

    def _cancel_requested(self, entry, place):
        self._is_stopped = False
        self.is_cancelled |= not self.is_over

    def _run_claimed(self, entry, place):
        self._is_stopped &= not entry.get("lifts")


def outcome_of(run, auditor):
    if run.state == "done":
        return "ok", run.result
    if run.reason == "failed":
        ending = [entry for entry in auditor.entries if entry.get("trigger") == "fail" and entry["path"] == "/"][-1]
        return "error", ending["failure"]["type"]
    return "error", {"rejected": "Rejected", "expired": "Expired"}.get(run.reason, run.reason or run.state)


def check_ending(tree, run, auditor, outside, top="n"):
    """Check a run that has ended against the model, and against the effects that the outside world counted."""
    auditor.catch_up()
    outcome = outcome_of(run, auditor)
    require(run.reason != "diverged", 7, f"unchanged code diverged: {run.error}")
    allowed = {("error", "cancelled")} if auditor.is_cancelled else model(tree, top, outside.is_healed)
    require(outcome in allowed, 6, f"the run gave {outcome} ({run.error}), and the model allows {sorted(allowed)}")
    require(run.reason in ("failed", "budget") or not run.requests, 9, f"it ended with {run.requests} open")
    require(run.status == auditor.status, 14, f"it shows the status {run.status}, not {auditor.status}")
    auditor.check_chunks()
    spent = sum(entry["type"] == "cost_recorded" for entry in auditor.entries) / 10
    require(run.cost == spent, 14, f"it shows a cost of {run.cost}, and its steps spent {spent}")
    for node, label in tree.walk(top):
        if isinstance(node, Series) and node.counts and outside.seen.get(label, CANCELLED)[0] == "ok":
            require(run.status.get(label) == len(node.nodes), 14, f"{label} has ended, and the status is {run.status}")
        effects = outside.effects.get(label, ())
        if isinstance(node, Step) and node.effect != "none":
            require(len(effects) <= 1, 4, f"the {node.effect} effect {label} happened {len(effects)} times")
            is_claimed = run.state == "done" and label in run.result.translate(_APART).split()
            require(effects or not is_claimed, 4, f"the result rests on {label}, whose effect never happened")
        # A cancelled run's clean-up is free of limits.
        if isinstance(node, Child) and node.max_steps is not None and not (outside.is_healed or auditor.is_cancelled):
            spent = [below for _, below in node.walk(label) if outside.effects.get(below)]
            require(len(spent) <= node.max_steps, 9, f"{label} may take {node.max_steps} steps, and took {spent}")
    if run.state == "done":
        _check_none_is_skipped(tree, top, outside)
    if run.reason == "cancelled" and not outside.is_healed:
        _check_clean_ups(tree, top, outside)


def _check_none_is_skipped(node, label, outside):
    """These steps must have run for `node` to succeed, though its result doesn't name them all."""
    if isinstance(node, Step):
        require(outside.effects.get(label), 4, f"the run is done without the effect {label}")
    elif isinstance(node, Series | Finally | Child) or (isinstance(node, Group) and not node.collects):
        for part, below in node.labelled(label):
            _check_none_is_skipped(part, below, outside)


def _check_clean_ups(node, label, outside):
    """Groups and budgets are left out, since either may rightly freeze a branch before it has cleaned up."""
    parts = node.labelled(label)
    if isinstance(node, Finally) and outside.seen.get(parts[0][1]) == CANCELLED:
        clean_up, below = parts[1]
        may_fail = clean_up.is_broken or clean_up.timeout
        require(outside.effects.get(below) or may_fail, 11, f"the clean-up {below} never ran")
    if isinstance(node, Series | Catch | Finally) or (isinstance(node, Child) and node.max_steps is None):
        for part, below in parts:
            _check_clean_ups(part, below, outside)


def check_concurrency(nodes, running):
    """`running` has the labels of the steps in flight."""
    locks = Counter((label.split(".")[0], nodes[label].lock) for label in running if nodes[label].lock)
    require(max(locks.values(), default=0) <= 1, 9, f"{sorted(running)} share a lock")
    for label, node in nodes.items():
        if isinstance(node, Group) and node.width and not any(isinstance(it, Race | Embed) for it, _ in node.walk()):
            depth = label.count(".") + 1
            branches = {step.split(".")[depth] for step in running if step.startswith(f"{label}.")}
            require(len(branches) <= node.width, 9, f"{label} is {node.width} wide, and runs {sorted(running)}")


class Limiters:
    """Counts attempts and exclusive workflows from outside, across all the runs and the crashes."""

    # At once, begun in a window, and that window in seconds.
    _BOUNDS = (("single", 1, None, None), ("paced", None, 2, 10), ("keyed", 2, 3, 100))

    def __init__(self, nodes, is_exclusive):
        self._nodes = nodes
        self._is_exclusive = is_exclusive
        self._starts = []

    def check_start(self, label, running, now):
        self._starts.append((label, now))
        for name, at_once, rate, seconds in (it for it in self._BOUNDS if it[0] in self._nodes[label].limiters):
            rivals = [other for other in running if self._shares(name, label, other)]
            require(len(rivals) <= (at_once or len(rivals)), 9, f"{sorted(rivals)} are all past the limiter {name}")
            if rate:
                begun = [it for it, at in self._starts if at > now - seconds * 1e6 and self._shares(name, label, it)]
                require(len(begun) <= rate, 9, f"{begun} began within {seconds} s under the limiter {name}")
        ours = self._exclusive_above(label)
        for other in running:
            for depth, workflow in self._exclusive_above(other).items():
                require(ours.get(depth, workflow) == workflow, 9, f"{label} and {other} are in rival workflows")

    def _shares(self, name, label, other):
        return name in self._nodes[other].limiters and (name != "keyed" or label[-1] == other[-1])

    def _exclusive_above(self, label):
        """By depth. A loser's last step may outlast every child above it, and so their permits, but not its run."""
        parts = label.split(".")
        above = [".".join(parts[:depth]) for depth in range(1, len(parts))]
        found = {-1: parts[0]} if self._is_exclusive else {}
        if any(isinstance(self._nodes[it], Race | Embed) for it in above):
            return found
        for depth, it in enumerate(above):
            if isinstance(self._nodes[it], Child) and self._nodes[it].is_exclusive:
                found[depth] = it
        return found


def check_counts(db):
    """The buckets' counts are those of the tickets and the expiries, and each waiter's lane is in a queue."""
    expected, waited_in = Counter(), set()
    for lane, state, has_begun in db.execute("SELECT lane, state, has_begun FROM tickets"):
        waited_in |= {lane} if state == "waiting" else set()
        for bucket in lane.split("\n")[1:] if state in ("held", "granted") else ():
            expected.update([(bucket, "held"), *[(bucket, "started")] * (not has_begun)])
    for bucket, is_pause in db.execute("SELECT bucket, is_pause FROM expiries"):
        expected[bucket, "pauses" if is_pause else "started"] += 1
    found = Counter()
    for bucket, *counts in db.execute("SELECT id, held, started, pauses FROM buckets"):
        found.update({(bucket, name): count for name, count in zip(("held", "started", "pauses"), counts, strict=True)})
    require(found == expected, 9, f"the limiters count {found}, and should count {expected}")
    lanes = {lane for (lane,) in db.execute("SELECT id FROM lanes")}
    require(lanes == waited_in, 9, f"the lanes are {lanes}, and the waiters are in {waited_in}")


def check_none_is_held(reader):
    """Every run has ended. A dead process's tickets are taken back only when someone needs their permits."""
    left = reader.db.execute("SELECT run_id, place, state FROM tickets WHERE owner IS NULL OR lane NOT LIKE 'step%'")
    require(not (leaked := left.fetchall()), 9, f"these tickets outlived their runs: {leaked}")

import re
from pathlib import Path

import pytest

from jalon.specs.language import faults as module
from jalon.specs.language.faults import Faults

REFERENCE = (Path(__file__).parents[3] / "docs/language.md").read_text()
TYPE = "IncompatibleExpressionType"

# What to replace in a valid program and by what, then the one fault: its code, what it marks, and part of what it says.
MISTAKES = [
    ("module depot.orders\n", "", "AstError", "limits run", "`module` line"),
    ("if total > Ceiling", "if total > Ceiling:", "AstError", ":", "no colon"),
    ("if total > Ceiling", "if total = Ceiling", "AstError", "=", "`==`"),
    ("if total > Ceiling", "if 1 < total < 9", "AstError", "<", "chained"),
    ("total < 0", "total < -1", "AstError", "-", "`0 - x`"),
    ("else if not", "elif not", "AstError", "elif", "`else if`"),
    ('give "sorry"', 'return "sorry"', "AstError", "return", "`give`"),
    ('give "sorry"', "give \u201csorry\u201d", "AstError", "\u201c", "curly quote"),
    ('give "sorry"', 'give "sorry', "AstError", '"sorry', "never ends"),
    ('give "sorry"', 'give "\\d"', "AstError", '"\\d"', "escape"),
    ('give "sorry"', 'give "\\ud800"', "AstError", '"\\ud800"', "escape"),
    ('give "sorry"', 'give f"a}"', "AstError", "}", "`}}`"),
    ('give "sorry"', 'give f"{1"', "AstError", '"', "still open"),
    ('give "sorry"', 'give "a".upper()', "AstError", "(", "no methods"),
    ('give "sorry"', 'give "a" ++\n            "b"', "AstError", "", "this line"),
    ('        give "sorry"', '\t\tgive "sorry"', "AstError", "\t\t", "tab"),
    ('        give "sorry"', '            give "sorry"', "AstError", 'give "sorry"', "too far"),
    ("        give sum(", "       give sum(", "AstError", " " * 7, "7 spaces"),
    ('        give "sorry"', '    give "sorry"', "AstError", "do", "nothing under"),
    ("        give tickets", "    give tickets", "AstError", "give", "under `do`"),
    ("            into total", "        into total", "AstError", "into", "statement above"),
    ("bind prices as", "bind prices", "AstError", "List", "`as`"),
    ("    takes wanted", "    take wanted", "AstError", "take", "Did you mean `takes`"),
    ("type Item\n", "type Item:\n", "AstError", ":", "no colon"),
    ("agent Picker", "agnet Picker", "AstError", "agnet", "Did you mean `agent`"),
    ("    due is Date", "    due as Date", "AstError", "as", "`is`"),
    ("    due is Date", "    due is date", "AstError", "date", "`Date`"),
    ("    fast\n", "    Fast\n", "AstError", "Fast", "lower case"),
    ("match order.speed", "match order.speed:", "AstError", ":", "no colon"),
    ("into reason", "into caf\xe9", "AstError", "\xe9", "ASCII"),
    ("are List of Item", "are List<Item>", "AstError", "<", "`List of Text`"),
    ("is Optional of Text", "is Text?", "AstError", "?", "`Optional of Text`"),
    ("  # as its tool", "  // as its tool", "AstError", "//", "starts with `#`"),
    ("# Every construct", "// It's every construct", "AstError", "//", "`#`"),
    ("case Speed.fast", "case _", "AstError", "_", "no catch-all"),
    ("case Speed.fast", "case fast", "AstError", "fast", "`case Enum.member`"),
    ("line.sku", "order.items[0]", "AstError", "[", "no index"),
    ("Int = 500", "Int = 5_000", "AstError", "_000", "`1000`"),
    ("Int = 500", "Int = sum([\n    500,\n])", "AstError", "", "this line"),
    ("as record Order {", "as Order {", "AstError", "{", "`record Type {"),
    ("bind prices as List of Float =", "prices =", "AstError", "prices", "`bind name as Type = value`"),
    ("bind prices as List of Float =", "bind prices =", "AstError", "=", "and a type"),
    ("note as note", "note as note and urgent", "AstError", "and", "stands alone"),
    ("each one in", "for one in", "AstError", "for", "`each item in items`"),
    ("with wanted as one", "wanted as one", "AstError", "wanted", "`with wanted as"),
    ("with wanted as one", "with wanted as one, n as 1", "AstError", ",", "one to a line"),
    ("callable_by strategy Fulfil", "callable_by Fulfil", "AstError", "Fulfil", "`callable_by strategy Name`"),
    ("    with order as order\n            into", "with order as order\n        into", "AstError", "with", "above"),
    ("max_steps as", "max_step as", "InvalidLimit", "max_step", "Did you mean `max_steps`"),
    ("max_steps as 500", "max_steps as 0", "InvalidLimit", "0", "from 1"),
    ("Int = 500", "Int = Base", "ConstantCycleDetected", "Base", "Base -> Base"),
    ("Int = 500", 'Int = "500"', TYPE, '"500"', "must be Int"),
    ("Int = 500", "Int = 9007199254740992", "IntOutOfRange", "9007199254740992", "at most"),
    ("Base * 10", "Base * 9007199254740991", "IntOutOfRange", "Base * 9007199254740991", "range"),
    ("total < 0", "total < 1e999", "FloatNotFinite", "1e999", "too large"),
    ("7 // 2", "7 // 0", "DivisionByZero", "0", "zero"),
    ("2030-01-01", "2030-02-30", "InvalidDate", '"2030-02-30"', "a day such as"),
    ("memory Stock\n", "memory Stock\nmemory Stock\n", "DuplicateDefinition", "Stock", "line 12"),
    ("into reason", "into total", "DuplicateDefinition", "total", "already bound"),
    ("    due is Date", "    due is Date\n    due is Text", "DuplicateDefinition", "due", "already declared"),
    ("case Speed.fast", "case Speed.slow", "DuplicateDefinition", "case Speed.slow", "already has a case"),
    ("takes wanted as Item", "takes wanted as Itme", "UnknownTypeReference", "Itme", "Did you mean `Item`"),
    ("urgent as Boolean", "urgent as Bool", "UnknownTypeReference", "Bool", "Did you mean `Boolean`"),
    ("give tickets", "give tikets", "UnknownReference", "tikets", "Did you mean `tickets`"),
    ("give tickets", "give [reason]", "UnknownReference", "reason", "ends with its block"),
    ("    uses Picker", "    uses Pickr", "UnknownReference", "Pickr", "Did you mean `Picker`"),
    ("sum(prices)", "len(prices)", "UnknownReference", "len", "`sum([1 for"),
    ("default Speed.slow", "default slow", "UnknownReference", "slow", "`Speed.slow`"),
    ("callable_by strategy Fulfil", "callable_by strategy Boss", "UnknownReference", "Boss", "`a.b.Boss`"),
    (
        "strategy Fulfil\n    call",
        "strategy depot.Fulfil\n    call",
        "AgentCallerNotAllowed",
        "Picker",
        "`depot.Fulfil`",
    ),
    ("sum(prices)", "Total(order)", "UnknownReference", "Total", "line of its own"),
    ("line.sku", "line.skew", "UnknownField", "skew", "`sku`"),
    ("line.sku", "order.note.value", "UnknownField", "value", "if present"),
    ("default Speed.slow", "default Speed.slw", "UnknownEnumMember", "slw", "Did you mean `slow`"),
    ("secret_read", "secrets_read", "UnknownCapability", "secrets_read", "Did you mean `secret_read`"),
    ("uses tool Reserve", "uses skill Reserve", "ReferenceKindMismatch", "Reserve", "a tool"),
    ("    uses Picker", "    uses Picker\n    requires network", "ClauseNotAllowed", "requires network", "`tool`"),
    ('    responsibility "Reserve the item."\n', "", "MissingClause", "agent Picker", "responsibility"),
    ('    do\n        give "sorry"\n', "", "MissingClause", "skill Apologise", "no body"),
    ("with message as", "with mesage as", "UnknownOption", "with mesage as line.sku", "Did you mean `message`"),
    ("            max_items 50\n", "", "MissingOption", "parallel Picker", "max_items"),
    ("    uses Picker\n", "", "CapabilityNotDeclaredInUses", "Picker", "Add `uses Picker`"),
    ("    uses Apologise\n", "", "CapabilityNotDeclaredInUses", "Apologise", "Add `uses Apologise`"),
    ("    memory Stock write\n    call", "    call", "OwnerMemoryScopeMissing", "Reserve", "agent `Picker`"),
    ("write  # as", "read  # as", "OwnerMemoryScopeMissing", "Reserve", "implies"),
    ("    callable_by strategy Fulfil\n", "", "AgentCallerNotAllowed", "Picker", "`callable_by strategy Fulfil`"),
    ("uses Reserve, TryReserve", "uses Picker", "AgentCallerNotAllowed", "Picker", "`callable_by agent Picker`"),
    ("give sum(prices)", "Apologise\n        give 1", "FunctionNotPure", "Apologise", "skill"),
    ("give sum(prices)", "human.approve\n        give 1", "FunctionNotPure", "human.approve", "person"),
    ("skill Apologise\n", "skill Apologise\n    takes to as Text\n", "IncompatibleFallback", "Apologise", "`to`"),
    ('Text\n    do\n        give "sorry"', "Int\n    do\n        give 1", "IncompatibleFallback", "Apologise", "Int"),
    ("            with order as order\n", "", "MissingExplicitCallArgument", "Total", "with order as"),
    ("with wanted as", "with wantd as", "UnknownCallArgument", "wantd", "Did you mean `wanted`"),
    ("into total", "into total\n            with order as order", "DuplicateCallArgument", "order", "twice"),
    ("wanted as Item\n    gives Text", "wanted as Item", "InvalidResultBinding", "into tickets", "gives nothing"),
    ("with wanted as one", "with wanted as order", TYPE, "order", "must be Item"),
    ("as line.sku", "as line.count", TYPE, "line.count", "text(value)"),
    ("as line.sku", "as order.note", TYPE, "order.note", "if present"),
    ("as line.sku", 'as f"{line}"', TYPE, "line", "Name a field"),
    ("as line.sku", 'as line.sku + "x"', TYPE, "+", "`++`"),
    ("sum(prices)", "sum(prices + prices)", TYPE, "+", "`concat(a, b)`"),
    ("sum(prices)", "some(1.5) * 2", TYPE, "*", "`if present"),
    ("present order.note as note", "present order.due as note", TYPE, "order.due", "always present"),
    ("7 // 2", "7.0 % 2", TYPE, "%", "must be Int"),
    ("total < 0", "not total == 0", TYPE, "total", "binds tighter"),
    ("total < 0", '"a" < "b"', TYPE, "<", "orders numbers"),
    ("total < 0", 'order.speed == "slow"', TYPE, 'order.speed == "slow"', "`Speed.slow`"),
    ("line in order.items", "line in []", TYPE, "[]", "empty list"),
    ("line in order.items", "line in order", TYPE, "order", "must be a List,"),
    ("match order.speed", "match order.due", TYPE, "order.due", "needs an enum"),
    ("count as 2", "count as 200", "FieldConstraintViolated", "200", "at most 99"),
    ('due as date("2026-10-21"), ', "", "MissingRecordField", "Order", "`due`"),
    ('give "sorry"', "give 1", "InvalidGiveValue", "1", "must be Text"),
    ('give "sorry"', "give", "InvalidGiveValue", "give", "must give Text"),
    ("        give tickets\n", "", "MissingGive", "parallel Picker", "reach its end"),
    ("        stop\n", "        if true\n" + " " * 24 + "stop\n", "MissingGive", "on expired", "every path"),
    ('give "sorry"', 'stop\n        give "sorry"\n        stop', "UnreachableStatement", 'give "sorry"', "never run"),
    ("    fast\n", "    fast\n    air\n", "NonExhaustiveMatch", "match order.speed", "`case Speed.air`"),
    ("due is Date", "due is Date min 1", "InvalidFieldConstraint", "min 1", "`Int`"),
    ("4..8", "8..4", "InvalidFieldConstraint", "length 8..4", "Swap"),
    ("default 1", "default 0", "InvalidFieldDefault", "0", "at least 1"),
    ("role as Reviewer", "role as item.sku", "InvalidApprovalPolicy", "item", "constant"),
    ("role as Reviewer", 'role as ""', "InvalidApprovalPolicy", '""', "visible"),
    ('"initiator"', '"nobody"', "InvalidApprovalPolicy", '"nobody"', "`previous`"),
    ("max_concurrency 2", "max_concurrency 51", "InvalidParallelBound", "max_concurrency 51", "50 or less"),
    ("every 24h", "every blue moon", "InvalidTrigger", '"every blue moon"', "not an interval"),
    ('"/orders"', '"orders"', "InvalidTrigger", '"orders"', "starts with `/`"),
    ('request POST "/orders"', 'schedule "every 1m"', "InvalidTrigger", "payload", "no payload"),
    ("    with order as record", "    # record", "MissingExplicitCallArgument", "Fulfil", "`order`"),
]


@pytest.mark.parametrize(("old", "new", "code", "marked", "said"), MISTAKES)
def test_one_mistake_is_one_fault_that_marks_it_and_says_what_to_do(depot, faults, old, new, code, marked, said):
    assert depot.count(old) == 1
    [fault] = faults(depot.replace(old, new))
    assert (fault.code, fault.source[fault.column - 1 :][: fault.length]) == (code, marked)
    assert said in f"{fault.message} {fault.hint}"


def test_syntax_faults_hide_no_others_even_in_the_same_routine(depot, faults):
    for old, new in [("due is", "due iz"), ("while total < 0", "while total <"), ("line.sku", "7"), ('"Why?"', "why")]:
        depot = depot.replace(old, new)
    assert [fault.code for fault in faults(depot)] == ["AstError", TYPE, "AstError", "UnknownReference"]


def test_a_colon_hides_no_fault_in_what_its_line_holds(depot, faults):
    found = faults(
        depot.replace("agent Picker", "agent Picker:  # picks").replace(
            "as Item\n    gives Text\n    r", "as I\n    gives Text\n    r"
        )
    )
    assert [fault.code for fault in found] == ["AstError", "UnknownTypeReference"]


@pytest.mark.parametrize(("level", "said"), [("\t", "tab"), ("  ", "2 spaces"), (" " * 8, "8 spaces"), ("", "No line")])
def test_a_habit_of_indenting_is_one_fault(depot, faults, level, said):
    [fault] = faults(depot.replace("    ", level))
    assert said in fault.message


def test_a_fault_is_shown_as_the_reference_shows_it(compiled, tmp_path):
    source = re.search(r"```tb\n(.*?)```", REFERENCE, re.DOTALL)[1]
    with pytest.raises(Faults) as caught:
        compiled(source.replace("claim.cents", "claim.cent"), "returns.tb")
    shown = re.search(r"```text\n(.*?)```", REFERENCE, re.DOTALL)[1]
    assert str(caught.value).replace(f"{tmp_path}/", "") == f"{shown}\n1 fault."


def test_control_characters_never_reach_the_terminal(faults):
    [fault] = faults("module m\nmemory \x1b[2J\x9b\u202e\x07", "a\x1b\n.tb")
    assert str(fault).replace("\n", "").isprintable() and str(fault).count("\n") == 5


def test_carets_stay_under_the_fault_in_a_long_line_of_wide_characters(faults):
    [fault] = faults(f'module m\ndefine A as Text = "{"漢" * 900}" ++ oops ++ "{"x" * 900}"')
    text, carets = str(fault).split("\n")[3:5]
    assert len(text) < 200
    assert text.replace("漢", "__")[carets.index("^") :].startswith("oops") and carets.count("^") == 4


def test_a_file_that_is_no_program_stops_at_a_number_of_faults(faults):
    assert len(faults("?\n" * 2000)) == module.MAX_FAULTS


def test_the_reference_lists_every_code_and_no_other():
    code = "".join(path.read_text() for path in Path(module.__file__).parent.glob("*.py"))
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`[^|]*)", REFERENCE.split("## Faults")[1], re.MULTILINE)))
    assert set(listed) == set(re.findall(r'"((?:[A-Z][a-z]+){2,})"', code))

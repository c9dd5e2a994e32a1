import gc
import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jalon.specs.language import compiled as c
from jalon.specs.language.evaluate import evaluate
from jalon.specs.language.expressions import Access, Constant, Name
from jalon.specs.language.faults import Faults
from jalon.specs.language.loading import compile_file, dump, load_program
from jalon.specs.text import InvalidFile


def function(*lines, gives="Int"):
    return f"module m\nfunction F\n    takes n as Int\n    gives {gives}\n    do\n" + "".join(
        f"        {line}\n" for line in lines
    )


def test_every_clause_reaches_the_compiled_form(compiled, depot):
    program = compiled(depot)
    routines = {routine.name: routine for routine in program.routines.values()}
    tool, agent, fulfil = routines["Reserve"], routines["Picker"], routines["Fulfil"]
    assert program.limits == {"max_steps": 500, "max_tool_calls": 20}
    assert program.constants["define:depot.orders/Ceiling"] == 5000
    assert tool.scopes == agent.scopes == (c.Scope(memory=program.memories[0], access="write"),)
    assert (tool.requires, tool.secrets) == (("memory_write", "secret_read"), ("DEPOT_KEY", "DEPOT_USER"))
    assert (tool.gate.role, tool.gate.context) == ("finance", Access(Name("item"), ("sku",)))
    assert agent.uses == ("tool:depot.orders/Reserve", "skill:depot.orders/TryReserve")
    assert agent.callable_by == ("strategy:depot.orders/Fulfil", "agent:depot.floor/Chief")
    assert routines["TryReserve"].on_failure == c.Recovery(family="handler", fallback="skill:depot.orders/Apologise")
    assert [type(it) for it in fulfil.body] == [c.Call, c.If, c.For, c.While, c.Parallel, c.Give]
    [review] = fulfil.body[1].branches[0].body
    assert (review.verb, review.timeout_ms, review.distinct_from) == ("review", 60000, "initiator")
    assert [type(it) for it in (*review.on_rejected, *review.on_expired)] == [c.Give, c.Stop]
    assert (fulfil.body[4].max_concurrency, fulfil.body[4].max_items, fulfil.body[4].into) == (2, 50, "tickets")
    nightly, posted = program.triggers.values()
    order = {"items": [], "speed": "slow", "due": "2026-10-21", "note": {"present": True, "value": "nightly"}}
    assert (nightly.schedule, nightly.arguments, nightly.payload) == ("every 24h", {"order": Constant(order)}, {})
    assert (posted.method, posted.path, posted.max_runs_per_day) == ("POST", "/orders", 100)
    assert posted.payload == {"order": ("data", "order")}
    [_, plain] = compiled(depot.replace("with order as payload.data.order", "")).triggers.values()
    assert plain.payload == {"order": ("order",)}


def test_an_empty_list_takes_its_type_from_either_side_of_a_comparison(compiled):
    program = compiled("module m\ndefine A as Boolean = [] == [1]\ndefine B as Boolean = [1] != []")
    assert list(program.constants.values()) == [False, True]


KEYWORDS = """text type date agent role limits request context message prompt description min max length format default
record copy present in if for as and of is are with into each give stop do on some none sum module from human case"""


@pytest.mark.parametrize("word", KEYWORDS.split())
def test_a_keyword_can_name_a_module_a_field_and_a_variable(compiled, word):
    source = """module W.W
type T
    W is Int min 0
function F
    takes W as T
    gives List of Int
    do
        if W.W > 0 and W == W
            give [W.W for other in [W] if W == other]
        if present some(W) as inner
            F
                with W as copy W { W as W.W + 1 }
        give [record T { W as W.W }.W]
function G
    takes all as List of Boolean
    do
        for W in [W for W in all if W]
            if W
                give
"""
    assert compiled(source.replace("W", word)).module == f"{word}.{word}"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.replace("    ", "\xa0" * 4).replace(" as ", "\xa0as\xa0"),
        str.rstrip,
    ],
)
def test_how_a_source_was_saved_changes_nothing(compiled, depot, resave):
    assert compiled(resave(depot)) == compiled(depot)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_another_encoding_is_named(faults, encoding):
    [fault] = faults("module m\n# caf\xe9".encode(encoding))
    assert (fault.code, fault.hint) == ("InvalidEncoding", "Save it as UTF-8.")


SHARED = """module lib.shared
limits run
    max_steps as 5
enum E
    a
define D as E = E.a
skill S
    do
        give
"""


@pytest.mark.parametrize(
    ("shared", "main", "root", "file"),
    [
        ("src/lib/shared.tb", "src/app/main.tb", None, "lib/shared.tb"),
        ("any-name.tb", "other.tb", None, "any-name.tb"),
        ("root/lib/shared.tb", "elsewhere/main.tb", "root", "lib/shared.tb"),
    ],
)
def test_imports_are_found_under_the_root_or_beside_the_file(write, compiled, tmp_path, shared, main, root, file):
    write(shared, SHARED)
    source = "module app.main\nimport skill S from lib.shared\nlimits run\n    max_steps as 9\n    max_run_ms as 7\n"
    program = compiled(source, main, source_root=root and tmp_path / root)
    assert program.routines["skill:lib.shared/S"].file == file
    assert program.limits == {"max_steps": 5, "max_run_ms": 7}
    assert str(tmp_path).encode() not in dump(program)


IMPORTER = "module app.main\nimport define D from lib.shared\n"


def shared(value):
    return f"module lib.shared\ndefine D as Int = {value}"


def test_several_roots_are_searched_in_their_order(write, compiled, tmp_path):
    write("one/lib/shared.tb", shared(1))
    write("two/lib/shared.tb", shared(2))
    write("two/lib/more.tb", "module lib.more\nmemory M")
    for names, value in ((["one", "two"], 1), (["two", "one"], 2)):
        program = compiled(f"{IMPORTER}import memory M from lib.more", source_root=[tmp_path / it for it in names])
        assert (program.constants, program.memories) == ({"define:lib.shared/D": value}, ("memory:lib.more/M",))
    with pytest.raises(InvalidFile, match="three is not a folder"):
        compiled(IMPORTER, source_root=[tmp_path / "one", tmp_path / "three"])


@pytest.mark.parametrize(
    ("main", "root"),
    [
        ("repo/main.tb", None),
        ("repo/src/app/main.tb", None),
        ("repo/packages/app/src/app/main.tb", None),
        ("repo/main.tb", "repo"),
        ("elsewhere/main.tb", "repo"),
    ],
)
def test_packages_are_searched_under_a_root_and_above_the_file(write, compiled, tmp_path, main, root):
    write("repo/packages/common/src/lib/shared.tb", SHARED)
    program = compiled("module app.main\nimport skill S from lib.shared", main, source_root=root and tmp_path / root)
    assert program.routines["skill:lib.shared/S"].file.endswith("lib/shared.tb")
    assert str(tmp_path).encode() not in dump(program)


def test_a_package_never_hides_another_module(write, compiled, faults, tmp_path):
    write("packages/a/src/lib/shared.tb", shared(1))
    write("packages/b/src/lib/shared.tb", shared(2))
    [fault] = faults(IMPORTER)
    assert fault.code == "AmbiguousModule" and "packages/a/src" in fault.message and "packages/b/src" in fault.message
    assert [*compiled(IMPORTER, source_root=tmp_path / "packages/b/src").constants.values()] == [2]
    write("beside.tb", shared(3))
    assert [*compiled(IMPORTER).constants.values()] == [3]


def test_packages_outside_the_repository_are_not_searched(write, faults):
    write("packages/a/src/lib/shared.tb", shared(1))
    write("repo/.git", "")
    assert [fault.code for fault in faults(IMPORTER, "repo/main.tb")] == ["ModuleNotFound"]


@pytest.mark.parametrize("kind", ["strategy", "skill"])
def test_a_value_that_is_not_declared_is_a_warning_which_the_compiled_form_keeps(write, compiled, tmp_path, kind):
    source, warnings = f"module m\n{kind} S\n    do\n        give 1\n", []
    program = compiled(source, warnings=warnings)
    said = "main.tb:4:14: UndeclaredGive: `S` doesn't declare that it gives a value. Add `gives Int` to it"
    assert [each.startswith(f"{tmp_path}/{said}") for each in warnings] == [True]
    load_program(write("a.json", dump(program)), warnings=(kept := []))
    assert [each.startswith(said) for each in kept] == [True]
    assert b"warnings" not in dump(compiled(source.replace("give 1", "give")))


def test_a_value_that_is_not_declared_can_not_be_taken_or_come_from_a_function(faults):
    caller = "strategy T\n    uses S\n    do\n        S\n            into x"
    assert [it.code for it in faults(f"module m\nstrategy S\n    do\n        give 1\n{caller}")] == [
        "InvalidResultBinding"
    ]
    assert [it.code for it in faults("module m\nfunction F\n    do\n        give 1")] == ["InvalidGiveValue"]


def test_importing_only_data_brings_no_limits(write, compiled):
    write("lib/shared.tb", SHARED)
    program = compiled("module m\nimport type E from lib.shared\nimport define D from lib.shared\ndefine X as E = D")
    assert (program.limits, program.constants["define:m/X"]) == ({}, "a")


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("import type E from lib.missing", "ModuleNotFound", "lib/missing.tb"),
        (f"import type E from {'a' * 5000}", "ModuleNotFound", "no module"),
        ("import tool E from lib.shared", "UnknownReference", "`import type E`"),
        ("import type E from lib.renamed", "ModuleNameMismatch", "lib.shared"),
        ("import type E from twin", "AmbiguousModule", "two.tb"),
        ("import type E from circle", "ImportCycleDetected", "m -> circle -> m"),
        ("import type E from ../secret", "AstError", "a name"),
        ("import type E from /secret", "AstError", "a name"),
    ],
)
def test_a_failed_import_is_one_fault(write, faults, line, code, said):
    write("lib/shared.tb", SHARED)
    write("lib/renamed.tb", SHARED)
    write("one.tb", "module twin")
    write("two.tb", "module twin")
    write("circle.tb", "module circle\nimport type T from m\ntype E\n    t is T")
    [fault] = faults(f"module m\n{line}\ntype T\n    e is E")
    assert fault.code == code and said in str(fault)


def test_faults_of_every_module_come_together(write, faults):
    write("lib/shared.tb", SHARED + "memory lower")
    found = faults("module m\nimport type E from lib.shared\ndefine X as E = 1")
    assert [(fault.file.rpartition("/")[2], fault.line) for fault in found] == [("shared.tb", 10), ("main.tb", 3)]


def test_the_compiled_file_gives_back_the_program_however_it_is_laid_out(compiled, depot, write):
    program = compiled(depot)
    assert dump(compiled(depot, "moved/main.tb")) == dump(program)
    assert load_program(write("a.json", dump(program))) == program
    pretty = "\ufeff" + json.dumps(json.loads(dump(program)), indent=2).replace("\n", "\r\n")
    assert load_program(write("b.json", pretty)) == program


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: data.replace(b'"finance"', b'"anybody"'), "edited or damaged"),
        (lambda data: data.replace(b"jalon-air-1", b"jalon-air-2"), "format 'jalon-air-2'"),
        (lambda data: data[:500], "damaged"),
        (lambda data: b'{"air_version": 1}', "not a program that Jalon compiled"),
        (lambda data: b'{"program":' + b"[" * 100_000, "damaged"),
    ],
)
def test_a_spoilt_compiled_file_is_refused_by_name(compiled, depot, write, spoil, said):
    with pytest.raises(InvalidFile, match=said):
        load_program(write("a.json", spoil(dump(compiled(depot)))))


def test_what_is_not_a_file_is_refused(tmp_path):
    for path, said in [(tmp_path, "not a file"), (tmp_path / "missing.tb", "can't be read")]:
        with pytest.raises(InvalidFile, match=said):
            compile_file(path)


def test_running_a_compiled_file_needs_no_parser(compiled, depot, write):
    code = "import sys; from jalon.specs.language import evaluate, loading; loading.load_program(sys.argv[1])"
    command = [sys.executable, "-c", f"{code}; print('lark' in sys.modules)", write("a.json", dump(compiled(depot)))]
    assert subprocess.check_output(command, text=True) == "False\n"


def test_chains_longer_than_python_s_stack_compile_and_run(compiled, write):
    branches = ["if n == 0", "    give 0", *["else if true", "    stop"] * 1100]
    defines = "".join(f"define D{n} as Int = D{n + 1}\n" for n in range(1100)) + "define D1100 as Int = 1\n"
    program = compiled(function(*branches, "give D0" + " + n" * 5000) + defines)
    assert load_program(write("a.json", dump(program))) == program
    assert evaluate(program, program.routines["function:m/F"].body[-1].value, {"n": 2}, print) == 10_001


def test_a_long_chain_of_imports_compiles(compiled, write):
    for n in range(1100):
        write(f"m{n}.tb", f"module m{n}\nmemory M{n}\n" + f"import memory M{n + 1} from m{n + 1}" * (n < 1099))
    assert len(compiled("module main\nimport memory M0 from m0").memories) == 1100


def nested_blocks(levels, last="give 1"):
    return function(*["    " * n + "if true" for n in range(levels - 1)], "    " * (levels - 1) + last, "give 1")


@pytest.mark.parametrize(
    "nested",
    [
        nested_blocks,
        lambda levels: nested_blocks(64, "give " + "(n + " * levels + "n" + ")" * levels),
        lambda levels: function("give " + "not " * levels + "true", gives="Boolean"),
        lambda levels: function("give " + 'f"{' * levels + "n" + '}"' * levels, gives="Text"),
        lambda levels: function("stop", gives="List of " * levels + "Int"),
    ],
)
def test_64_levels_compile_and_more_are_refused_by_name(compiled, faults, write, nested):
    program = compiled(nested(64))
    assert load_program(write("a.json", dump(program))) == program
    for levels in (65, 1200):
        assert [fault.code for fault in faults(nested(levels))] == ["NestingTooDeep"]


def test_garbage_collection_goes_on_after_a_fault(faults):
    assert faults("?") and gc.isenabled()


def test_a_misspelt_module_is_told_of_its_neighbour(write, faults):
    write("shelf/things.tb", "module shelf.things\nmemory M")
    [fault] = faults("module main\nimport memory M from shelf.thing")
    assert "`shelf.things`" in fault.hint


def test_sizes_past_the_limits_are_refused_by_name(compiled, faults, monkeypatch):
    assert compiled("module m\n#".ljust(4 * 2**20, "x")).module == "m"
    assert [fault.code for fault in faults("module m\n#".ljust(4 * 2**20 + 1, "x"))] == ["SourceTooLarge"]
    assert [fault.code for fault in faults(function("give 1" + "+1" * 50_001))] == ["LineTooLong"]
    doubling = "".join(f"define D{n + 1} as Text = D{n} ++ D{n}\n" for n in range(99))
    assert [fault.code for fault in faults(f'module m\ndefine D0 as Text = "x"\n{doubling}')] == ["ValueTooLarge"]


def compiles_or_is_located(path, text):
    path.write_bytes(text.encode(errors="surrogatepass"))
    try:
        program = compile_file(path)
    except Faults as faults:
        assert faults.faults and str(faults).replace("\n", "").isprintable()
        for fault in faults.faults:
            assert 1 <= fault.line <= text.count("\n") + text.count("\r") + 1
            assert fault.message and fault.hint and fault.column >= 1
            assert not fault.source or fault.column <= len(fault.source) + 1
    else:
        assert b'"name":"?"' not in dump(program)
        path.with_suffix(".json").write_bytes(dump(program))
        assert load_program(path.with_suffix(".json")) == program


PROPERTY = settings(deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
SIGNS = [*'()[]{}.,"\\#\t\n=<+-', 'f"', "++", "[]", "    ", "\n        ", "0", "1.5", "not", "of", "List", "true"]
SIGNS += [":", ";", "//", "..", '""', "_"]


@PROPERTY
@given(st.text(st.characters()) | st.lists(st.sampled_from(SIGNS + KEYWORDS.split())).map(" ".join), st.booleans())
def test_any_text_compiles_or_gets_located_faults(tmp_path, text, as_a_statement):
    compiles_or_is_located(tmp_path / "a.tb", function(f"give {text}") if as_a_statement else text)


def mutate(source, random):
    lines = source.split("\n")
    for _ in range(random.randint(1, 4)):
        at = random.randrange(len(lines))
        line, indent = lines[at].lstrip(), " " * (len(lines[at]) - len(lines[at].lstrip()))
        words, other = line.split(" "), random.choice(lines).lstrip()
        words[random.randrange(len(words))] = random.choice([random.choice(SIGNS), random.choice(source.split()), ""])
        changes = [[], [lines[at]] * 2, [indent + other], [indent + " ".join(words)], [indent[4:] + line]]
        changes += [
            [f"    {indent}{line}"],
            [indent + line[: random.randint(0, len(line))]],
            [lines[at], indent + other],
        ]
        lines[at : at + 1] = random.choice(changes)
    return "\n".join(lines)


@PROPERTY
@given(st.randoms(use_true_random=True))
def test_any_change_to_a_program_compiles_or_gets_located_faults(tmp_path, depot, random):
    compiles_or_is_located(tmp_path / "a.tb", mutate(depot, random))

import jsonschema
import pytest

from jalon.specs.language.evaluate import evaluate
from jalon.specs.language.expressions import FLOAT, INT, Type
from jalon.specs.language.values import ValueFault, conform, conform_arguments, schema_of, schema_of_arguments

TYPES = """module m
define DAY as Text = "2026-01-01"
enum Size
    small
    large
type Box
    code is Text format "digits" length 2 default "00"
    weight is Float min -1 max 9.5 default 1
    size is Size default Size.small
    sent is Optional of Date default none(Date)
    boxes are List of Box default []
"""
BOX = Type("type:m/Box")
EMPTY = {"code": "00", "weight": 1.0, "size": "small", "sent": {"present": False}, "boxes": []}


@pytest.fixture
def value_of(compiled):
    def value_of(expression, type, tick=lambda: None, **names):
        takes = "takes n as Int, s as Text, box as Box, numbers as List of Int"
        program = compiled(f"{TYPES}function F\n    {takes}\n    gives {type}\n    do\n        give {expression}")
        names = {"n": 7, "s": "a", "box": EMPTY, "numbers": [3, 1, 2]} | names
        return evaluate(program, program.routines["function:m/F"].body[0].value, names, tick)

    return value_of


@pytest.mark.parametrize(
    ("expression", "type", "value"),
    [
        ("1 + 2 * 3 - 4 - (1 - 2)", "Int", 4),
        ("[(0 - n) // 2, n // (0 - 2), (0 - n) % 2, n % (0 - 2), 100 // n // 2]", "List of Int", [-3, -3, -1, 1, 7]),
        ("[n / 2, 6 / 3, n, 1]", "List of Float", [3.5, 2.0, 7.0, 1.0]),
        ("[it for it in numbers if it > 1]", "List of Float", [3.0, 2.0]),
        ("some(n)", "Optional of Float", {"present": True, "value": 7.0}),
        ("none(List of Int)", "Optional of List of Int", {"present": False}),
        ("[not true == false, true or false and false]", "List of Boolean", [True, True]),
        ("[n == 7.0, n != 7]", "List of Boolean", [True, False]),
        ("[true or 1 / (n - 7) > 0, false and 1 / (n - 7) > 0]", "List of Boolean", [True, False]),
        ('date("2026-01-01T01:00:00+02:00") < date("2026-01-01")', "Boolean", True),
        ('[some(date("2026-01-01"))] == [some(date("2026-01-01T02:00+02:00"))]', "Boolean", True),
        ("[box == record Box {}, box == copy box { boxes as [box] }]", "List of Boolean", [True, False]),
        (r'"\u00e9\n\"#" ++ s # a comment', "Text", '\xe9\n"#a'),
        (r'f"{{{n}}} {s ++ "}"} {s ++ \"!\"} {f"{box.size}"} {record Box {}.code}\t"', "Text", "{7} a} a! small 00\t"),
        ('f"{2.0} {0.1 * 7} {1e16}"', "Text", "2 0.7000000000000001 10000000000000000"),
        ('f"{1e21} {1e-7} {0.00001}"', "Text", "1e+21 1e-7 0.00001"),
        ("text(n > 1)", "Text", "true"),
        ("sum(numbers)", "Int", 6),
        ("sum([1.5 for it in numbers if false])", "Float", 0.0),
        ("sort(concat([], concat(numbers, [0])))", "List of Int", [0, 1, 2, 3]),
        (r'join(sort(["b", "\uffff", "\ud83d\ude00", "B"]), "-")', "Text", "B-b-\U0001f600-\uffff"),
        ('sort([date(DAY), date("2026-01-01T01:00+02:00")])', "List of Date", ["2026-01-01T01:00+02:00", "2026-01-01"]),
        ("[[a * b for b in numbers if b < a] for a in [1, 3]]", "List of List of Int", [[], [3, 6]]),
        ("record Box { size as Size.large, weight as n }", "Box", EMPTY | {"weight": 7.0, "size": "large"}),
    ],
)
def test_expressions(value_of, expression, type, value):
    assert repr(value_of(expression, type)) == repr(value)


def test_every_turn_of_a_comprehension_is_counted(value_of):
    turns = []
    value_of("[[b for b in numbers if false] for a in numbers]", "List of List of Int", lambda: turns.append(1))
    assert len(turns) == 3 + 9


@pytest.mark.parametrize(
    ("expression", "type", "names", "code"),
    [
        *[(f"1 {sign} n", "Float", {"n": 0}, "DivisionByZero") for sign in ("/", "//", "%")],
        ("n + 1 - 1", "Int", {"n": 2**53 - 1}, "IntOutOfRange"),
        ("sum([n, n])", "Int", {"n": 1 - 2**53}, "IntOutOfRange"),
        ("1e308 * n", "Float", {}, "FloatNotFinite"),
        ("date(s)", "Date", {"s": "2026-01-01T10:00"}, "InvalidDate"),
        ("copy box { code as s }", "Box", {"s": "\u0661\u0662"}, "FieldConstraintViolated"),
        ("record Box { weight as n }", "Box", {"n": 10}, "FieldConstraintViolated"),
        ("s ++ s", "Text", {"s": "x" * 4_000_001}, "ValueTooLarge"),
        ("[numbers for it in numbers]", "List of List of Int", {"numbers": [0] * 1001}, "ValueTooLarge"),
        ("[s ++ s for i in numbers]", "List of Text", {"s": "x" * 10**6, "numbers": [0] * 99}, "ExpressionTooCostly"),
    ],
)
def test_an_expression_with_no_value_has_a_code(value_of, expression, type, names, code):
    with pytest.raises(ValueFault) as caught:
        value_of(expression, type, **names)
    assert caught.value.code == code


@pytest.mark.parametrize(("boxes", "code"), [("[box]", "ValueTooDeep"), ("[box, box, box]", "ValueTooLarge")])
def test_a_value_fed_back_to_itself_stops_growing(compiled, boxes, code):
    source = (
        f"{TYPES}function F\n    takes box as Box\n    gives Box\n    do\n        give copy box {{ boxes as {boxes} }}"
    )
    program, box = compiled(source), EMPTY
    with pytest.raises(ValueFault) as caught:
        for _ in range(100):
            box = evaluate(program, program.routines["function:m/F"].body[0].value, {"box": box}, print)
    assert caught.value.code == code


def test_json_from_outside_gets_its_order_its_defaults_and_its_kinds_of_number(compiled):
    program = compiled(TYPES)
    made = conform(program, BOX, {"boxes": [{}], "weight": 2})
    assert repr(made) == repr(EMPTY | {"weight": 2.0, "boxes": [EMPTY]})
    assert repr(conform_arguments(program, {"a": INT, "b": FLOAT}, {"b": 1, "a": 3.0}, "")) == "{'a': 3, 'b': 1.0}"


@pytest.mark.parametrize(
    ("given", "code", "said"),
    [
        ([], "ValueTypeMismatch", "The input must be an object of type Box, not a list"),
        ({"boxes": [{}, {"code": 12}]}, "ValueTypeMismatch", "In the input, `boxes[1].code` must be Text, not an Int"),
        ({"colour": 1}, "ValueTypeMismatch", "can't have 'colour'"),
        ({"weight": True}, "ValueTypeMismatch", "not a Boolean"),
        ({"weight": None}, "ValueTypeMismatch", "not null"),
        ({"weight": float("nan")}, "FloatNotFinite", "finite"),
        ({"weight": 10**400}, "FloatNotFinite", "finite"),
        ({"weight": -2}, "FieldConstraintViolated", "`weight` must be at least -1"),
        ({"code": "123"}, "FieldConstraintViolated", "length of 2"),
        ({"code": "\ud800"}, "ValueTypeMismatch", "valid Unicode"),
        ({"size": ["small"]}, "ValueTypeMismatch", "one of small, large"),
        ({"sent": "2026-01-01"}, "ValueTypeMismatch", '{"present": false}'),
        ({"sent": {"present": 0}}, "ValueTypeMismatch", '{"present": false}'),
        ({"sent": {"present": False, "value": "2026-01-01"}}, "ValueTypeMismatch", '{"present": false}'),
        ({"sent": {"present": True, "value": "2026-02-30"}}, "InvalidDate", "`sent.value`"),
    ],
)
def test_a_misfit_is_named_by_its_path(compiled, given, code, said):
    with pytest.raises(ValueFault) as caught:
        conform(compiled(TYPES), BOX, given)
    assert caught.value.code == code and said in caught.value.message


def test_arguments_and_values_past_the_limits_are_refused(compiled):
    program, circle = compiled(TYPES), {}
    circle["boxes"] = [circle]
    for takes, given, said in [
        ({"a": INT}, {}, "must have `a`"),
        ({"a": INT}, {"a": 1.5}, "not a Float"),
        ({"a": INT}, {"a": 2**53}, "within"),
        ({"a": BOX}, {"a": circle}, "150 levels"),
        ({"a": BOX}, {"a": {"boxes": [EMPTY] * 10**6}}, "1,000,000 values"),
    ]:
        with pytest.raises(ValueFault, match=said):
            conform_arguments(program, takes, given, "the arguments")


def test_a_recursive_type_s_schema_accepts_and_refuses_as_the_type_does(compiled):
    program = compiled(TYPES)
    for schema, wrap in [
        (schema_of(program, BOX), dict),
        (schema_of_arguments(program, {"a": BOX}), lambda it: {"a": it}),
    ]:
        jsonschema.Draft202012Validator.check_schema(schema)
        fits = jsonschema.Draft202012Validator(schema).is_valid
        assert schema["type"] == "object" and "$ref" not in schema
        assert fits(wrap(EMPTY | {"boxes": [EMPTY | {"sent": {"present": True, "value": "2026-01-01"}}]}))
        for wrong in [
            {"code": "ab"},
            {"code": "1"},
            {"weight": 10},
            {"size": "x"},
            {"sent": {"present": True}},
            {"x": 1},
        ]:
            assert not fits(wrap(EMPTY | {"boxes": [EMPTY | wrong]}))


def test_a_schema_grows_with_the_number_of_types_and_not_with_their_uses(compiled):
    types = "".join(f"type T{n}\n    a is T{n + 1}\n    b is T{n + 1}\n" for n in range(400))
    assert len(str(schema_of(compiled(f"module m\n{types}type T400"), Type("type:m/T0")))) < 100_000

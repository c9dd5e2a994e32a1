"""A checked program. Runs record it, so a change here that old programs don't satisfy needs a new version."""

from typing import Any, Final, Literal

from msgspec import UNSET, Struct

from jalon.specs.language.expressions import Expression, Type

FORMAT: Final = "jalon-air"
VERSION: Final = f"{FORMAT}-1"

Kind = Literal["function", "tool", "agent", "strategy", "skill"]
Access = Literal["read", "write"]
Family = Literal["business", "authority", "provider", "handler"]
DistinctFrom = Literal["initiator", "previous", "initiator_and_previous"]


class _Part(Struct, frozen=True, omit_defaults=True, kw_only=True):
    pass


class _Statement(_Part, frozen=True, tag=True, tag_field="do"):
    line: int


class Call(_Statement, frozen=True):
    target: str
    arguments: dict[str, Expression]
    into: str | None = None


class Parallel(_Statement, frozen=True):
    target: str
    each: str
    items: Expression
    arguments: dict[str, Expression]
    max_concurrency: int
    max_items: int
    into: str | None = None


class Bind(_Statement, frozen=True):
    name: str
    value: Expression


class Give(_Statement, frozen=True):
    value: Expression | None = None


class Stop(_Statement, frozen=True):
    pass


class Branch(_Part, frozen=True):
    """Taken when `condition` is true or, if it `unwraps` to a name, when it is present."""

    condition: Expression
    body: "Block"
    unwraps: str | None = None


class If(_Statement, frozen=True):
    branches: tuple[Branch, ...]
    otherwise: "Block" = ()


class Match(_Statement, frozen=True):
    subject: Expression
    cases: "dict[str, Block]"


class For(_Statement, frozen=True):
    each: str
    items: Expression
    body: "Block"


class While(_Statement, frozen=True):
    condition: Expression
    body: "Block"


class Show(_Statement, frozen=True):
    message: Expression


class Ask(_Statement, frozen=True):
    """The answer is Text."""

    prompt: Expression
    into: str


class Human(_Statement, frozen=True):
    """`human.approve` or `human.review`. It gives an Approval, which its `on` blocks see too."""

    verb: Literal["approve", "review"]
    context: Expression | None = None
    into: str | None = None
    role: str | None = None
    timeout_ms: int | None = None
    distinct_from: DistinctFrom | None = None
    on_rejected: "Block | None" = None
    on_expired: "Block | None" = None


Statement = Call | Parallel | Bind | Give | Stop | If | Match | For | While | Show | Ask | Human
Block = tuple[Statement, ...]


class Field(_Part, frozen=True):
    type: Type
    format: Literal["digits"] | None = None
    length: tuple[int, int] | None = None
    min: int | float | None = None
    max: int | float | None = None
    default: Any = UNSET


class Scope(_Part, frozen=True):
    memory: str
    access: Access


class Recovery(_Part, frozen=True):
    """A skill's `on failure`. With no fallback it is `stop`."""

    family: Family
    fallback: str | None = None


class Routine(_Part, frozen=True):
    """Whatever can be called. Each kind fills the fields that it has; all that name others hold references."""

    kind: Kind
    name: str
    file: str
    line: int
    description: str = ""
    takes: dict[str, Type] = {}
    gives: Type | None = None
    uses: tuple[str, ...] = ()
    scopes: tuple[Scope, ...] = ()
    body: Block = ()
    requires: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    gate: Human | None = None
    responsibility: str = ""
    callable_by: tuple[str, ...] = ()
    on_failure: Recovery | None = None


class Trigger(_Part, frozen=True):
    """`on schedule` sets `schedule`, and `on request` sets `method` and `path`.

    A parameter is in `arguments`, or in `payload` with the keys that lead to it from the request's JSON body.
    """

    name: str
    runs: str
    arguments: dict[str, Expression] = {}
    payload: dict[str, tuple[str, ...]] = {}
    schedule: str | None = None
    method: str | None = None
    path: str | None = None
    max_runs_per_day: int | None = None
    timeout_ms: int | None = None


class Program(_Part, frozen=True):
    """A module with all that it imports. Every key but those of `limits` is a reference, `kind:module/Name`.

    It keeps the compiler's `warnings`, so that whoever runs it without its sources sees them too.
    """

    version: str
    module: str
    limits: dict[str, int] = {}
    records: dict[str, dict[str, Field]] = {}
    enums: dict[str, tuple[str, ...]] = {}
    constants: dict[str, Any] = {}
    memories: tuple[str, ...] = ()
    routines: dict[str, Routine] = {}
    triggers: dict[str, Trigger] = {}
    warnings: tuple[str, ...] = ()

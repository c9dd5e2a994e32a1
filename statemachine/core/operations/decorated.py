"""What steps and workflows share as decorated functions: binding to an instance or a class, as a method does."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from jalon.statemachine.core.operations.signature import Signature

if TYPE_CHECKING:
    _Routine = object
else:
    # Pydantic takes any other kind of object in a model's body for a field that lacks its annotation.
    _Routine = staticmethod


class Decorated(_Routine):
    """A decorated function. Like a plain one, it is bound to the instance or class that it is looked up on."""

    fn: Callable[..., Any]
    signature: Signature
    # Of a bound one: its instance or class, and what the class itself holds.
    _receiver: tuple[object, ...] = ()
    _unbound: Self | None = None

    def _wrap(self, fn: Callable[..., Any]) -> None:
        staticmethod.__init__(self, fn)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        """Copied and pickled by name, as a function is."""
        return self.fn.__qualname__

    def __set_name__(self, owner: type, name: str) -> None:
        if self.fn.__qualname__.rpartition(".")[0].rpartition(".")[2] == owner.__name__:
            self.signature.set_owner(owner)

    def _bound_to(self, instance: object, owner: type | None) -> Self:
        signature = self.signature
        # Before Python 3.13, `classmethod` hands its class on as the instance.
        receiver = owner if signature.is_of_class and not isinstance(instance, type) else instance
        if not signature.receiver or receiver is None or self._unbound:
            return self
        bound = type(self).__new__(type(self))
        bound._wrap(fn := self.fn.__get__(receiver))
        vars(bound).update(vars(self), fn=fn, _receiver=(receiver,), _unbound=self)
        return bound

"""A function's parameters and annotations. From Python 3.14, these may name a class that is not defined yet."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)

    def annotations_of(fn: Callable[..., Any]) -> dict[str, Any]:
        return annotationlib.get_annotations(fn, format=annotationlib.Format.FORWARDREF)

else:

    def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn)

    def annotations_of(fn: Callable[..., Any]) -> dict[str, Any]:
        return inspect.get_annotations(fn)

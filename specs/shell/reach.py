"""All that a line may come to run, through wrappers and through the shells that it starts."""

from jalon.specs.shell.line import Command, Line, Route
from jalon.specs.shell.parse import guess_line, parse_line
from jalon.specs.shell.wrappers import SHELLS, layers, scripts

MAX_SCRIPTS = 32


def reach(line: Line) -> Line:
    """`line` with a command for each layer of each of its own. It says what to refuse, not what to allow."""
    whole = Line(is_understood=False)
    lines = [line]
    read: set[tuple[str, frozenset[Route]]] = set()
    for inner in lines:
        whole.is_garbled |= inner.is_garbled
        whole.redirects += inner.redirects
        said = _said_in(inner)
        for command in inner.commands:
            found = [command._replace(words=words) for words in layers(command.words)]
            whole.commands += found or [command]
            for layer in found:
                for text, is_script in _shell_input(layer, said):
                    if (text, layer.routes) in read:
                        continue
                    if len(read) == MAX_SCRIPTS:
                        whole.is_garbled = True
                        break
                    read.add((text, layer.routes))
                    lines.append((parse_line if is_script else guess_line)(text, layer.routes))
    return whole


def _shell_input(command: Command, said: str) -> list[tuple[str, bool]]:
    """Each text that a shell may read here, and whether it is surely a whole script."""
    if texts := scripts(command.words):
        return [(text, not command.is_guess) for text in texts]
    if command.words[0].program not in SHELLS | {"source", "."}:
        return []
    if command.stdin is not None:
        return [(command.stdin, True)]
    if command.reads_pipe or not all(word.is_known for word in command.words):
        return [(said, False)]
    return []


def _said_in(line: Line) -> str:
    """Its arguments and here-documents, which hold the script of `echo 'rm x' | sh`."""
    texts = []
    for command in line.commands:
        texts.append(" ".join(word.text for word in command.words[1:] if not word.text.startswith("-")))
        texts.append(command.stdin or "")
    return "\n".join(texts).replace("\\n", "\n")

"""The `jalon` command's entry point."""

import gc


def main() -> None:
    # Start-up makes no garbage, yet looking for some would take a fifth of it, on the way in and on the way out.
    gc.disable()
    from jalon.cli import app

    try:
        app.run()
    finally:
        gc.freeze()

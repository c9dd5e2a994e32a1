"""The `jalon` command's entry point."""

import gc


def main() -> None:
    # Start-up makes no garbage, yet looking for some would take a fifth of it, on the way in and on the way out.
    gc.disable()
    try:
        from jalon.cli import app

        app.run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        gc.freeze()

"""Suspending code that catches every exception and goes on, which nothing can end."""

import asyncio


async def suspend_for_good() -> None:
    """Wait until cancelled, in a task that is never freed, even at exit.

    Freeing it would raise GeneratorExit in the code, which would catch that too. It would then loop for ever in
    whichever thread collected it, or make its calls in whichever run was at work.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(asyncio.current_task()))
    await asyncio.get_running_loop().create_future()

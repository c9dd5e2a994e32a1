from jalon.journal.format.entries import CancelRequested


async def die_with_a_cancellation_in_the_inbox(engine, id):
    """Leaves a run as an owner would that died before reading its cancellation."""

    def die(store):
        lease = store.claim(store.run(id))
        store.post(store.run(id), [CancelRequested("ada", at=1)])
        store.abandon(lease)

    await engine._host.transact(die)

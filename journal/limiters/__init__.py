"""The limiters that all the processes of a journal share: who holds their permits, and who waits."""

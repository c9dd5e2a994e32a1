"""What `jalon.testing` is made of. It needs neither pytest nor hypothesis."""

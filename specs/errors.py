"""What can be wrong with a file that a user wrote."""


class InvalidFile(Exception):
    """Its message names the file, the line where one is known, the cause and the next step."""

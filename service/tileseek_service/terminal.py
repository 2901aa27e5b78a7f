"""Safe output of untrusted text on a terminal."""


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character with its Python escape sequence."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)

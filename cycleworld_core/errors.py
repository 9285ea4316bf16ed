"""The one exception that users are meant to see."""


class Refusal(ValueError):
    """Something that cannot be done as asked. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)

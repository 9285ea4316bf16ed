"""A prompt from a stored run."""


class StoredPrompt(str):
    """The text as it was typed, which keeps the reading that it had even if a later release would read it otherwise.

    `reading` is None in a run of format 1, which recorded none.
    """

    reading: str | None = None

    @classmethod
    def of(cls, text: str, reading: str | None) -> "StoredPrompt":
        prompt = cls(text)
        prompt.reading = reading
        return prompt

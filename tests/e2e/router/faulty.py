"""The `baton` command, with a router that cannot write the text " three"."""

from baton.cli import app
from router.api.openai.formats import CompletionFormat

delta = CompletionFormat.delta


def faulty_delta(self, portion, first):
    if portion.events[0].text == " three":
        raise RuntimeError("as asked")
    return delta(self, portion, first)


if __name__ == "__main__":
    CompletionFormat.delta = faulty_delta
    app()

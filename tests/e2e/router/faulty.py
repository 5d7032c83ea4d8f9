"""The `baton` command, with a router that cannot write the text " three"."""

from baton.cli import app
from router.api.openai.answers import StreamedAnswer

entry = StreamedAnswer._entry


def faulty_entry(self, index, events, *rest):
    if events[0].text == " three":
        raise RuntimeError("as asked")
    return entry(self, index, events, *rest)


if __name__ == "__main__":
    StreamedAnswer._entry = faulty_entry
    app()

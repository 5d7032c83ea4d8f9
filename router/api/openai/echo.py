"""A prompt as the beginning of its own answer."""

from typing import NamedTuple

from router.api.openai.formats import CompletionFormat, Json
from router.api.prompts import Prompt
from router.text.detokenizer import Detokenizer


class Echo(NamedTuple):
    text: str
    logprobs: Json | None

    @classmethod
    def of(cls, prompt: Prompt, format: CompletionFormat) -> "Echo":
        """Takes time in proportion to the prompt, so it runs on a thread."""
        if prompt.text is not None and prompt.scores is None:
            return cls(prompt.text, None)
        pieces = format.pieces
        if prompt.text is None and prompt.request.skip_special_tokens is False:
            pieces = pieces.showing(pieces.special_texts)
        detokenizer = Detokenizer(pieces, continues_prompt=False)
        texts, offsets, at = [], [], 0
        for token in prompt.tokens:
            text = detokenizer.push(token)
            if prompt.text and not pieces[token]:
                # A special token takes room if the client wrote it, not if the tokenizer added it.
                name = format.name(token)
                text = name if prompt.text.startswith(name, at) else ""
            texts.append(text)
            offsets.append(at)
            at += len(text)
        whole = "".join(texts) if prompt.text is None else prompt.text
        if prompt.scores is None:
            return cls(whole, None)
        offsets = [min(offset, len(whole)) for offset in offsets]
        return cls(whole, format.columns(prompt.tokens, [None, *prompt.scores], offsets))

    def before(self, logprobs: Json) -> Json:
        """The prompt's logprobs, followed by these of the output."""
        own = self.logprobs or {}
        logprobs["text_offset"] = [len(self.text) + at for at in logprobs["text_offset"]]
        return {name: own[name] + column for name, column in logprobs.items()}

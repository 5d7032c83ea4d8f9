"""Chat templates, tokenizing, grammars, detokenizing and tool parsers."""

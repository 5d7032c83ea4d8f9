"""Turns a JSON schema into a Lark grammar. Start with `writer.py`.

llguidance has a translation of its own, which fixes the order of properties, rounds numbers to
doubles and knows only some of JSON's escapes. A model that is held to it says other things than it
means. This code may take long over a schema, so it runs only in the compiler's process.
"""

"""Tokens, as a reply: detokenising, stop strings, reasoning and tool parsers, and grammars."""

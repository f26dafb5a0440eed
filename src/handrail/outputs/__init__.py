"""The conversion of tokens into a reply: detokenising, stop strings, reasoning and tool parsers, and grammars."""

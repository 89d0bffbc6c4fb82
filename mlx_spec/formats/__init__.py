"""How each family of models writes reasoning and tool calls.

A `ReplyFormat` describes one family. `messages` fits a conversation to the family's chat template, `output_parser`
splits a reply into its parts, and `lark` helps a format to write the grammar that holds a reply to its tools.

The command checks its flags with this package, so the package avoids the slow imports of mlx-lm and Transformers.
"""

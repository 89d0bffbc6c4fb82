"""The interactive chat: its loop, its slash commands, and the state that those change."""

"""Conversations: chat templates, prompt files, and the Chat class."""

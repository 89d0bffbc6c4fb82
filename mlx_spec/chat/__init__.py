"""Conversations: the Chat class, saved chats and prompt files."""

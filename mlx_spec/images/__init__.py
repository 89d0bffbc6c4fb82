"""Images as users give them: the parts of messages that hold one, and the decoding of its file."""

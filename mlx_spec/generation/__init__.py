"""The public generation functions, requests, the scheduler, and the way from token ids to text."""

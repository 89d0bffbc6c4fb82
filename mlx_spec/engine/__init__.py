"""The decode loop and the state of a sequence. The engine knows targets and drafters only as protocols."""

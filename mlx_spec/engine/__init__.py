"""The decode loop and the state of a reply. It knows targets and drafters only as protocols."""

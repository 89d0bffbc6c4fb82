"""One reader for each published layout. All give the same configs and weights."""

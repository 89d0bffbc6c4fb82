"""From a name to files on disk: cards, downloads, and quantising once."""

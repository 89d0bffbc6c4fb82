"""The Metal back end: launchers for the sources in `metal/`, and their admission on the user's Mac."""

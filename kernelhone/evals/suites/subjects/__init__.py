"""Files that `kernelhone eval judge` copies into scratch repositories. They run in the sandbox, never here."""

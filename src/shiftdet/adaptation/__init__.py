"""Loss terms that adapt a detector to the target domain, one to a file."""

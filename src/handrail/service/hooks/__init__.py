"""A subclass's own code: finding it, running it on threads of its own, and passing on only what it has seen."""

"""The hooks of a user's handler: finding them, running them on threads, and filtering replies through them."""

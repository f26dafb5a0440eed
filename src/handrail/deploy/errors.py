from handrail.core.errors import HandrailError


class BundleError(HandrailError):
    """A folder cannot be made into a bundle, or uploaded."""

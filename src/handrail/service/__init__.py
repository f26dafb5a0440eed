"""What every door calls: queries in, text events out."""

from handrail.service.checking import Prepared
from handrail.service.service import Job, Service

__all__ = ["Job", "Prepared", "Service"]

"""Saving, loading and resuming, on SB3's own files."""

from sb3_ext.persistence.files import FORMAT_VERSION, atomic_write, require_known_format
from sb3_ext.persistence.resumable import ResumableAlgorithm

__all__ = ["FORMAT_VERSION", "ResumableAlgorithm", "atomic_write", "require_known_format"]

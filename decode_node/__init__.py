"""Decode policy: admission, preallocation and retraction."""

# The API reference.

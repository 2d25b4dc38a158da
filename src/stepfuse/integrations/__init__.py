"""All that knows a trainer or a wrapper by name."""

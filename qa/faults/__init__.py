"""The fault run behind qa/soak."""

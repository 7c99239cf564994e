"""What several mixers are built from."""

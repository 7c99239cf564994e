"""What the two papers prove: bounds, hand-built networks, and witnesses."""

"""What a run leaves on disk, for both training and loading."""

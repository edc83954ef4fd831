"""What every layer builds on. Nothing here imports from another folder."""

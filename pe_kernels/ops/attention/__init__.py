"""Attention with a bias that depends only on the distance from query to key."""

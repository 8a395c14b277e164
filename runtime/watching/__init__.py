"""The camera loop: where its frames come from, and how they reach the engine."""

"""Users' code: rewards and tools, and the workers that run them."""

"""A run over many images: discover, plan, then load, explain and save."""

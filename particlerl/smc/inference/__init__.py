"""Methods that fit a model's parameters. They filter models of their own, built around the user's."""

"""The built-in stages. `run` has a process of its own, and `survey` is called in the parent."""

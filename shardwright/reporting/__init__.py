"""What is kept about a run, and how runs are compared."""

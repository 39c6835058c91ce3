"""A resumable DAG of processes with cached artifacts. It knows nothing of language models."""

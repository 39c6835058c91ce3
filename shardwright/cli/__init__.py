"""The `shardwright` command."""

VERBS = ("plan", "doctor", "generate", "serve", "report", "rerun", "store")

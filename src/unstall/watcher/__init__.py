"""The watcher: gathers evidence from a running job, and looks deeper on suspicion."""

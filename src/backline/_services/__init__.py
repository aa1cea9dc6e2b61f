"""Background duties that run beside the dispatcher."""

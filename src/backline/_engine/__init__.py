"""The moving parts: dispatcher, processor tasks, job handles and the link to the store."""

"""A type as a tree of forms. Each form reads, dumps and describes one kind of type, so the three agree."""

"""Getting a machine ready for class: the lessons' files, and a health check."""

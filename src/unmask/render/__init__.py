"""What people read, made from the record alone."""

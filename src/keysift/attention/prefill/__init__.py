"""Dense attention for rows that come many to a sequence."""

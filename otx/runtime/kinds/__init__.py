"""What differs between the kinds of object: their checks, records, drawing and entities."""

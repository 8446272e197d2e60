"""`serving` against public measurements of engines, and the fit of its constants."""

"""One public function for each command. Each joins the floors below and returns a typed result."""

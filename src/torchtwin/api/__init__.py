"""One public function for each command. Each joins the layers below and returns a typed result."""

"""Results as people read them. `reports` writes each as one document, which `terminal`, `page` and `markdown` draw."""

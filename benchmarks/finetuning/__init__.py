"""Stock Hugging Face fine-tuning, against fms-acceleration's measurements."""
